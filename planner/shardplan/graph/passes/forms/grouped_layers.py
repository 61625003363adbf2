"""Gives batch and sequence back to a linear layer that has a matrix for each group of its features."""

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.rewriting import Editor, rewrite
from shardplan.graph.sizes import fixed_product

_NAME = "unflatten grouped layers"


def unflatten_grouped_layers(graph: Graph) -> Graph:
    """Models move the groups before a flat list of tokens for `bmm`, which would rule out splitting the sequence."""
    if not any(
        _swaps_first_two(node) and graph.by_name[node.operands[0]].kind == "bmm" for node in graph.nodes
    ):
        return graph
    changed = rewrite(graph, _NAME, _as_einsum)
    return changed if changed.passes[_NAME] else graph


def _swaps_first_two(node: Node) -> bool:
    return node.kind == "permute" and node.attrs["dims"] == (1, 0, 2)


def _as_einsum(editor: Editor, node: Node) -> Node | None:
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
