"""State that changes between a checkpointed function's forward and its backward.

The oracle is plain PyTorch with and without the checkpoint. Where the two agree a plan gives their result. Where they
do not, torch's gradient is that of no loss, and the backward is refused.
"""

import gc
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplan
from tests.ranks import on_ranks
from tests.training.live.test_live_corners import WORDS, Tagger, in_the_middle, step
from tests.training.oracle import assert_gradients_match, recipe_plan

CASES = {}


def case(*, is_refused):
    """A case gives the code for the model's middle, and may give what the loop does before backward."""

    def add(function):
        CASES[function] = is_refused
        return function

    return add


@case(is_refused=True)
def attribute_set_later_in_forward(model, wrap):
    def middle(x):
        model.scale = 2.0
        x, model.scale = wrap(lambda x: (x * model.scale).sin(), x), 3.0
        return x

    return middle, None


@case(is_refused=True)
def late_binding_of_a_layer(model, wrap):
    def middle(x):
        for layer in model.layers:
            x = wrap(lambda x: layer(x).sin(), x)  # noqa: B023
        return x

    return middle, None


@case(is_refused=True)
def late_binding_of_an_activation(model, wrap):
    def middle(x):
        for _ in range(2):
            gate = x.cos()
            x = wrap(lambda x: (x * gate.detach()).sin(), x)  # noqa: B023
        return x

    return middle, None


@case(is_refused=True)
def buffer_written_later_in_forward(model, wrap):
    def middle(x):
        x = wrap(lambda x: (x + model.gain[0]).sin(), x)
        model.gain.add_(1)
        return x

    return middle, None


@case(is_refused=True)
def buffer_assigned_later_in_forward(model, wrap):
    def middle(x):
        x = wrap(lambda x: (x + model.gain[0]).sin(), x)
        model.gain.data = model.gain + 1
        return x

    return middle, None


@case(is_refused=True)
def counter_that_python_reads(model, wrap):
    def middle(x):
        x = wrap(lambda x: (x * model.gain[0, 0].item()).sin(), x)
        model.gain.add_(1)
        return x

    return middle, None


@case(is_refused=True)
def attribute_set_by_the_loop(model, wrap):
    return partial(wrap, lambda x: (x * model.scale).sin()), lambda: setattr(model, "scale", model.scale + 1)


@case(is_refused=True)
def attribute_set_after_an_eager_call(model, wrap):
    middle, between = attribute_set_by_the_loop(model, wrap)
    return lambda x: middle(x) * int(x.isfinite().all()), between


@case(is_refused=True)
def buffer_written_by_the_loop(model, wrap):
    return partial(wrap, lambda x: (x + model.gain[0]).sin()), lambda: model.gain.data.add_(1)


@case(is_refused=True)
def frozen_weight_written_by_the_loop(model, wrap):
    model.side.requires_grad_(False)
    return partial(wrap, lambda x: (x + model.side.weight[0]).sin()), lambda: model.side.weight.data.add_(1)


@case(is_refused=True)
def row_that_one_rank_holds(model, wrap):
    model.side.requires_grad_(False)

    def between():
        model.side.weight.data[1:] += 1

    return partial(wrap, lambda x: (x + model.side.weight.sum(0)).sin()), between


@case(is_refused=True)
def array_written_by_the_loop(model, wrap):
    shift = np.ones(6, np.float32)
    return partial(wrap, lambda x: (x + torch.tensor(shift)).sin()), lambda: np.add(shift, 1, out=shift)


@case(is_refused=True)
def activation_replaced_by_another_call(model, wrap):
    def middle(x):
        model.condition = x.detach().cos()
        return wrap(lambda x: (x * model.condition).sin(), x)

    return middle, lambda: model(WORDS.flip(1), WORDS)


@case(is_refused=True)
def cached_activation_cleared_by_the_loop(model, wrap):
    """torch fills it again in backward, and the next forward finds that."""

    def inner(x):
        model.kept = x.detach() if model.kept is None else model.kept
        return (x * model.kept).sin()

    return partial(wrap, inner), lambda: setattr(model, "kept", None)


@case(is_refused=False)
def penalty_taken_by_the_loop(model, wrap):
    def inner(x, gate):
        model.kept = x.detach().square().mean()
        return (x * model.condition + gate + torch.randn(()) * 0).sin()

    def middle(x):
        model.condition = x.detach().cos()
        return wrap(inner, x, x.tanh())

    return middle, lambda: setattr(model, "kept", None)


