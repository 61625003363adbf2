"""Loops that reach around the model: aliases, swapped weights, hooks over several calls and replayed seeds."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import shardplan
from shardplan.frontend.ops.attention import fused_attention
from shardplan.runtime.comm.together import gathered
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan, unasked

WORDS = torch.arange(40).square().view(8, 5) % 7


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.side, self.middle = nn.Embedding(7, 6), nn.Linear(6, 2), nn.Identity()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(2)
        )
        self.register_buffer("gain", torch.ones(2, 6))
        self.least, self.shows = 0, False

    def forward(self, words, labels):
        hidden = self.layers[1](self.middle(self.layers[0](self.embed(words))))
        counted = (labels >= self.least).float()
        losses = functional.cross_entropy(hidden.mT, labels % 6, reduction="none")
        loss = (losses * counted).sum() / counted.sum()
        return (loss, hidden, self.side(hidden)) if self.shows else loss


def step(model, words=WORDS):
    if hasattr(model, "shard_inputs"):
        return shardplan.accumulate(model, (words[:, :-1], words[:, 1:]))
    (loss := model(words[:, :-1], words[:, 1:])).backward()
    return loss.detach()


def in_the_middle(model, function):
    model.middle.register_forward_hook(lambda module, args, output: function(output))


def changing_denominator(model, shard):
    shard()
    return [step(model) for model.least in (0, 1, 2, 4)]


def swapped_weights(model, shard):
    shard()
    own = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = p.data * 0.5
    halved = step(model)
    for p, data in zip(model.parameters(), own, strict=True):
        p.data = data
    return halved, step(model)


def numbers_of_shards(model, shard):
    shard()
    step(model)
    return [(p.grad.norm().item(), float(p.detach().max())) for p in model.parameters() if p.grad is not None]


def hooks_over_two_calls(model, shard):
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    shard()
    (model(WORDS, WORDS) + model(WORDS, WORDS.flip(1))).backward()


def optimizer_in_backward(model, shard):
    def update(p):
        p.detach().sub_(p.grad.tanh())
        p.grad = None

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(update)
    shard()
    (model(WORDS, WORDS) + model(WORDS, WORDS.flip(1))).backward()
    return step(model)


def hooks_and_a_penalty(model, shard):
    seen = []
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        p.register_post_accumulate_grad_hook(seen.append)
    held = list(shard().layers.parameters())
    for _ in range(2):
        (model(WORDS, WORDS) + 0.1 * sum(whole(p).square().sum() for p in held)).backward()
    return {sum(each is p for each in seen) for p in held} == {2}


def hooks_in_eager_calls(model, shard):
    model.register_forward_hook(lambda module, args, loss: loss * (2 if loss > 0 else 1))
    return hooks_and_a_penalty(model, shard), optimizer_in_backward(model, lambda: model)


def whole(parameter):
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def failed_assertion(model, shard):
    limit = torch.tensor(100.0)
    model.layers[0].register_forward_hook(
        lambda module, args, x: torch._assert((x < limit).all(), "too large")
    )
    shard()
    losses = step(model), step(model)
    limit.fill_(-100)
    with pytest.raises(Exception, match="too large"):
        step(model)
    return losses


def unused_output(model, shard):
    shard().shows = True
    model(WORDS, WORDS)[0].backward()


def view_of_a_buffer(model, shard):
    row = model.gain[0]
    in_the_middle(model, lambda x: (model.gain.mul_(0.5), x * row)[1])
    shard()
    return step(model), step(model)


def buffer_written_before_backward(model, shard):
    in_the_middle(model, lambda x: (x * model.gain[0].clone(), model.gain.mul_(2))[0])
    shard()
    (model(WORDS, WORDS) + model(WORDS, WORDS)).backward()


def overlapping_inputs(model, shard):
    model.register_forward_pre_hook(lambda module, args: (args[0], args[1].clamp_(max=2)))
    shard()
    return step(model, words := WORDS.clone()), words


def reused_array(model, shard):
    array = np.zeros(6, np.float32)
    for layer in model.layers:
        layer.register_forward_hook(lambda m, args, x: x + torch.from_numpy(np.add(array, 1, out=array)))
    shard()
    return step(model)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, model):
        return x * model.gain[0]

    @staticmethod
    def backward(context, gradient):
        return gradient, None


def function_that_reads_a_written_buffer(model, shard):
    in_the_middle(model, lambda x: (model.gain.mul_(0.5), Scaled.apply(x, model))[1])
    shard()
    return step(model)


def gradients_by_frequency(model, shard):
    shard().embed.scale_grad_by_freq = True
    return step(model), step(model)


def earlier_gradients_and_moments(model, shard):
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    step(model)
    optimizer.step()
    shard()
    step(model)
    optimizer.step()
    return step(model)


def replayed_seed(model, shard, make=nn.Dropout):
    model.middle = nn.Sequential(model.middle, make())
    shard()
    with torch.no_grad():
        state = torch.get_rng_state()
        first, second = model(WORDS, WORDS), model(WORDS, WORDS)
        torch.set_rng_state(state)
        return bool(first == second), bool(first == model(WORDS, WORDS))


def replayed_seed_of_attention(model, shard):
    def attend(x):
        return fused_attention(*[x[:, None]] * 3, None, 0.5)[:, 0]

    in_the_middle(model, attend)
    return replayed_seed(model, shard, nn.Identity)


def replayed_seed_of_an_opaque_module(model, shard):
    def checked():
        (dropout := nn.Dropout()).register_forward_hook(lambda m, args, x: 1 / 0 if x.isnan().any() else None)
        return dropout

    return replayed_seed(model, lambda: (shard(), model(WORDS, WORDS), model(WORDS, WORDS)), checked)


def torchs_seed_alone(model, shard):
    """The ranks' `random` differ, as they do unseeded. Their batches come from torch's generator."""
    random.seed(dist.get_rank())
    model.middle = nn.Dropout(1e-9)
    shard()
    for _ in range(2):
        step(model, torch.randint(7, (8, 5)))
        for p in model.parameters() if not is_split(model) else ():
            p.detach().add_(torch.randn_like(p), alpha=0)
    model.zero_grad()
    return len(set(gathered(torch.rand(()).item())))


def is_split(model):
    return len(set(map(str, gathered([name for name, _ in model.named_parameters()])))) > 1


def writes_to_rows(model, shard):
    shard()
    step(model)
    for p in [p for p in model.layers.parameters() if p.dim() == 2]:
        with torch.no_grad():
            p[4:] = p[:4].mean(0)
            p[:, 1].mul_(2)
        p.data[3].zero_()
        p.data[1][2:] += 1
        p.data.chunk(2)[1].t().mul_(0.5)
        p.grad[:3] = 0
        p.grad[5:].copy_(p.detach()[5:])
    return step(model)


def penalties(model, shard):
    held = [p for p in shard().layers.parameters() if p.dim() == 2]
    penalty = sum(p.norm() + p[:3].square().sum() for p in held)
    (model(WORDS, WORDS) + 0.1 * penalty).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return float(f"{norm:.3f}"), all(torch.equal(p, p.detach().clone()) for p in held if not is_split(model))


def copied_teacher(model, shard):
    teacher = copy.deepcopy(shard()).eval()
    step(model)
    torch.optim.SGD(model.parameters(), 1).step()
    with torch.no_grad():
        return teacher(WORDS, WORDS), teacher.forward(WORDS, WORDS), model(WORDS, WORDS)


LOOPS = (changing_denominator, swapped_weights, hooks_over_two_calls, unused_output, view_of_a_buffer)
LOOPS += (
    buffer_written_before_backward,
    overlapping_inputs,
    reused_array,
    replayed_seed,
    optimizer_in_backward,
)
LOOPS += (function_that_reads_a_written_buffer, gradients_by_frequency, earlier_gradients_and_moments)
LOOPS += (failed_assertion, hooks_and_a_penalty, hooks_in_eager_calls)
LOOPS += (replayed_seed_of_attention, replayed_seed_of_an_opaque_module, torchs_seed_alone, writes_to_rows)
LOOPS += (penalties, copied_teacher)


def follow(plan):
    for loop in (*LOOPS, *[numbers_of_shards] * (len(plan.stages) == 1)):
        plain, model = Tagger(), Tagger()
        want = loop(plain, lambda plain=plain: plain)
        got = loop(model, lambda model=model: shardplan.parallelize(model, plan))
        torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, msg=lambda m, loop=loop: f"{loop}: {m}")
        if plain.embed.weight.grad is not None:
            assert_gradients_match(model, plain, label=loop.__name__)


def plan_for(recipe):
    graph, stages = shardplan.capture(Tagger(), (WORDS[:, 1:], WORDS[:, :-1])), 2 if "pp" in recipe else 1
    plan = recipe_plan(
        graph, recipe.split()[0], micro_batch=2, stages=stages, precision="fp32", recompute="none"
    )
    return unasked(plan) if "unasked" in recipe else plan


@pytest.mark.filterwarnings("ignore:.*whole batch")
@pytest.mark.parametrize("recipe", ["shard=2", "tp=2", "pp=2", "pp=2 unasked"])
def test_loops_follow_plain_pytorch(recipe):
    on_ranks(follow, 2, plan_for(recipe), timeout=600)


class Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.weight = weight
        return x + weight.sum()

    @staticmethod
    def backward(context, gradient):
        context.weight.grad = torch.full_like(context.weight, gradient.sum())
        return gradient, None


def refusals(plan):
    model = shardplan.parallelize(Tagger(), plan)
    model.shows = True
    loss, hidden, side = model(WORDS, WORDS)
    for ask in (
        hidden.retain_grad,
        lambda: hidden.register_hook(abs),
        lambda: torch.autograd.grad(loss, hidden),
    ):
        with pytest.raises(shardplan.InputError, match="also reads itself"):
            ask()
    side.retain_grad()
    (loss + side.sum()).backward(retain_graph=True)
    assert bool((side.grad == 1).all())
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(shardplan.InputError, match="modified in place"):
        loss.backward()

    with pytest.raises(shardplan.InputError, match="'words' differs between ranks"):
        model(WORDS * dist.get_rank(), WORDS)

    model = Tagger()
    in_the_middle(model, lambda x: Accumulating.apply(x, model.side.weight))
    with pytest.raises(shardplan.InputError, match=r"uses a parameter's \.grad"):
        step(shardplan.parallelize(model, plan))

    model = Tagger()
    view = model.side.weight.detach()[0]
    in_the_middle(model, lambda x: x + view)
    with pytest.raises(shardplan.InputError, match=r"view of 'side\.weight'"):
        step(shardplan.parallelize(model, plan))


def test_what_cannot_follow_it_is_refused():
    on_ranks(refusals, 2, plan_for("shard=2"))
