"""What a plan records of its kernels, and how plans that differ only in those are told apart."""

from unittest.mock import patch

import pytest
import torch.distributed as dist

import shardplan
from shardplan.reports.diff import compare
from tests.ranks import on_ranks
from tests.training.kernels.decoders import Head, HeadedDecoder, batch
from tests.training.oracle import recipe_plan


def hold_different_plans(model, plain, others):
    for other in others:
        with pytest.raises(shardplan.InputError, match="hold different plans"):
            shardplan.parallelize(model, other if dist.get_rank() else plain)


def test_plans_that_differ_only_in_kernels_or_overlap_are_told_apart():
    model = HeadedDecoder(layers=1)
    plain = recipe_plan(shardplan.capture(model, batch()), "replicate=2", recompute="none")
    changes = {"requires": ["fused-loss"]}, {"options": plain.options | {"overlap": "none"}}
    others = [plain.model_copy(update=change) for change in changes]
    assert not any(compare(plain, other).same_decisions for other in others)
    on_ranks(hold_different_plans, 2, model, plain, others)


@pytest.mark.parametrize("asked", [None, True])
def test_a_plan_that_gives_up_the_fused_loss_records_what_was_asked(asked):
    graph = shardplan.capture(HeadedDecoder(Head(shift=True), layers=1), batch())
    with patch("shardplan.request.parts_head_from_loss", return_value=True):
        plan = shardplan.estimate(graph, "cpu:2", recipe="cp=2", fused_loss=asked, recompute="none")
    assert plan.requires == [] and plan.options.get("fused_loss") is asked
