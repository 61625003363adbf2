"""Plans whose attention is a ring whether or not that is faster, and a model that is little but attention."""

from unittest.mock import patch

import torch

from shardplan.search.objective import space
from shardplan.sharding.strategy import RING
from tests.training.oracle import recipe_plan


def ring_plan(graph, recipe, **options):
    offered = space.node_strategies

    def rings_first(prices, index):
        found = offered(prices, index)
        return [strategy for strategy in found if RING in strategy.uses] or found

    with patch.object(space, "node_strategies", rings_first):
        plan = recipe_plan(graph, recipe, **options)
    assert "ring" in plan.requires
    return plan


class Attending(torch.nn.Module):
    def __init__(self, width, heads, key_heads, head_width, causal):
        super().__init__()
        torch.manual_seed(0)
        self.head_width, self.causal = head_width, causal
        self.query, self.key, self.value = (
            torch.nn.Linear(width, count * head_width, bias=False) for count in (heads, key_heads, key_heads)
        )
        self.out = torch.nn.Linear(heads * head_width, width, bias=False)

    def forward(self, x):
        layers = self.query, self.key, self.value
        operands = (layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in layers)
        seen = torch.nn.functional.scaled_dot_product_attention(
            *operands, is_causal=self.causal, enable_gqa=True
        )
        return (self.out(seen.transpose(1, 2).flatten(2)) - x).square().mean()
