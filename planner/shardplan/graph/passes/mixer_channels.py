"""Cuts a mixer's fused channels apart before its projection and its convolution, instead of after them.

Mamba-2 projects to [z, x, B, C, dt] at once, and convolves [x, B, C] together. Split whole, such a tensor would leave
all of x on a few devices. Its pieces split by heads.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.factors import elementwise
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.ops.scan_ops import CAUSAL_CONV, SCANS
from shardplan.graph.passes.rewriting import Editor, rewrite


def cut_mixer_channels(graph: Graph) -> Graph:
    return rewrite(graph, "cut mixers' channels", partial(_cut, _cut_apart(graph)))


def _span(node: Node, source: Node) -> tuple[int, int, int] | None:
    """The dimension, start and end of a plain slice with fixed bounds."""
    if node.kind != "slice" or node.attrs.get("step", 1) != 1:
        return None
    dim, bounds = node.attrs.get("dim", 0) % len(node.shape), (node.attrs.get("start"), node.attrs.get("end"))
    if not isinstance(size := source.shape[dim], int) or not all(
        isinstance(end, int | None) for end in bounds
    ):
        return None
    start, end, _ = slice(*bounds).indices(size)
    return (dim, start, end) if start < end else None


def _operand_dims(node: Node, operands: list[Node | None], dim: int) -> list[int | None] | None:
    """For each operand, its dimension that runs with this one of the result. None if the node cannot be cut there."""
    row, rank = operator_of(node), len(node.shape)
    if node.kind == "permute":
        return [node.attrs["dims"][dim] % rank]
    if node.kind == "linear" and dim == rank - 1:
        return [None, 0, 0][: len(operands)]
    if node.kind == CAUSAL_CONV and dim == 1:
        return [dims.index("h") if "h" in dims else None for dims in SCANS[CAUSAL_CONV].operands][
            : len(operands)
        ]
    if row.factors is elementwise and not row.random:
        places = [(each, dim - rank + len(each.shape)) if each else (each, -1) for each in operands]
        return [at if each and at >= 0 and each.shape[at] == node.shape[dim] else None for each, at in places]
    return None


def _cut_apart(graph: Graph) -> dict[str, int]:
    """The tensors in mixers whose readers only take pieces of them, each with the dimension that they cut."""
    mixers = {node.module for node in graph.nodes if node.kind in SCANS}
    prefixes, results = tuple(f"{mixer}." if mixer else "" for mixer in mixers), set(graph.results)
    found: dict[str, int] = {}

    def operands_of(node: Node) -> list[Node | None]:
        return [None if name is None else graph.by_name[name] for name in node.inputs]

    def dim_read(user: Node, node: Node) -> int | None:
        if span := _span(user, node):
            return span[0]
        dims = _operand_dims(user, operands_of(user), found[user.name]) if user.name in found else None
        return dims[user.inputs.index(node.name)] if dims else None

    for node in reversed(graph.nodes):
        if node.is_source or node.name in results or not f"{node.module}.".startswith(prefixes):
            continue
        dims = {dim_read(user, node) for user in graph.users[node.name]}
        if len(dims) != 1 or (dim := dims.pop()) is None or not isinstance(node.shape[dim], int):
            continue
        own = _span(node, graph.by_name[node.operands[0]]) if node.operands else None
        joins = node.kind == "cat" and node.attrs.get("dim", 0) % len(node.shape) == dim
        if joins or (own and own[0] == dim) or _operand_dims(node, operands_of(node), dim):
            found[node.name] = dim
    return found


def _cut(cut_apart: Mapping[str, int], editor: Editor, node: Node) -> Node | None:
    if node.kind != "slice" or node.name in cut_apart or node.inputs[0] not in cut_apart:
        return None
    source = editor[node.inputs[0]]
    span = _span(node, source)
    assert span is not None
    return _piece(cut_apart, editor, replace(node, module=source.module), source, *span)


def _piece(
    cut_apart: Mapping[str, int], editor: Editor, reader: Node, node: Node, dim: int, start: int, end: int
) -> Node:
    """A slice of a node, made from slices of its operands where nothing needs all of it."""
    if end - start == node.shape[dim] and node.name not in cut_apart:
        return node
    shape, piece = (
        (*node.shape[:dim], end - start, *node.shape[dim + 1 :]),
        partial(_piece, cut_apart, editor, node),
    )
    operands = [None if name is None else editor[name] for name in node.inputs]
    if cut_apart.get(node.name) == dim:
        if own := _span(node, editor[node.inputs[0]]):
            return piece(editor[node.inputs[0]], dim, own[1] + start, own[1] + end)
        if dims := _operand_dims(node, operands, dim):
            pairs = zip(operands, dims, strict=True)
            parts = [
                each if each is None or at is None else piece(each, at, start, end) for each, at in pairs
            ]
            return editor.add(node, node.op, *parts, shape=shape, attrs=node.attrs)
        joined = [editor[name] for name in node.operands]
        for part, last in zip(joined, accumulate(int(part.shape[dim]) for part in joined), strict=True):
            if (first := last - int(part.shape[dim])) <= start and end <= last:
                return piece(part, dim, start - first, end - first)
    attrs = {"dim": dim, "start": start, "end": end}
    return editor.add(reader, "aten.slice.Tensor", node, shape=shape, dtype=node.dtype, attrs=attrs)
