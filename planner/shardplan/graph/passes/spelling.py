"""ATen spells one operation in many ways. These rewrites leave one, so that it needs one rule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardplan.graph.nodes import Node
from shardplan.graph.ops.synonyms import SYNONYMS
from shardplan.graph.passes.rewriting import Editor, Rewrite


def _becomes(
    op: str, operands: int = 1, attrs: Callable[[Node], dict[str, Any]] = lambda node: {}
) -> Rewrite:
    def change(editor: Editor, node: Node) -> Node | None:
        changed = replace(node, op=op, inputs=node.inputs[:operands], attrs=attrs(node))
        return None if changed == node else changed

    return change


def _swapped(node: Node) -> dict[str, Any]:
    dims = list(range(len(node.shape)))
    if len(dims) > 1:
        first, second = (-2, -1) if node.kind == "mT" else (node.attrs["dim0"], node.attrs["dim1"])
        dims[first], dims[second] = dims[second], dims[first]
    return {"dims": tuple(dims)}


def _filled(value: Any = None) -> Rewrite:
    def attrs(node: Node) -> dict[str, Any]:
        given = [node.attrs[key] for key in ("fill_value", "value", "s") if key in node.attrs]
        return {"fill_value": given[0] if value is None else value}

    return _becomes("aten.full", 0, attrs)


def _copy(editor: Editor, node: Node) -> Node:
    """`copy(x, y)` and `fill(x, y)` are `y` with the shape and type of `x`."""
    if len(node.inputs) == 1:
        return _filled()(editor, node) or node
    source = editor.cast(node, editor[node.inputs[1]], node.dtype)
    return editor.add(node, "aten.clone", editor.add(node, "aten.expand", source))


def _bernoulli(editor: Editor, node: Node) -> Node | None:
    """With a fixed probability it reads nothing, so each device can draw its own shard."""
    if "p" not in node.attrs:
        return None
    drawn = editor.add(node, "aten.rand", dtype="float32")
    below = editor.add(node, "aten.lt.Scalar", drawn, dtype="bool", attrs={"other": node.attrs["p"]})
    return editor.cast(node, below, node.dtype)


def _view(editor: Editor, node: Node) -> Node | None:
    if editor[node.inputs[0]].dtype != node.dtype:
        return node.with_attrs(output=0)  # reinterprets bits, which has no rule
    return _becomes("aten.view")(editor, node)


def _conversion(editor: Editor, node: Node) -> Node | None:
    if "kept" in node.attrs:
        return None
    if editor[node.inputs[0]].dtype == node.dtype and (node.kind == "_to_copy" or node.attrs.get("copy")):
        return replace(node, op="aten.clone", inputs=node.inputs[:1], attrs={})
    return _becomes("aten.to.dtype")(editor, node)


def _extreme(editor: Editor, node: Node) -> Node | None:
    if "output" in node.attrs:
        return None
    op = f"aten.{node.kind}imum" if len(node.inputs) == 2 else f"aten.a{node.kind}"
    return replace(node, op=op)


def _addmm(editor: Editor, node: Node) -> Node:
    bias, first, second = (editor[name] for name in node.inputs)
    if len(bias.shape) == 1 and bias.shape == node.shape[1:] and all(v == 1 for v in node.attrs.values()):
        return editor.add(node, "aten.linear", first, editor.permute(node, second, (1, 0)), bias)
    result = editor.add(node, "aten.matmul", first, second)
    if (alpha := node.attrs.get("alpha", 1)) != 1:
        result = editor.add(node, "aten.mul.Tensor", result, attrs={"other": alpha})
    if (beta := node.attrs.get("beta", 1)) == 0:
        return result
    return editor.add(node, "aten.add.Tensor", result, bias, attrs={} if beta == 1 else {"alpha": beta})


def _matmul(editor: Editor, node: Node) -> Node | None:
    """A product with a matrix is a linear layer, however the model wrote it."""
    first, second = editor[node.inputs[0]], editor[node.inputs[1]]
    if len(second.shape) != 2:
        return None
    if second.kind == "permute" and second.attrs["dims"] == (1, 0):
        return editor.add(node, "aten.linear", first, editor[second.inputs[0]])
    return editor.add(node, "aten.linear", first, editor.permute(node, second, (1, 0)))


def _select_scatter(editor: Editor, node: Node) -> Node:
    dim, index = node.attrs["dim"] % len(node.shape), node.attrs["index"]
    piece = editor.view(node, editor[node.inputs[1]], (*node.shape[:dim], 1, *node.shape[dim + 1 :]))
    attrs = {"dim": dim, "start": index, "end": None if index == -1 else index + 1}
    return editor.add(node, "aten.slice_scatter", editor[node.inputs[0]], piece, attrs=attrs)


def _slice_scatter(editor: Editor, node: Node) -> Node | None:
    """As for `x[:, 0] = y`, whose `:` would otherwise seem to need the whole batch."""
    piece = editor[node.inputs[1]]
    return piece if (piece.shape, piece.dtype) == (node.shape, node.dtype) else None


def _index_put(editor: Editor, node: Node) -> Node | None:
    """`x[mask] = number`."""
    if len(node.operands) != 3 or len(node.inputs) != 3 or node.attrs.get("accumulate"):
        return None
    start, mask, number = (editor[name] for name in node.inputs)
    if mask.dtype != "bool" or number.shape:
        return None
    mask = editor.view(node, mask, (*mask.shape, *(1,) * (len(node.shape) - len(mask.shape))))
    return editor.add(node, "aten.where.self", mask, editor.cast(node, number, node.dtype), start)


_REWRITES: dict[str, Rewrite] = {
    "view": _view,
    "expand": _becomes("aten.expand"),
    "transpose": _becomes("aten.permute", attrs=_swapped),
    "t": _becomes("aten.permute", attrs=lambda node: {"dims": tuple(reversed(range(len(node.shape))))}),
    "to": _conversion,
    "contiguous": _becomes("aten.clone", attrs=lambda node: {"memory_format": "contiguous_format"}),
    "lift_fresh_copy": _becomes("aten.clone"),
    "zeros": _filled(0),
    "ones": _filled(1),
    "full": _filled(),
    "rand": _becomes("aten.rand", 0),
    "randn": _becomes("aten.randn", 0),
    "bernoulli": _bernoulli,
    "copy": _copy,
    "max": _extreme,
    "addmm": _addmm,
    "matmul": _matmul,
    "select_scatter": _select_scatter,
    "slice_scatter": _slice_scatter,
    "index_put": _index_put,
    "cross_entropy": _becomes("aten.cross_entropy_loss", 3, lambda node: dict(node.attrs)),
}
SPELLINGS = {kind: _REWRITES[first] for kind, first in SYNONYMS.items()}


def respell(editor: Editor, node: Node) -> Node | None:
    change = None if "rule" in node.attrs else SPELLINGS.get(node.kind)
    return None if change is None else change(editor, node)
