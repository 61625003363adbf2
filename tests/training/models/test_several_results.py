"""Operators with several results are split by samples, and train as in plain PyTorch."""

import pytest
import torch
from torch import Tensor, nn

import shardplan
from shardplan.frontend.ops import rules
from shardplan.graph.ops.operators import has_rule
from shardplan.plans.reading import Reading
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches, recipe_plan


@torch.library.custom_op("several::squares", mutates_args=())
def squares(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * x, (x * x).sum(-1)


squares.register_fake(lambda x: (torch.empty_like(x), x.new_empty(x.shape[:-1])))
squares.register_autograd(
    lambda context, each, total: 2 * context.saved_tensors[0] * (each + total[..., None]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Ranking(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(5, 7), nn.Linear(7, 3)

    def forward(self, x):
        h = self.first(x)
        each, total = squares(h)
        (best, where), (top, places), (variance, mean) = h.max(-1), h.topk(3), torch.var_mean(h, -1)
        h = h.sort(descending=True).values + h.cummax(-1).values + each / total[..., None]
        picked = self.second(h) * top * places
        return (picked.sum(-1) + best * where + variance * mean + h.median(-1).values).mean()


def run_steps(plans, inputs):
    shardplan.register_rule(squares, "... d -> ... d, ...")
    for plan in plans:
        assert_step_matches(Ranking(), plan, inputs)


def test_each_result_has_a_rule(monkeypatch):
    monkeypatch.setattr(rules, "_REGISTERED", {})
    inputs = {"x": torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))}
    with pytest.raises(shardplan.InputError, match="describes 1 of its results, but it has 2"):
        shardplan.register_rule(squares, "... d -> ... d")
    shardplan.register_rule(squares, "... d -> ... d, ...")
    graph = shardplan.capture(Ranking(), inputs)
    assert all(map(has_rule, graph.nodes))
    plans = [recipe_plan(graph, recipe, precision="fp32", batch=4) for recipe in ("shard=2", "tp=2")]
    routes = Reading(plans[0]).routes()
    by_sample = [i for i in routes.analysis.operators if routes.analysis.nodes[i].shape[:1] == ("batch",)]
    assert all(routes.splits_samples(index, 0) for index in by_sample)
    on_ranks(run_steps, 2, plans, inputs)
