"""Split schedules and overlapped products, on real ranks against plain PyTorch, and their dry runs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardplan
from benchmarks.slow_network.models import llama as small_llama
from shardplan.plans.needs import priced_routes
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.step.test_execution import even_graph, even_llama, run_plans
from tests.training.oracle import assert_step_matches, random_plan, recipe_plan
from tests.training.test_pipelines import (
    FP32,
    LAYERS,
    Tangle,
    deep_graph,
    each,
    failures,
    tangled,
    tokens,
    train,
)

ZERO_BUBBLE, DUAL_PIPE_V = {"schedule": "zero-bubble"}, {"schedule": "dualpipe-v"}
SLOW_LINKS = {
    "device": {"memory": "8 GiB", "compute": "10 MFLOP/s", "memory_bandwidth": "100 GB/s", "overlap": 0},
    "levels": [{"name": "ranks", "size": 4, "bandwidth": "1 MB/s", "kind": "gloo"}],
}
"""On which even a tiny layer hides a collective."""


@pytest.mark.parametrize(
    ("name", "recipes"),
    [
        ("llama", [("pp=4", ZERO_BUBBLE), ("pp=2,shard=2", DUAL_PIPE_V | {"recompute": "full"})]),
        ("gpt2", [("pp=2,tp=2", ZERO_BUBBLE | {"interleave": 2}), ("pp=2,shard=2,zero=1", DUAL_PIPE_V)]),
    ],
)
def test_split_schedules_follow_one_process_through_other_sizes_and_evaluation(name, recipes):
    plans = [recipe_plan(deep_graph(name), recipe, micro_batch=1, **FP32 | more) for recipe, more in recipes]
    assert [plan.schedule in plan.requires for plan in plans] == [True, True]
    on_ranks(each, 4, [(train, name, zoo.model(name, **LAYERS[name]), plan) for plan in plans])


def test_split_schedules_run_their_programs_collectives():
    recipes = [
        ("pp=2,shard=2,zero=1", ZERO_BUBBLE | {"interleave": 2}),
        ("pp=2,shard=2,zero=2", DUAL_PIPE_V | {"recompute": "selective"}),
        ("pp=2,tp=2,sp=1", DUAL_PIPE_V),
        ("pp=2,shard=2,zero=1", {"overlap": "none", "interleave": 2}),
    ]
    plans = [recipe_plan(even_graph(), recipe, micro_batch=1, **FP32 | more) for recipe, more in recipes]
    on_ranks(run_plans, 4, [(even_llama, plan, zoo.inputs("llama", 8)) for plan in plans])


def test_split_schedules_take_tangled_cuts_and_failures():
    graph = shardplan.capture(Tangle(), tokens(8))
    plans = [recipe_plan(graph, "pp=4", micro_batch=1, **FP32 | more) for more in (ZERO_BUBBLE, DUAL_PIPE_V)]
    drawn = [random_plan(graph, (2, 2), seed, stages=2, **ZERO_BUBBLE) for seed in range(2)]
    on_ranks(each, 4, [*((tangled, plan) for plan in plans + drawn), (failures, plans[0])])


def overlapped(graph, recipe, **options):
    plan = shardplan.estimate(graph, SLOW_LINKS, recipe=recipe, **FP32 | options)
    routes = [route for into in priced_routes(plan).of.values() for route in into]
    return (
        plan,
        {route.forward[0].kind for route in routes if route.pieces},
        any(r.hidden_seconds for r in routes),
    )


def watched_step(plan):
    """An observer must see whole values, though their pieces travel."""
    seen = {}
    for name, each_plan in [
        ("pieces", plan),
        ("whole", plan.model_copy(update={"options": plan.options | {"overlap": "none"}})),
    ]:
        model, inputs = shardplan.parallelize(even_llama(), each_plan), zoo.inputs("llama", 8)
        shardplan.accumulate(model, inputs)
        values = seen[name] = []
        model._runner.live.engine.observer = lambda work, value, to=values: to.append(value.detach().clone())
        shardplan.accumulate(model, inputs)
    assert seen["whole"]
    torch.testing.assert_close(seen["pieces"], seen["whole"])


def test_collectives_beside_linear_layers_run_in_pieces_and_beside_the_weights_gradients():
    plain, kinds, hides = overlapped(even_graph(), "tp=2,shard=2", micro_batch=2)
    assert (kinds, hides) == ({"all_reduce"}, True)
    plans = [plain]
    for options in (
        {"micro_batch": 4},
        {"micro_batch": 1, "recompute": "full"},
        {"micro_batch": 2, "recompute": "selective"},
    ):
        plan, kinds, hides = overlapped(even_graph(), "tp=2,sp=1,replicate=2", **options)
        assert "reduce_scatter" in kinds and hides
        assert "all_gather" in kinds or "recompute" in options
        plans.append(plan)
    blocking, kinds, hides = overlapped(even_graph(), "tp=2,shard=2", micro_batch=2, overlap="none")
    assert (kinds, hides) == (set(), False) and blocking.step_seconds > plain.step_seconds
    cases = [(even_llama, plan, zoo.inputs("llama", 8)) for plan in plans]
    on_ranks(each, 4, [(run_plans, cases), (watched_step, plans[1])])


class Padded(nn.Module):
    """Biases, a padding row, a frozen layer and a weight that two layers share."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(12, 8, padding_idx=7), nn.Linear(8, 12)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(4)
        )
        self.layers[1].requires_grad_(False)
        self.layers[3][0].weight = self.layers[2][0].weight

    def forward(self, words):
        x = self.embed(words)
        for layer in self.layers:
            x = x + layer(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), words.flatten())


