"""A mesh's only axis may split the samples in some layers and the features in others."""

import re
from functools import partial

import pytest
import torch
from torch import nn

import shardplan
from benchmarks.slow_network.models import Job, wide_top
from shardplan.plans.reading import Reading
from shardplan.validation.scaling import scaled
from tests import zoo
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches, random_plan

LINKED = {
    "device": "cpu",
    "levels": [{"name": "nodes", "size": 2, "bandwidth": "10 Gb/s", "latency": "300 us"}],
}


def run_plans(model, inputs, plans):
    for plan in plans:
        assert_step_matches(model, plan, inputs)


def test_a_narrow_trunk_is_data_parallel_under_a_tensor_parallel_head():
    model, (x, labels) = Job(partial(wide_top, batch=16, seq=32, vocab=8192, width=64)).build()
    graph = shardplan.capture(model, inputs := {"x": x, "labels": labels})
    plan, recipe = (
        shardplan.plan(graph, LINKED, precision="fp32", stages=1, recipe=asked) for asked in (None, {})
    )
    assert plan.step_seconds < 0.97 * recipe.step_seconds and plan.recipe is None
    assert plan.parameters["top.head.weight"].compute_layout == "S0,R"
    assert plan.parameters["blocks.0.feed.1.up.weight"].compute_layout == "R,R"
    assert re.fullmatch(r"Tensor parallel .*% (data parallel|ZeRO-.|FSDP)\)", plan.summary)
    on_ranks(run_plans, 2, model, inputs, [plan])


class ConvolutionsUnderAHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 64, 3))
        self.head = nn.Linear(64, 20000)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.head(self.trunk(images).mean((2, 3))), labels)


def test_the_summary_does_not_take_a_tensor_parallel_weight_for_fsdp():
    graph = shardplan.capture(ConvolutionsUnderAHead(), (torch.ones(32, 3, 32, 32), torch.ones(32).long()))
    plan = shardplan.plan(graph, LINKED, precision="fp32", stages=1, pins={"trunk.*.weight": "R,R,R,R"})
    assert plan.parameters["head.weight"].compute_layout == "S0,R"
    assert re.fullmatch(r"Data parallel .*% tensor parallel\)", plan.summary)


def test_a_scaled_validation_leaves_each_rank_two_samples():
    graph = shardplan.capture(ConvolutionsUnderAHead(), (torch.ones(32, 3, 32, 32), torch.ones(32).long()))
    eight = {"device": "cpu", "levels": [{"size": 8, "bandwidth": "10 Gb/s", "latency": "30 us"}]}
    plan = shardplan.plan(graph, eight, precision="fp32", stages=1, mesh=(8,))
    assert not plan.mesh.data_axes
    small = scaled(plan, Reading(plan), 4, may_shrink_model=False)
    assert small.changes == ["mesh 8 to 4", "batch 32 to 8"] and not small.notes


@pytest.mark.parametrize("name", zoo.NAMES[::3])
def test_random_plans_equal_plain_pytorch(name):
    graph = zoo.graph(name, 8)
    plans = [
        plan for seed in range(6) if not (plan := random_plan(graph, (2,), seed, busy=True)).mesh.data_axes
    ]
    assert plans
    on_ranks(run_plans, 2, zoo.model(name), zoo.inputs(name, batch=8), plans[:2])


def test_where_it_gains_little_the_plan_stays_data_parallel():
    plan = shardplan.plan("llama3-8b", "h100:2x8", stages=1)
    assert plan.data_shard(0).count == 16
