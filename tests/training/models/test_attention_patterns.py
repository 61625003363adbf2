"""transformers' masks as the attention operator's arguments, and that operator split in every way."""

from itertools import product

import pytest
import torch
from transformers import masking_utils as masks

from shardplan.frontend.huggingface.hf_masks import compact_mask
from shardplan.frontend.ops.attention import attend
from shardplan.graph.nodes import Node
from tests.ranks import on_ranks
from tests.training.test_rules import run_strategies, weighed

POSITIONS = torch.tensor([[2, 3, 4, 5, 6, 0, 1, 2, 3, 0, 0, 1], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]])
IMAGES = torch.tensor([[-1, 0, 0, 0, 0, 0, -1, 1, 1, -1, 0, -1], [-1] * 9 + [0] * 3])
WITH_IMAGES = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(IMAGES))
FUNCTIONS = {
    "causal": masks.causal_mask_function,
    "both ways": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(3),
    "window both ways": masks.sliding_window_bidirectional_mask_function(2),
    "chunks": masks.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "images": WITH_IMAGES,
    "images in a window": masks.and_masks(WITH_IMAGES, masks.sliding_window_overlay(3)),
    "open window": masks.and_masks(masks.bidirectional_mask_function, masks.sliding_window_overlay(3)),
    "the user's": masks.and_masks(masks.causal_mask_function, lambda batch, head, query, key: key != 1),
}


def composed(function, packed, images):
    """In the order of `create_causal_mask`."""
    if packed:
        function = masks.remap_positions_for_packed_sequence(function, POSITIONS)
    if images:
        function = masks.or_masks(function, masks.blockwise_overlay(IMAGES))
    documents = masks.packed_sequence_mask_function(masks.find_packed_sequence_indices(POSITIONS))
    return masks.and_masks(function, documents) if packed else function


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_mask_that_is_recognised_hides_what_transformers_own_does(name):
    """With equal scores and the identity for values, the result is nonzero where the mask is true."""
    known, zeros = [], torch.zeros(2, 1, 12, 12)
    for packed, images in product((False, True), repeat=2):
        function = composed(FUNCTIONS[name], packed, images)
        arguments = {"batch_size": 2, "q_length": 12, "kv_length": 12, "mask_function": function}
        if mask := compact_mask(arguments):
            known.append((packed, images))
            operands = zeros, zeros, zeros + torch.eye(12), None, None, mask.segments, mask.blocks
            result = attend(*operands, is_causal=mask.causal, window=mask.window)
            assert torch.equal(result > 0, masks.sdpa_mask(**arguments, allow_is_causal_skip=False))
    count = {
        "causal": 4,
        "both ways": 4,
        "images": 1,
        "images in a window": 1,
        "open window": 0,
        "the user's": 0,
    }
    assert len(known) == count.get(name, 2), known


def operator_case(sample, *, sinks=True, blocks=False, **attrs):
    shapes = {"q": (3, 4, 16, 8), "k": (3, 2, 16, 8), "v": (3, 2, 16, 8), "sinks": (4,) if sinks else None}
    operands = {name: shape and torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    operands["segments"] = (torch.rand(3, 16) < torch.tensor([[0.1], [0.4], [0]])).cumsum(1)
    operands |= {"blocks": torch.randint(-1, 2, (3, 16))} if blocks else {}
    names = [None if tensor is None else name for name, tensor in operands.items()]
    names.insert(3, None)
    node = Node("y", "shardplan.scaled_dot_product_attention", tuple(names), shapes["q"], "float64", attrs)
    return *weighed(node, [operands.get(name) for name in names]), sample


def test_every_strategy_is_right_with_segments_and_sinks():
    """The first two include rings of two and four. Three samples leave one of four ranks with none."""
    torch.manual_seed(0)
    cases = [
        operator_case(None, is_causal=True),
        operator_case(None, sinks=False),
        operator_case(8, is_causal=True, window=3, blocks=True),
    ]
    assert min(on_ranks(run_strategies, 4, cases, "even")) > 40
