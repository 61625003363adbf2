"""Linear layers that make a few coefficients from a wide vector. They cost what reading that vector does."""

from shardplan.graph.nodes import Node

LEAST_NARROWING = 128


def gives_few_outputs(node: Node, source: Node) -> bool:
    if node.kind != "linear" or not isinstance(inputs := source.shape[-1], int):
        return False
    return isinstance(outputs := node.shape[-1], int) and outputs * LEAST_NARROWING <= inputs
