"""Moves the adapters of experts from their weights into their body.

peft adds `B @ A` to a whole stack of matrices in every forward. The sum would be kept for backward, and get a gradient
of its full size. Two narrow products on the rows give the same result with neither.
"""

from dataclasses import replace
from typing import NamedTuple

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.expert_body import BodyOp, BodyWriter
from shardplan.graph.ops.experts_op import UP, body_of, expert_nodes
from shardplan.graph.passes.rewriting import Editor, rewrite

_PRODUCTS = ("matmul", "bmm")
_TRANSPOSED = (0, 2, 1)


class _Adapted(NamedTuple):
    """`base + left @ right`, for each expert."""

    base: Node
    left: Node
    right: Node


def adapt_in_bodies(graph: Graph) -> Graph:
    if not any(node.kind in _PRODUCTS for node in graph.nodes) or not expert_nodes(graph):
        return graph
    known: dict[str, _Adapted | None] = {}

    def change(editor: Editor, node: Node) -> Node | None:
        if node.kind != "experts":
            return None
        names = dict(zip(body_of(node).weights, node.operands[UP:], strict=True))
        found = {name: each for name in names if (each := _adapted(editor, editor[names[name]], known))}
        return _with_products(editor, node, names, found) if found else None

    adapted = rewrite(graph, "adapt experts in their bodies", change)
    return adapted if any(known.values()) else graph


def _with_products(editor: Editor, node: Node, operands: dict[str, str], found: dict[str, _Adapted]) -> Node:
    """Gate and up share the product with their common right factor."""
    body, same = body_of(node), dict[object, str]()
    writer, rights = BodyWriter(body.weights), dict[str, str]()
    for name, (base, left, right) in found.items():
        experts, outputs, inputs = body.weights[name]
        narrow = rights.setdefault(right.name, f"{name}_a")
        rank = f"r{list(rights).index(right.name) + 1}"
        writer.weights |= {narrow: (experts, rank, inputs), f"{name}_b": (experts, outputs, rank)}
        operands |= {name: base.name, narrow: right.name, f"{name}_b": left.name}
    for step in body.steps:
        args = [same.get(arg, arg) for arg in step.args]
        same[step.name] = writer.add(step.op, *args, **dict(step.attrs))
        if step.op == BodyOp.LINEAR and args[1] in found:
            narrowed = writer.add(BodyOp.LINEAR, args[0], rights[found[args[1]].right.name])
            same[step.name] = writer.add(
                "add", same[step.name], writer.add(BodyOp.LINEAR, narrowed, f"{args[1]}_b")
            )
    given = (*node.inputs[:UP], *(operands[name] for name in writer.weights))
    attrs = {key: value for key, value in node.attrs.items() if key != "activation"}
    return replace(node, inputs=given, attrs=attrs | {"body": str(writer.body())})


def _adapted(editor: Editor, node: Node, known: dict[str, _Adapted | None]) -> _Adapted | None:
    if node.name not in known:
        known[node.name] = None
        if node.kind == "add" and len(node.shape) == 3:
            known[node.name] = _factors(editor, node)
        elif node.kind in ("permute", "slice", "to") and (
            whole := _adapted(editor, editor[node.inputs[0]], known)
        ):
            known[node.name] = _viewed(editor, node, whole)
    return known[node.name]


def _factors(editor: Editor, total: Node) -> _Adapted | None:
    """Of a sum whose one term is a product, perhaps times a number."""
    terms = [editor[name] for name in total.operands] if len(total.inputs) == 2 and not total.attrs else []
    for change, base in (terms, terms[::-1]) if terms else ():
        is_scaled = change.kind == "mul" and len(change.inputs) == 1
        product = editor[change.inputs[0]] if is_scaled else change
        if product.kind in _PRODUCTS and base.shape == product.shape == total.shape:
            left, right = (_dense(editor, _unmarked(editor, editor[name])) for name in product.operands)
            if len(left.shape) == len(right.shape) == 3 and left.shape[0] == right.shape[0]:
                if is_scaled:
                    left = editor.add(change, change.op, left, shape=left.shape, attrs=change.attrs)
                return _Adapted(_unmarked(editor, base), left, right)
    return None


def _unmarked(editor: Editor, node: Node) -> Node:
    """Before the conversions that change nothing. They kept the sum in float32, and the products need not be."""
    while node.kind == "to" and editor[node.inputs[0]].dtype == node.dtype:
        node = editor[node.inputs[0]]
    return node


def _dense(editor: Editor, node: Node) -> Node:
    """peft's B has the experts in its last dimension, where no grouped kernel can take them."""
    source = editor[node.inputs[0]] if node.kind == "to" else node
    if source.kind != "permute":
        return node
    return editor.add(node, "aten.clone", node, attrs={"memory_format": "contiguous_format"})


def _viewed(editor: Editor, view: Node, whole: _Adapted) -> _Adapted | None:
    base, left, right = whole
    if view.kind == "to":
        return _Adapted(*(editor.cast(view, each, view.dtype) for each in whole))
    if view.kind == "permute" and view.attrs["dims"] == _TRANSPOSED:
        return _Adapted(*(editor.permute(view, each, _TRANSPOSED) for each in (base, right, left)))
    if view.kind == "slice" and view.attrs.get("dim", 0) % 3 == 1:
        rows = editor.add(view, view.op, left, shape=(*view.shape[:2], left.shape[2]), attrs=view.attrs)
        return _Adapted(editor.add(view, view.op, base, attrs=view.attrs), rows, right)
    return None
