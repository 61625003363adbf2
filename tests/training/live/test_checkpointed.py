"""`torch.utils.checkpoint` runs its function again in backward, and what that changes shows under a plan too."""

import inspect
import itertools
import random
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.nn import functional
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import shardplan
from tests.ranks import on_ranks
from tests.training.live.test_live_corners import WORDS, Tagger, in_the_middle, step
from tests.training.oracle import assert_gradients_match, recipe_plan, unasked


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


WAYS = {
    "without reentry": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "the Function": lambda function, x: CheckpointFunction.apply(function, True, x),
    "nested": lambda function, x: checkpoint(
        lambda x: checkpoint(function, x.sin(), use_reentrant=False).cos(), x, use_reentrant=True
    ),
    "composable": lambda function, x: composable_checkpoint(Applying(function))(x),
    "composable, nested": lambda function, x: composable_checkpoint(
        Applying(lambda x: composable_checkpoint(Applying(function))(x.sin()).cos())
    )(x),
}
if torch.__version__ >= "2.14":
    WAYS["decorator"] = lambda function, x: checkpoint(use_reentrant=False)(function)(x)


def batch_norm(model, x):
    return model.norm(x.mT).mT


def functional_batch_norm(model, x):
    return functional.batch_norm(x.mT, model.norm.running_mean, model.norm.running_var, training=True).mT


def counter(model, x):
    model.calls += 1
    return x * (1 + model.calls / 10)


def running_average(model, x):
    model.gain = 0.5 * model.gain + 0.5 * x.detach().mean((0, 1))
    return x + model.gain[0]


def appended(model, x):
    model.kept.append(x.detach())
    return x


def python_draw(model, x):
    return x + random.random()


def read_before_batch_norm(model, x):
    return batch_norm(model, x if x.isfinite().all() else -x)


def iterated(model, x):
    model.calls = next(model.counter)
    return x * (1 + model.calls / 10)


def frozen_batch_norm(model, x):
    return functional.batch_norm(x.mT, model.norm.running_mean, model.norm.running_var).mT


def kept(model, x):
    model.kept = [x.detach()]
    return x


def cached(model, x):
    if not model.kept:
        model.calls, model.kept = 6, [torch.arange(6.0)]
    return x * model.kept[0]


def first_call(model, x):
    is_first, model.calls = not model.calls, 1
    return 2 * x.sin() if is_first else 3 * x.sin()


SHOWING = batch_norm, functional_batch_norm, counter, running_average, appended, python_draw
SHOWING += (read_before_batch_norm, iterated, first_call)
UNSEEN = frozen_batch_norm, kept, cached


def trained(body, way, plan=None):
    random.seed(0)
    model = Tagger()
    model.norm, model.calls, model.kept = nn.BatchNorm1d(6), 0, []
    model.counter = itertools.count() if body is iterated else None
    in_the_middle(model, lambda x: way(lambda x: model.layers[0](body(model, x)).tanh(), x))
    if plan:
        shardplan.parallelize(model, plan, check=False)
    losses = [step(model) for _ in range(3)]
    return model, (losses, dict(model.named_buffers()), model.calls, model.kept, random.random())


def follow(plan):
    follow_loops(plan)
    for name, way in WAYS.items():
        for body in (*SHOWING, *UNSEEN) if name == "without reentry" else (batch_norm, counter, kept):
            label = f"{body.__name__}, {name}"
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                (plain, want), (model, got) = trained(body, way), trained(body, way, plan)
            torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, msg=lambda m, at=label: f"{at}: {m}")
            assert_gradients_match(model, plain, label=label)
            assert any("whole batch" in str(each.message) for each in caught) == (body in SHOWING), label


@pytest.mark.parametrize("recipe", ["shard=2", "pp=2"])
def test_the_second_run_has_its_effects_and_only_then_is_the_call_eager(recipe):
    graph, stages = shardplan.capture(Tagger(), (WORDS, WORDS.clone())), 2 if "pp" in recipe else 1
    plan = recipe_plan(graph, recipe, stages=stages, precision="fp32")
    on_ranks(follow, 2, unasked(plan) if stages > 1 else plan)


def whole_call(model, shard):
    norm = model.norm = nn.BatchNorm1d(6)
    in_the_middle(model, lambda x: norm(x.mT).mT)
    shard()
    for _ in range(2):
        checkpoint(model, WORDS, WORDS, use_reentrant=False).backward()
    return dict(model.named_buffers())


def kept_under_reentry(model, shard):
    """Only what the function returns has a gradient."""

    def inside(x):
        model.aux, model.last = x.square().mean(), x.sin()
        return model.last

    in_the_middle(model, lambda x: checkpoint(inside, x, use_reentrant=True) + model.aux + model.last)
    return step(shard()), step(model)


