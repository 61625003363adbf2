"""What is priced by counting costs what its arithmetic does, and plans of the last release still run."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardplan
from shardplan.plans.reading import Reading
from tests.ranks import on_ranks
from tests.training import forked
from tests.training.live.habits import Recomputing
from tests.training.oracle import assert_gradients_match, recipe_plan

FP32 = {"precision": "fp32", "recompute": "none"}


class Block(nn.Module):
    def __init__(self, width, checks):
        super().__init__()
        self.up, self.down, self.checks = nn.Linear(width, 4 * width), nn.Linear(4 * width, width), checks

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        if self.checks and not x.isfinite().all():
            raise FloatingPointError
        return x


class Blocks(nn.Module):
    def __init__(self, width=8, checks=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(Block(width, checks), Block(width, checks))

    def forward(self, x):
        return self.layers(x).square().mean()


def forward_flops(plan):
    reading = Reading(plan)
    analysis, prices = reading.analysis, reading.routes().prices
    return sum(analysis.rows[index].flops(prices.call(index)) for index in analysis.operators)


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def test_opaque_layers_are_named_and_cost_what_the_traced_ones_do():
    x = torch.ones(4, 256, 512)
    traced, opaque = (
        recipe_plan(shardplan.capture(Blocks(512, checks), (x,)), "shard=2", **FP32)
        for checks in (False, True)
    )
    (warning,) = (text for text in opaque.warnings if "is opaque" in text)
    assert all(text in warning for text in ("'layers.0'", "'layers.1'", "test_opaque.py", "own samples"))
    assert forward_flops(opaque) == pytest.approx(counted(Blocks(512), x), rel=0.02)
    assert opaque.step_seconds == pytest.approx(traced.step_seconds, rel=0.2)
    assert opaque.memory.peak_bytes == pytest.approx(traced.memory.peak_bytes, rel=0.2)
    assert opaque.memory.breakdown["weights"] == traced.memory.breakdown["weights"]
    assert forked.validate(opaque, dry_run=True)["ok"]
    with pytest.raises(shardplan.InputError, match="--model"):
        shardplan.validate(opaque)


class Guarded(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, words):
        return self.function(x, words) if x.isfinite().sum() else x


class Around(nn.Embedding):
    def __init__(self, function):
        super().__init__(1000, 8)
        self.inner = Guarded(function)

    def forward(self, words):
        return self.inner(super().forward(words), words).square().mean()


def hooked(x, hook):
    x = x.clone()
    x.register_hook(hook)
    return x


def checked(x, words):
    if x.isnan().any() or not (words >= 0).all():
        raise ValueError
    return x


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (checked, False),
        (lambda x, words: x.nan_to_num().clamp(max=1e9), False),
        (lambda x, words: x / (x.abs().max() / 1e9).clamp(min=1), True),
        (lambda x, words: torch.where(x.max() > 1e9, 0, x), True),
        (lambda x, words: x * 0.5 if x.isnan().sum() else x, True),
        (lambda x, words: x * 2 if (words == 987).any() else x, True),
        (lambda x, words: hooked(x, lambda g: g if g.isfinite().all() else torch.zeros_like(g)), True),
        (lambda x, words: hooked(checked(x, words), lambda g: g * 0.5 if g.norm() > 1e9 else g), True),
    ],
)
def test_samples_that_mix_only_for_rare_values_are_not_split(function, mixes):
    (warning,) = shardplan.capture(Around(function), (torch.ones(4, 3, dtype=torch.int64),)).warnings
    assert ("unsplit" if mixes else "own samples") in warning


def masked_if_any(x, words):
    dropped = torch.rand(len(x), 1, 1) < 0.5
    return x.masked_fill(dropped, 0) if dropped.any() else x


@pytest.mark.parametrize(
    ("function", "is_shared"),
    [
        (lambda x, words: x if torch.rand(()) < 0.5 else x - x.mean(0), True),
        (lambda x, words: x * torch.empty(1).uniform_().item(), True),
        (lambda x, words: x * (2 if (torch.rand(1) < 0.5).any() else 1), True),
        (lambda x, words: x.roll(torch.randperm(3).tolist()[0], 1), True),
        (lambda x, words: checked(nn.functional.dropout(x), words * (torch.rand(words.shape) < 0.5)), False),
        (masked_if_any, False),
    ],
)
def test_a_draw_that_python_reads_for_the_whole_batch_is_not_left_to_each_rank(function, is_shared):
    (warning,) = shardplan.capture(Around(function), (torch.ones(4, 3, dtype=torch.int64),)).warnings
    assert ("random draw" if is_shared else "own samples") in warning


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class Reversible(Block):
    def forward(self, x):
        return Recomputing.apply(self.down, self.up(x))


@pytest.mark.parametrize("kind", [Checkpointed, Reversible])
def test_probing_a_backward_that_calls_modules_leaves_no_gradient_in_the_model(kind):
    model = Blocks()
    model.layers[1] = kind(8, checks=True)
    model.layers[1].register_forward_hook(lambda module, args, x: checked(x, x.abs()))
    shardplan.capture(model, (torch.ones(4, 3, 8),))
    assert all(parameter.grad is None for parameter in model.parameters())


@torch.library.custom_op("opaque_test::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


product.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))
product.register_autograd(lambda context, gradient: (None, None))


class NoRule(nn.Linear):
    def forward(self, x):
        return product(x, self.weight).sum()


def test_an_operator_with_no_rule_is_priced_by_its_arithmetic():
    plan = recipe_plan(shardplan.capture(NoRule(256, 512), (torch.ones(128, 256),)), "shard=2", **FP32)
    assert forward_flops(plan) == pytest.approx(2 * 128 * 256 * 512, rel=0.02)


def follow(file):
    plain, model, x = Blocks(), shardplan.parallelize(Blocks(), file), torch.linspace(-1, 1, 96).view(4, 3, 8)
    (expected := plain(x)).backward()
    torch.testing.assert_close(shardplan.accumulate(model, (x,)), expected, atol=0, rtol=0.02)
    assert_gradients_match(model, plain, 0.05)
    assert model._runner.live.engine is not None


def test_a_plan_saved_by_the_first_release_runs():
    on_ranks(follow, 2, Path(__file__).with_name("released_plan.json"))