@case(is_refused=False)
def counters_that_it_does_not_read(model, wrap):
    def middle(x):
        model.scale += 1
        x = wrap(lambda x: model.layers[0](x.reshape(x.shape[0], -1, 6)), x)
        model.gain.add_(1)
        return x

    return middle, lambda: model(WORDS.flip(1), WORDS)


@case(is_refused=False)
def detached_teacher_moved_by_the_loop(model, wrap):
    def teacher(x):
        return (x + model.gain[0]).sin()

    return lambda x: x * wrap(teacher, wrap(teacher, x)).detach(), lambda: model.gain.add_(1)


@case(is_refused=False)
def counter_written_before_it(model, wrap):
    def middle(x):
        model.gain.add_(1)
        return wrap(lambda x: (x * model.gain[0, 0].item() + model.gain[1]).sin(), x)

    return middle, lambda: setattr(model, "scale", model.scale + 1)


@case(is_refused=False)
def constant_cache_cleared_in_forward(model, wrap):
    def inner(x):
        model.kept = torch.arange(6.0) if model.kept is None else model.kept
        return (x * model.kept).sin()

    def middle(x):
        x, model.kept = wrap(inner, wrap(inner, x)), None
        return x

    return middle, None


@case(is_refused=False)
def attribute_set_and_set_back(model, wrap):
    def middle(x):
        x, model.scale = wrap(lambda x: (x * model.scale).sin(), x), 5.0
        return x

    return middle, lambda: setattr(model, "scale", 2.0)


@case(is_refused=False)
def autocast_and_an_eager_end(model, wrap):
    def middle(x):
        with torch.autocast("cpu", enabled=False):
            x = wrap(model.layers[0], x)
        model.layers[0].calls = 1
        return x * int(x.isfinite().all())

    return middle, lambda: setattr(model.layers[0], "calls", 2)


def built(build, wrap, plan=None):
    model = Tagger()
    model.scale, model.kept = 2.0, None
    middle, between = build(model, wrap)
    in_the_middle(model, middle)
    return shardplan.parallelize(model, plan, check=False) if plan else model, between


def train(model, between):
    for words in (WORDS, WORDS.flip(0)):
        loss = model(words, words)
        between and between()
        loss.backward()
    return model


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def follow(plan):
    warnings.simplefilter("ignore")
    for reentrant in (False, True):
        wrap = partial(checkpoint, use_reentrant=reentrant)
        for build, is_refused in CASES.items():
            label = f"{build.__name__}, {reentrant=}"
            plain, unwrapped = train(*built(build, wrap)), train(*built(build, lambda f, *args: f(*args)))
            assert torch.allclose(gradients(plain), gradients(unwrapped)) != is_refused, label
            model, between = built(build, wrap, plan)
            if not is_refused:
                assert_gradients_match(train(model, between), plain, label=label)
                continue
            message = r"'middle' checkpoints a function \(test_\w+.py, line \d+\)"
            with pytest.raises(shardplan.ShardplanError, match=message):
                train(model, between)
                raise AssertionError(f"{label} was not refused")
            if between is None:
                with pytest.raises(shardplan.ShardplanError, match=message):
                    step(model)
            assert all(p.grad is None for p in model.parameters()), label


def test_a_backward_is_refused_just_where_torchs_recompute_would_differ():
    graph = shardplan.capture(Tagger(), (WORDS, WORDS.clone()))
    on_ranks(follow, 2, recipe_plan(graph, "shard=2", precision="fp32"))


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        a, b, c, d = (self.first(x) + shift for shift in range(4))
        function = partial(lambda x, more, c=c: self.second(x) * more["b"][0] * c * d, more={"b": [b]})
        return checkpoint(function, a, use_reentrant=False).sum()


def watch_memory(plan):
    model, x = shardplan.parallelize(Closing(), plan), torch.ones(2, 4)
    model(x).backward()
    given, loss = weakref.ref(x := x.clone()), model(x)
    loss.backward()
    del x
    gc.collect()
    assert given() is None and loss.grad_fn
    return len(model._runner.live.engine.graph.outputs)


def test_the_watch_keeps_no_activation_and_a_kept_loss_keeps_no_batch():
    graph = shardplan.capture(Closing(), (torch.ones(2, 4),))
    assert (
        on_ranks(watch_memory, 2, recipe_plan(graph, "shard=2", precision="fp32")) == [len(graph.outputs)] * 2
    )
