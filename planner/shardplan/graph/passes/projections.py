"""Rewrites that give products and losses their natural dimensions, so that these can be sharded."""

import math
from dataclasses import replace

from shardplan.graph.nodes import Node
from shardplan.graph.passes.rewriting import Editor
from shardplan.graph.sizes import fixed_product


def _unflattened(editor: Editor, node: Node) -> Node | None:
    """The tensor that `node` is, before its leading dimensions were merged into one."""
    if node.kind != "view" or len(node.shape) != 2:
        return None
    source = editor[node.inputs[0]]
    for leading in reversed(range(2, len(source.shape))):
        if fixed_product(source.shape[leading:]) == node.shape[1]:
            return editor.view(node, source, (*source.shape[:leading], node.shape[1]))
    return None


def undo_flatten(editor: Editor, node: Node) -> Node | None:
    """Merging batch and sequence before a product or the loss would rule out splitting the sequence."""
    if node.kind not in ("linear", "cross_entropy_loss"):
        return None
    source = _unflattened(editor, editor[node.inputs[0]])
    if source is None:
        return None
    leading = source.shape[:-1]
    others = [None if name is None else editor[name] for name in node.inputs[1:]]
    if node.kind == "linear":
        result = editor.add(node, node.op, source, *others, shape=(*leading, *node.shape[1:]))
        return editor.view(node, result, node.shape)
    target = editor[node.inputs[1]]
    if len(target.shape) != 1:
        return None
    classes_second = editor.permute(node, source, (0, len(leading), *range(1, len(leading))))
    operands = classes_second, editor.view(node, target, leading), *others[1:]
    result = editor.add(node, node.op, *operands, shape=leading if node.shape else (), attrs=node.attrs)
    return editor.view(node, result, node.shape)


def cut_fused_projection(editor: Editor, node: Node) -> Node | None:
    """A slice of a product that is only ever cut apart becomes a product with a slice of the weight.

    Split whole, a fused QKV weight would leave all of Q on the first devices; its pieces split by heads.
    """
    if node.kind != "slice" or node.attrs.get("step", 1) != 1:
        return None
    whole = editor[node.inputs[0]]
    linear = editor[whole.inputs[0]] if whole.kind == "view" else whole
    if linear.kind != "linear" or not _only_cut_apart(editor, linear, whole):
        return None
    dim = len(linear.shape) - 1
    if _modulates(editor, linear, whole):
        return None
    size, width = whole.shape[dim], fixed_product(whole.shape[dim + 1 :])
    bounds = node.attrs.get("start"), node.attrs.get("end")
    if not isinstance(size, int) or width is None or not all(isinstance(end, int | None) for end in bounds):
        return None
    start, end, _ = slice(*bounds).indices(size)
    rows = max(end - start, 0) * width

    def piece(name: str | None) -> Node | None:
        if name is None:
            return None
        attrs = {"dim": 0, "start": start * width, "end": start * width + rows}
        shape = (rows, *editor[name].shape[1:])
        return editor.add(linear, "aten.slice.Tensor", editor[name], shape=shape, attrs=attrs)

    operands = editor[linear.inputs[0]], *(piece(name) for name in linear.inputs[1:])
    result = editor.add(linear, linear.op, *operands, shape=(*linear.shape[:-1], rows))
    return editor.view(replace(node, module=linear.module), result, node.shape)


def _modulates(editor: Editor, linear: Node, whole: Node) -> bool:
    """Whether the pieces are one vector for all of a sample's tokens, and so far smaller than the weight's pieces."""
    if len(linear.shape) != 2:
        return linear.shape[1:-1] == (1,)
    users = editor.graph.users
    near = [user for piece in users[whole.name] for user in users[piece.name]]
    near += [further for user in near for further in users[user.name]]
    return any(user.kind == "view" and user.shape[:-1] == (linear.shape[0], 1) for user in near)


def rejoin_slices(editor: Editor, node: Node) -> Node | None:
    """A tensor that is cut apart and put together again is a copy, which can stay split along that dimension."""
    if node.kind != "cat" or len(node.inputs) < 2:
        return None
    end: object = 0
    dim, whole = node.attrs.get("dim", 0) % len(node.shape), editor[node.inputs[0]].inputs[:1]
    for piece in (editor[name] for name in node.inputs):
        attrs = piece.attrs
        if piece.kind != "slice" or piece.inputs != whole or attrs.get("step", 1) != 1:
            return None
        if attrs.get("dim", 0) % len(piece.shape) != dim or end is None or (attrs.get("start") or 0) != end:
            return None
        end = attrs.get("end")
    source = editor[whole[0]]
    is_whole = (source.shape, source.dtype) == (node.shape, node.dtype)
    return editor.add(node, "aten.clone", source) if is_whole else None


def _only_cut_apart(editor: Editor, linear: Node, whole: Node) -> bool:
    graph, dim = editor.graph, len(linear.shape) - 1
    if any(node.name not in graph.users or node.name in graph.results for node in (linear, whole)):
        return False
    if whole is not linear and (len(graph.users[linear.name]) > 1 or whole.shape[:dim] != linear.shape[:dim]):
        return False
    users = graph.users[whole.name]
    if len(users) < 2 or len(whole.shape) <= dim:
        return False
    if any(user.kind != "slice" or user.attrs.get("dim", 0) % len(whole.shape) != dim for user in users):
        return False
    return sum(fixed_product(user.shape[dim:]) or math.inf for user in users) == linear.shape[-1]
