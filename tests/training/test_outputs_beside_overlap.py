"""Outputs other than the loss, where linear layers run in pieces or leave their weights' gradients for later."""

import torch
from torch import nn

import shardplan
from shardplan.plans.needs import priced_routes
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan
from tests.training.test_pipelines import FP32, each
from tests.training.test_schedules_and_overlap import DUAL_PIPE_V, SLOW_LINKS, ZERO_BUBBLE

TWO_RANKS = SLOW_LINKS | {"levels": [SLOW_LINKS["levels"][0] | {"size": 2}]}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.probe = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 2)

    def forward(self, x):
        update = self.down(self.up(x).tanh())
        return x + update, update, self.probe(x)


class Probed(nn.Module):
    """Beside its loss, it returns a result of each block, and those of layers that the loss does not read."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        outputs = []
        for layer in self.layers:
            x, *own = layer(x)
            outputs += own
        return x.square().mean(), *outputs


def same_outputs_and_gradients(plan, x):
    plain, sharded = Probed(), shardplan.parallelize(Probed(), plan)
    want, got = plain(x), sharded(x)
    torch.testing.assert_close([each + 0 for each in got], list(want))
    for outputs in (want, got):
        sum(each.square().mean() for each in outputs).backward()
    assert_gradients_match(sharded, plain)


def test_other_outputs_have_their_values_and_give_their_gradients():
    x = torch.randn(8, 8, 16)
    graph = shardplan.capture(Probed(), (x,))
    in_pieces = shardplan.estimate(graph, TWO_RANKS, recipe="tp=2", **FP32)
    assert any(route.pieces for into in priced_routes(in_pieces).of.values() for route in into)
    plans = [
        in_pieces,
        recipe_plan(graph, "pp=2", micro_batch=8, **FP32 | ZERO_BUBBLE),
        recipe_plan(graph, "pp=2", micro_batch=2, **FP32 | DUAL_PIPE_V),
    ]
    on_ranks(each, 2, [(same_outputs_and_gradients, plan, x) for plan in plans])
