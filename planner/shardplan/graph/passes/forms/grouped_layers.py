"""Spells as `einsum` the products that have a matrix for each group of features, or for each sample."""

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.sizes import fixed_product

_NAME = "spell grouped products as einsum"


def unflatten_grouped_layers(graph: Graph) -> Graph:
    if not any(node.kind in ("bmm", "matmul") and len(node.shape) > 2 for node in graph.nodes):
        return graph
    changed = rewrite(graph, _NAME, lambda editor, node: _by_group(editor, node) or _by_sample(editor, node))
    return changed if changed.passes[_NAME] else graph


def _by_sample(editor: Editor, node: Node) -> Node | None:
    """`matmul` would copy a sample's matrix for each of its tokens."""
    if node.kind != "matmul" or len(node.shape) != 4:
        return None
    rows, matrices = (editor[name] for name in node.inputs)
    if (
        matrices.shape[:-2] != (node.shape[0], 1)
        or rows.shape[:-1] != node.shape[:-1]
        or isinstance(node.shape[1], int)
    ):
        return None
    matrices = editor.view(node, matrices, (node.shape[0], *matrices.shape[2:]))
    return editor.add(node, "aten.einsum", rows, matrices, attrs={"equation": "bsmk,bkn->bsmn"})


def _swaps_first_two(node: Node) -> bool:
    return node.kind == "permute" and node.attrs["dims"] == (1, 0, 2)


def _by_group(editor: Editor, node: Node) -> Node | None:
    """Models move the groups before a flat list of tokens for `bmm`, which would rule out splitting the sequence."""
    if not _swaps_first_two(node) or (product := editor[node.inputs[0]]).kind != "bmm":
        return None
    by_group, matrices = (editor[name] for name in product.inputs)
    if not _swaps_first_two(by_group) or (flat := editor[by_group.inputs[0]]).kind != "view":
        return None
    tokens, width = editor[flat.inputs[0]], fixed_product(flat.shape[1:])
    if width is None or len(tokens.shape) < 3 or fixed_product(tokens.shape[2:]) != width:
        return None
    leading = tokens.shape[:2]
    operands = editor.view(product, tokens, (*leading, *flat.shape[1:])), matrices
    attrs = {"equation": "bsgk,gkn->bsgn"}
    result = editor.add(product, "aten.einsum", *operands, shape=(*leading, *node.shape[1:]), attrs=attrs)
    return editor.view(node, result, node.shape)