def test_gradients_added_in_place_are_autograds():
    model, inputs = Padded(), {"words": torch.arange(64).view(8, 8) * 5 % 12}
    graph, cases = shardplan.capture(copy.deepcopy(model), inputs), []
    for recipe, precision in [
        ("tp=4", "fp32"),
        ("tp=2,sp=1,replicate=2", "fp32"),
        ("shard=4,zero=1", "bf16-mixed"),
    ]:
        plan, _, _ = overlapped(graph, recipe, micro_batch=1, precision=precision)
        routes = priced_routes(plan)
        adding = {routes.analysis.nodes[i].name for i, move in routes.movements.items() if move.adds_in_place}
        assert {"embed.weight", "head.weight"} <= adding
        cases.append((assert_step_matches, model, plan, inputs, 2e-4 if precision == "fp32" else 0.05))
    on_ranks(each, 4, cases)


PCIE = {"device": "h100", "levels": [{"name": "gpus", "size": 4, "bandwidth": "25 GB/s", "kind": "pcie"}]}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("pp=4", ZERO_BUBBLE),
        ("pp=2,shard=2,zero=1", ZERO_BUBBLE | {"interleave": 2, "recompute": "full"}),
        ("pp=2,shard=2", DUAL_PIPE_V),
        ("pp=2,shard=2,zero=1", {"interleave": 2}),
        ("tp=4,sp=1", {"micro_batch": 4}),
    ],
)
def test_the_peak_is_the_dry_runs_under_each_schedule_and_overlap(recipe, options):
    given = {"batch": 16, "seq": 2048, "micro_batch": 1, "recompute": "none"} | options
    plan = shardplan.estimate(llama(4, 1024), PCIE, recipe=recipe, **given)
    measured = dry_run(plan)
    assert measured["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)
    for stage in measured["stages"] if plan.pipeline else ():
        assert stage["peak_bytes"] == pytest.approx(stage["predicted_peak_bytes"], rel=0.03)


def test_a_residuals_gradient_stays_until_the_weights_gradient_has_read_it():
    """Autograd then cannot add to it in place. The last stage holds two micro-batches' at its peak."""
    graph = shardplan.capture(*small_llama(batch=4, seq=256, vocab=256, layers=8))
    options = {"precision": "fp32", "recompute": "none", "micro_batch": 1, "schedule": "zero-bubble"}
    plan = shardplan.estimate(graph, "cpu:2", recipe="pp=2", **options)
    measured = [stage["peak_bytes"] for stage in shardplan.validate(plan, dry_run=True)["stages"]]
    assert measured == pytest.approx([stage.peak_bytes for stage in plan.pipeline.stages], rel=0.005)