def written_from_outside(model, shard):
    def around(x):
        model.total = torch.zeros(())
        return checkpoint(lambda x: x.sin() + 0 * model.total.add_(1), x, use_reentrant=False).tanh()

    in_the_middle(model, around)
    return step(shard()), model.total


def global_hook(model, shard):
    calls = []
    in_the_middle(model, lambda x: checkpoint(model.layers[0], x, use_reentrant=True))
    shard()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: calls.append(1)):
        model(WORDS, WORDS).backward()
    return len(calls)


def composable_on_layers(model, shard):
    calls = []
    composable_checkpoint(model.layers[0]), composable_checkpoint(model.layers[1])
    model.layers[1][0].register_forward_hook(lambda module, args, x: calls.append(1))
    return step(shard()), step(model), len(calls)


def composable_on_the_model(model, shard):
    norm = model.norm = nn.BatchNorm1d(6)
    in_the_middle(composable_checkpoint(model), lambda x: norm(x.mT).mT)
    return step(shard()), step(model), dict(model.named_buffers())


def composable_after_a_pre_hook(model, shard):
    model.layers[1].register_forward_pre_hook(lambda module, args: 2 * args[0])
    composable_checkpoint(model.layers[1])
    return step(shard())


def composable_and_opaque(model, shard):
    model.layers[1][1].register_forward_hook(lambda module, args, x: x if x.isfinite().all() else -x)
    model.layers[0].register_full_backward_hook(lambda module, inputs, outputs: (0.5 * inputs[0],))
    composable_checkpoint(model.layers[0]), composable_checkpoint(model.layers[1])
    return step(shard()), step(model), step(model)


def follow_loops(plan):
    composable = (
        composable_on_layers,
        composable_on_the_model,
        composable_after_a_pre_hook,
        composable_and_opaque,
    )
    for loop in (whole_call, kept_under_reentry, written_from_outside, global_hook, *composable):
        plain, model = Tagger(), Tagger()
        want = loop(plain, lambda plain=plain: plain)
        got = loop(model, lambda model=model: shardplan.parallelize(model, plan, check=False))
        torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, msg=lambda m, loop=loop: f"{loop}: {m}")
        assert_gradients_match(model, plain, label=loop.__name__)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=7, **sizes)).train()


def follow_transformers(plan):
    def run(plan, reentrant, keep):
        model, seen = llama(), []
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda m, args, x: keep(seen, x.detach()))
        if plan:
            shardplan.parallelize(model, plan)
        out = model(input_ids=WORDS, labels=WORDS, output_hidden_states=True)
        out.loss.backward()
        return model, (out.loss, out.hidden_states, seen)

    def overwrite(seen, x):
        seen[:] = [x]

    for reentrant in (False, True):
        for keep in (list.append, overwrite):
            (plain, want), (model, got) = run(None, reentrant, keep), run(plan, reentrant, keep)
            torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)
            assert_gradients_match(model, plain)


@pytest.mark.filterwarnings("ignore:.*whole batch")
def test_gradient_checkpointing_of_transformers_with_hooks_and_hidden_states():
    graph = shardplan.capture(llama(), {"input_ids": WORDS, "labels": WORDS.clone()})
    on_ranks(follow_transformers, 2, recipe_plan(graph, "shard=2", precision="fp32"))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_read_of_values_under_a_checkpoint_makes_only_its_own_module_opaque(way):
    model = Tagger()
    model.reader = Applying(lambda x: x if x.isfinite().all() else -x)
    in_the_middle(model, lambda x: way(lambda x: model.reader(x).tanh(), x))
    opaque = shardplan.capture(model, (WORDS, WORDS.clone())).origin["opaque"]
    assert list(opaque) == ["reader"] and "reads the values" in opaque["reader"]
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None and torch.is_grad_enabled()


def test_a_capture_names_the_checkpoint():
    model = Tagger()
    model.norm = nn.BatchNorm1d(6)
    in_the_middle(model, lambda x: checkpoint(batch_norm, model, x, use_reentrant=False))
    assert "checkpoints code that changes" in shardplan.capture(model, (WORDS, WORDS.clone())).origin["eager"]


def test_a_model_is_captured_twice_in_a_process_that_has_never_checkpointed(monkeypatch):
    """torch's first checkpoint leaves an attribute on that function, and a capture undoes such changes."""
    model = Tagger()
    in_the_middle(model, lambda x: checkpoint(torch.tanh, x, use_reentrant=False))
    first = shardplan.capture(model, (WORDS, WORDS.clone()))
    monkeypatch.delattr(inspect.unwrap(checkpoint), "__dynamo_disable", raising=False)
    assert shardplan.capture(model, (WORDS, WORDS.clone())).to_dict() == first.to_dict()
