"""Single saved tensors that are recomputed or offloaded, against plain PyTorch and the dry run."""

import copy
from dataclasses import replace

import pytest
import torch

import shardplan
from shardplan.plans.reading import Reading
from shardplan.runtime.kernels import compiling
from shardplan.search.refitting import refit
from shardplan.validation.scaling import scaled
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.saved_tensors import with_random_fates
from tests.training.oracle import (
    assert_step_matches,
    random_plan,
    recipe_plan,
    whole_tensors,
)


def run_plans(model, inputs, plans):
    for plan in plans:
        assert_step_matches(model, plan, inputs)


def test_any_fates_give_plain_pytorchs_gradients_and_the_predicted_collectives():
    model, inputs = zoo.model("llama"), zoo.inputs("llama", batch=4, seq=16)
    graph = shardplan.capture(model, inputs)
    plans = [
        recipe_plan(graph, recipe, precision="fp32", **{"recompute": "none"} | options)
        for recipe, options in [
            ("shard=2", {"micro_batch": 1}),
            ("tp=2,sp=1", {}),
            ("tp=2,sp=1", {"recompute": 1}),
            ("cp=2", {}),
            ("pp=2", {"micro_batch": 1}),
            ("pp=2", {"micro_batch": 1, "schedule": "zero-bubble"}),
        ]
    ]
    plans += [random_plan(graph, (2,), seed, recompute="none") for seed in range(2)]
    plans = [with_random_fates(plan, seed) for seed, plan in enumerate(plans)]
    assert all(plan.saved_tensors.recomputed and plan.saved_tensors.offloaded for plan in plans)
    on_ranks(run_plans, 2, model, inputs, plans)


def run_fused(model, inputs, plans):
    compiling.BACKEND = "eager"
    run_plans(model, inputs, plans)


def test_a_fused_kernel_runs_again_as_one():
    model, inputs = zoo.model("llama"), zoo.inputs("llama", batch=4, seq=16)
    graph, options = (
        shardplan.capture(model, inputs),
        {"precision": "fp32", "recompute": "none", "compile": True},
    )
    plans = [
        with_random_fates(recipe_plan(graph, recipe, **options), 0, remade=share)
        for recipe, share in [("shard=2", 0.5), ("tp=2,sp=1", 1)]
    ]
    on_ranks(run_fused, 2, model, inputs, plans)


def test_batch_norm_counts_each_batch_once():
    model, inputs = zoo.model("resnet"), zoo.inputs("resnet", batch=4)
    plan = recipe_plan(shardplan.capture(model, inputs), "shard=2", precision="fp32", recompute="none")
    on_ranks(run_plans, 2, model, inputs, [with_random_fates(plan, 0, remade=1)])


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear, lambda *_: torch.nn.Dropout(0.5), lambda *_: torch.nn.Tanh()
        self.blocks = torch.nn.Sequential(
            *(torch.nn.Sequential(*(layer(8, 8) for layer in layers * 2)) for _ in range(3))
        )

    def forward(self, x):
        return self.blocks(x).square().mean()


def run_dropping(model, inputs, plans):
    gradients = []
    for plan in plans:
        torch.manual_seed(0)
        sharded = shardplan.parallelize(copy.deepcopy(model), plan)
        loss = sharded(**inputs)
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append(whole_tensors(sharded, lambda parameter: parameter.grad))
    torch.testing.assert_close(gradients[1], gradients[0])


def test_dropout_draws_the_same_again_also_in_a_second_backward():
    model, inputs = Dropping(), {"x": torch.randn(4, 8)}
    plan = recipe_plan(shardplan.capture(model, inputs), "shard=2", precision="fp32", recompute="none")
    remade = with_random_fates(plan, 0, remade=1)
    assert any("dropout" in name for name in remade.saved_tensors.recomputed)
    on_ranks(run_dropping, 2, model, inputs, [plan, remade])


@pytest.mark.parametrize(
    ("seed", "recipe", "options"),
    [
        (0, "shard=8", {}),
        (1, "shard=2,tp=4,sp=1", {"recompute": 2}),
        (3, "shard=4,tp=2,sp=1", {"compile": True, "fused_loss": True}),
        (2, "pp=2,tp=2,sp=1", {"schedule": "zero-bubble", "batch": 4, "micro_batch": 1}),
    ],
)
def test_the_peak_and_the_hosts_bytes_are_the_dry_runs(seed, recipe, options):
    kept = recipe_plan(llama(4), recipe, **{"batch": 16, "seq": 4096, "recompute": "none"} | options)
    plan = with_random_fates(kept, seed, remade=0.6)
    dry = shardplan.validate(plan, dry_run=True)
    assert dry["ok"], dry
    assert plan.memory.peak_bytes < kept.memory.peak_bytes
    for stage in dry.get("stages", [dry]):
        assert stage["predicted_peak_bytes"] == pytest.approx(stage["peak_bytes"], rel=0.03)
    assert plan.memory.host_bytes == pytest.approx(dry["host_bytes"], rel=0.03)


def test_fates_carry_over_to_a_graph_with_other_names():
    model, inputs = zoo.model("llama"), zoo.inputs("llama", batch=4, seq=16)
    graph = shardplan.capture(model, inputs)
    plan = with_random_fates(recipe_plan(graph, "shard=2", precision="fp32", recompute="none"), 0)
    reading = Reading(plan)
    names = {node.name: node.name if node.is_source else f"live_{node.name}" for node in reading.graph.nodes}
    nodes = [
        replace(node.reading(tuple(name and names[name] for name in node.inputs)), name=names[node.name])
        for node in reading.graph.nodes
    ]
    outputs = tuple(names[name] for name in reading.graph.outputs)
    live = replace(reading.graph, nodes=tuple(nodes), loss=names[reading.graph.loss], outputs=outputs)
    refitted = refit(reading, live, {name: reading.storage(name) for name in plan.parameters})
    assert refitted.saved_tensors.recomputed == [names[name] for name in plan.saved_tensors.recomputed]
    assert refitted.memory.peak_bytes == plan.memory.peak_bytes


def test_a_scaled_down_plan_keeps_its_fates():
    plan = with_random_fates(recipe_plan(llama(4), "shard=8", batch=16, seq=4096, recompute="none"), 0)
    small = scaled(plan, Reading(plan), 2, may_shrink_model=True).plan
    assert 0 < len(small.saved_tensors.recomputed) <= len(plan.saved_tensors.recomputed)
    assert {*small.saved_tensors.offloaded} <= {node["name"] for node in small.graph["nodes"]}
    assert small.memory.host_bytes > 0
