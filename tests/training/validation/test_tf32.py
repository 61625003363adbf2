"""A validation computes float32 as float32, whatever torch's defaults or the model's file say."""

from unittest.mock import patch

import pytest
import torch

import shardplan
from shardplan.validation import comparing, reference
from tests.ranks import on_ranks
from tests.training.oracle import recipe_plan
from tests.training.saves.released_run import Tiny, batch


@pytest.fixture(scope="module")
def plan():
    return recipe_plan(shardplan.capture(Tiny(), batch(0)), "replicate=1", precision="fp32")


def settings_in_a_step(case, switch):
    if switch == "older":
        torch.set_float32_matmul_precision("high")
    elif switch == "newer":
        torch.backends.fp32_precision = "tf32"
    seen, step, cudnn, matmul = (
        set(),
        comparing._Trainee.step,
        torch.backends.cudnn,
        torch.backends.cuda.matmul,
    )

    def watched(*args):
        seen.update(part.fp32_precision for part in (cudnn.conv, cudnn.rnn, matmul))
        seen.update((cudnn.allow_tf32, matmul.allow_tf32))
        return step(*args)

    with patch.object(comparing._Trainee, "step", watched):
        assert comparing.compare(case)["ok"]
    return seen


@pytest.mark.parametrize("switch", [None, "older", "newer"])
def test_the_ranks_of_a_validation_use_no_tf32(plan, switch):
    assert on_ranks(settings_in_a_step, 1, reference.make_case(plan, 1, None)[0], switch) == [{"ieee", False}]


def test_the_reference_is_exact_and_leaves_the_callers_setting(plan):
    switch, seen, make = torch.backends.mkldnn.matmul, [], reference.make_optimizer
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        with patch.object(
            reference, "make_optimizer", lambda *a: seen.append(switch.fp32_precision) or make(*a)
        ):
            reference.make_case(plan, 1, None)
        assert seen == ["ieee"] and switch.fp32_precision == "bf16"
    finally:
        switch.fp32_precision = before
