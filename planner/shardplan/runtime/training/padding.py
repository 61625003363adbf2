"""Batches padded on the right, under a plan whose graph takes no mask.

In a causal model no token sees the padding after it. The mask then changes neither the loss nor any gradient, so
it is left out, and attention keeps its fused kernel.
"""

import re
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments
from shardplan.graph.graph import Graph

MASK = "attention_mask"
IGNORED_LABEL = -100
_PROBLEMS = (
    "",
    f"The labels count tokens that follow padding. Set them to {IGNORED_LABEL} where the {MASK} is 0.",
    f"The {MASK} has padding before a token, and this plan takes padding only on the right. Pad on the right, "
    "or plan with --padded.",
    f"The {MASK} must have the shape of the labels, and hold only 0 and 1.",
)


def needs_no_mask(graph: Graph) -> bool:
    config = graph.origin.get("config") or {}
    attentions = [node for node in graph.nodes if node.kind == "scaled_dot_product_attention"]
    return (
        {node.name for node in graph.sources("input")} == {"input_ids", "labels"}
        and bool(re.search("ForCausalLM|LMHeadModel", str(config.get("architectures"))))
        and not config.get("output_router_logits")  # that loss counts tokens by the mask
        and bool(attentions)
        and all(node.attrs.get("is_causal") for node in attentions)
    )


def without_mask(arguments: Arguments, device: torch.device) -> Arguments:
    """On all ranks together, since each may have its own samples."""
    tensors = arguments.tensors
    if MASK not in tensors or "labels" not in tensors:
        return arguments
    mask, labels = (t.to_local() if isinstance(t, DTensor) else t for t in (tensors[MASK], tensors["labels"]))
    problem = torch.tensor(_problem(mask, labels.to(mask.device)), device=device)
    dist.all_reduce(problem, dist.ReduceOp.MAX)
    if number := int(problem):
        raise InputError(_PROBLEMS[number])
    return replace(arguments, leaves=arguments.leaves | {MASK: None})


def _problem(mask: Tensor, labels: Tensor) -> int:
    if mask.shape != labels.shape or mask.dim() != 2 or ((mask != 0) & (mask != 1)).any():
        return 3
    after_padding = mask[:, :-1] == 0
    if (after_padding & (mask[:, 1:] != 0)).any():
        return 2
    return int((after_padding & (labels[:, 1:] != IGNORED_LABEL)).any())
