"""What sets a diffusion transformer's graph apart: its tokens come from several inputs, and are joined on the way."""

from shardplan.graph.analysis.dimensions import Marks
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.sizes import bind_shape

PROMPTING = "prompting"
"""The key of a graph's origin that has the latent's size and the text's length, if diffusers built the model."""


def denoised_tokens(graph: Graph) -> int | None:
    """The most tokens that a linear layer or attention takes from one sample. None unless diffusers built the model."""
    if PROMPTING not in graph.origin:
        return None
    shapes = {node.shape for node in graph.nodes if node.kind in ("linear", "scaled_dot_product_attention")}
    return max((bind_shape(shape, graph.symbols)[-2] for shape in shapes if len(shape) > 2), default=None)


def joins_sequences(node: Node, sequence: Marks) -> bool:
    """Whether this node puts tokens after one another. `sequence` marks its result's dimensions."""
    return node.kind == "cat" and node.attrs.get("dim", 0) % len(node.shape) in sequence


def is_per_sample(operand: Node, node: Node, sequence: Marks) -> bool:
    """Whether the operand is broadcast over the node's tokens, as the scale and shift of an adaptive norm are."""
    same_rank = len(operand.shape) == len(node.shape)
    return same_rank and any(operand.shape[dim] == 1 != node.shape[dim] for dim in sequence)
