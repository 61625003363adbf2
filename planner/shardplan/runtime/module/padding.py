"""Batches padded on the right, under a plan whose graph takes no mask.

In a causal model no token sees the padding after it. If the model is the one that was planned, the mask then changes
neither the loss nor any gradient, so a step leaves it out, and attention keeps its fused kernel.
"""

import re
from collections.abc import Mapping

from torch import Tensor

from shardplan.compat.distributed import local_shard
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.visibility import SINKS
from shardplan.graph.passes.simplify import tidy
from shardplan.search.refitting import places

MASK = "attention_mask"
IGNORED_LABEL = -100
ATTENTION = "scaled_dot_product_attention"


def needs_no_mask(graph: Graph) -> bool:
    config = graph.origin.get("config") or {}
    attentions = [node for node in graph.nodes if node.kind == ATTENTION]
    return (
        {node.name for node in graph.sources("input")} == {"input_ids", "labels"}
        and bool(re.search("ForCausalLM|LMHeadModel", str(config.get("architectures"))))
        and not config.get("output_router_logits")  # that loss counts tokens by the mask
        and bool(attentions)
        and all(_is_causal(node) and _unmasked(node).inputs == node.inputs for node in attentions)
    )


def _is_causal(node: Node) -> bool:
    """Whether this is causal attention, with at most sinks beside its mask."""
    is_plain = not any(node.inputs[SINKS + 1 :]) and not node.attrs.get("extra_keys")
    return node.kind == ATTENTION and bool(node.attrs.get("is_causal")) and is_plain


def _unmasked(node: Node) -> Node:
    sinks = node.inputs[SINKS:]
    return node.reading((*node.inputs[:3], *((None, *sinks) if sinks else ())))


def is_padded_on_the_right(tensors: Mapping[str, Tensor]) -> bool:
    """Whether this rank's samples are padded only on the right, and no label after padding counts."""
    if tensors.keys() - {"num_items_in_batch"} != {"input_ids", "labels", MASK}:
        return False
    mask, labels = local_shard(tensors[MASK]), local_shard(tensors["labels"])
    if mask.shape != labels.shape or mask.dim() != 2:
        return False
    counts = (mask[:, 1:] != 0) | (labels[:, 1:] != IGNORED_LABEL).to(mask.device)
    return not ((mask[:, :-1] == 0) & counts).any()


def without_masks(graph: Graph, planned: AnalyzedGraph) -> Graph:
    """Returns the graph with plain causal attention if it then has only the plan's operators, and else as it is."""
    bare = tidy(graph.mapped(lambda node: _unmasked(node) if _is_causal(node) else node))
    analysis, known = AnalyzedGraph(bare), set(places(planned))
    is_planned = all(
        place in known or facts.is_table or row.kernel == "view" or not node.shape or node.kind == "to"
        for place, facts, row, node in zip(
            places(analysis), analysis.facts, analysis.rows, analysis.nodes, strict=True
        )
    )
    return bare if is_planned and not bare.users[MASK] else graph
