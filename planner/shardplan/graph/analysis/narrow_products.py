"""Products that tensor parallelism leaves outside its pairs: a router, and attention's low-rank projections."""

from collections.abc import Sequence

from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import CHOSEN, WEIGHTS
from shardplan.graph.ops.operators import Operator

JOINING = ".eh_proj"
"""Ends the module whose product begins the residual stream of a multi-token prediction layer."""
LEAST_NARROWING = 128
_ROUTING, _ATTENTION, _HEADS, _OTHER = 1, 2, 4, 8
"""What a tensor reaches with no product in between, as bits. `_HEADS` is a product that makes attention's heads."""


def narrow_products(
    nodes: Sequence[Node],
    rows: Sequence[Operator],
    operands: Sequence[Sequence[int | None]],
    weight_of: dict[int, int],
) -> tuple[set[int], set[int]]:
    """These products, and the nodes that hand such a product's result to every head.

    `weight_of` has each product's weight. The pieces of one that was cut apart go together.
    """
    reaches = [0] * len(nodes)
    for index in reversed(range(len(nodes))):
        passed = reaches[index]
        if rows[index].kernel == "attention":
            passed = _ATTENTION
        elif index in weight_of:
            passed = _HEADS if passed == _ATTENTION else _OTHER
        for slot, source in enumerate(operands[index]):
            if source is not None:
                routes = rows[index].is_routed and slot in (CHOSEN, WEIGHTS)
                reaches[source] |= _ROUTING if routes else passed

    def is_narrow(after: int) -> bool:
        return bool(after & _ROUTING) or after & (_HEADS | _OTHER) == _HEADS

    def gives_coefficients(index: int) -> bool:
        """A few numbers for each token that weigh what later products read, as a hyper-connection's do."""
        source = operands[index][0]
        if (
            nodes[index].kind != "linear"
            or source is None
            or reaches[index] & _ATTENTION
            or not reaches[index]
        ):
            return False
        inputs, outputs = nodes[source].shape[-1], nodes[index].shape[-1]
        return isinstance(inputs, int) and isinstance(outputs, int) and outputs * LEAST_NARROWING <= inputs

    weights = {weight for index, weight in weight_of.items() if is_narrow(reaches[index])}
    weights |= set(weight_of.values()) - {
        w for index, w in weight_of.items() if not gives_coefficients(index)
    }
    weights |= {weight for index, weight in weight_of.items() if nodes[index].module.endswith(JOINING)}
    products = {index for index, weight in weight_of.items() if weight in weights}
    following = set(products)
    for index in range(min(products, default=len(nodes)), len(nodes)):
        if index not in weight_of and not following.isdisjoint(operands[index]):
            following.add(index)
    return products, {i for i in following if nodes[i].kind == "expand" and reaches[i] == _ATTENTION}
