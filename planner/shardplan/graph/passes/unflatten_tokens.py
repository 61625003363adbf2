"""Gives batch and sequence back to the tensors around experts and after scans, which models flatten into one list.

A flatten moves down past each operator that treats the tokens alike, until it meets the view that undoes it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import UP
from shardplan.graph.ops.factors import elementwise
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.sizes import Dim, fixed_product

Dims = tuple[Dim, ...]

_OPERANDS_WITH_TOKENS = {"linear": 1, "experts": UP, "layer_norm": 1, "rms_norm": 1}
_WITH_A_DIM = """
softmax log_softmax _softmax _log_softmax cumsum ranking gather put_along slice select slice_scatter cat
sum mean amax amin prod var std logsumexp linalg_vector_norm argmax argmin any all
"""
_ALONG = frozenset(_WITH_A_DIM.split())


def unflatten_tokens(graph: Graph) -> Graph:
    routed = (node for node in graph.nodes if operator_of(node).is_routed and len(node.shape) == 2)
    counts: dict[Dim, Dims | None] = {node.shape[0]: None for node in routed}
    for scan in (node for node in graph.nodes if operator_of(node).scan):
        flat = (n for n in graph.users[scan.name] if n.kind == "view" and n.shape[1:] == scan.shape[-1:])
        counts |= {node.shape[0]: scan.shape[:-1] for node in flat}
    return rewrite(graph, "unflatten tokens", partial(_unflatten, counts))


def _unflatten(counts: Mapping[Dim, Dims | None], editor: Editor, node: Node) -> Node | None:
    """`counts` has the lengths of the flat lists, each with the dimensions that it stands for if those are known."""
    operands = [None if name is None else editor[name] for name in node.inputs]
    flat = [operand for operand in operands if operand and operand.shape and operand.shape[0] in counts]
    views = (one for one in flat if one.kind == "view" and "output" not in one.attrs)
    found = next(
        ((one, dims) for one in views if (dims := counts[one.shape[0]] or _merged(editor, one))), None
    )
    if found is None or node.kind == "view" or {"output", "rule"} & node.attrs.keys():
        return None
    first, leading = found
    if (form := _form(node, operands, first, len(leading) - 1)) is None:
        return None
    slots, attrs, keeps_tokens = form
    for slot in slots:
        operands[slot] = _restored(editor, node, editor[node.inputs[slot]], leading)
    shape = (*leading, *node.shape[1:]) if keeps_tokens else node.shape
    if not keeps_tokens and len(node.shape) == len(first.shape):  # the summed dimensions were kept
        shape = (1,) * len(leading) + node.shape[1:]
    return editor.view(node, editor.add(node, node.op, *operands, shape=shape, attrs=attrs), node.shape)


def _form(
    node: Node, operands: Sequence[Node | None], first: Node, added: int
) -> tuple[Sequence[int], dict[str, Any], bool] | None:
    """The operands that hold tokens, the attributes for `added` more dimensions, and whether the result has tokens."""
    attrs, rank, count = dict(node.attrs), len(first.shape), first.shape[0]
    slots = [slot for slot, operand in enumerate(operands) if operand and operand.shape[:1] == (count,)]
    if operator_of(node).factors is elementwise or node.kind == "expand":
        whole = [slot for slot in slots if (one := operands[slot]) and len(one.shape) == len(node.shape)]
        return (whole, attrs, True) if rank == len(node.shape) else None
    if node.kind in _OPERANDS_WITH_TOKENS:
        own = range(_OPERANDS_WITH_TOKENS[node.kind])
        by_token = rank > len(attrs.get("normalized_shape", [0])) and first in operands[: len(own)]
        return (own, attrs, True) if by_token else None
    if node.kind in ("index", "embedding"):  # a table with a row for each expert
        return ([1], attrs, True) if operands[1:] == [first] and first.dtype != "bool" else None
    if node.kind == "permute" and attrs["dims"][0] % rank == 0:
        return slots, {"dims": (*range(added), *(dim % rank + added for dim in attrs["dims"]))}, True
    if node.kind not in _ALONG or len(slots) != len(node.operands):
        return None
    given = attrs.get("dim")
    dims = [dim % rank for dim in (given if isinstance(given, tuple) else [] if given is None else [given])]
    moved = tuple(dim + added for dim in dims)
    if dims and 0 not in dims:
        return slots, attrs | {"dim": moved if isinstance(given, tuple) else moved[0]}, True
    if node.kind not in ("sum", "mean"):
        return None
    return slots, attrs | ({"dim": (*range(added), *moved)} if dims else {}), False


def _origin(editor: Editor, node: Node) -> Node:
    while node.kind == "view" and "output" not in node.attrs:
        node = editor[node.inputs[0]]
    return node


def _merged(editor: Editor, node: Node) -> Dims | None:
    """The dimensions that a view has merged into its first."""
    width = fixed_product(node.shape[1:])
    while width and node.kind == "view" and "output" not in node.attrs:
        node = editor[node.inputs[0]]
        for cut in range(2, len(node.shape) + 1):
            if fixed_product(node.shape[cut:]) == width and node.shape[1:cut] != (1,) * (cut - 1):
                return node.shape[:cut]
    return None


def _restored(editor: Editor, like: Node, operand: Node, leading: Dims) -> Node:
    shape, origin = (*leading, *operand.shape[1:]), _origin(editor, operand)
    drawn_for_it = origin.kind in ("rand", "randn") and len(editor.graph.users.get(origin.name, ())) == 1
    if origin.kind == "full" or (drawn_for_it and origin is operand):
        return editor.add(origin, origin.op, shape=shape, attrs=origin.attrs)
    return editor.view(like, origin, shape)
