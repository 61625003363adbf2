"""Loops with two losses and two optimizers, and layers with state, beside plain PyTorch."""

import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import shardplan
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan, whole_tensors

X = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    """It has a probe of its own, and a table that it makes when first called."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.probe = nn.Linear(6, 8), nn.Linear(8, 6), nn.Linear(6, 2)
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(x.shape[1]).cos()[:, None]
        x = self.down(self.up(x * self.table).tanh())
        return x, self.probe(x.detach()).square().mean()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.critic = nn.ModuleList(Block() for _ in range(2)), nn.Linear(6, 1)
        self.recurrent = nn.LSTM(6, 3, num_layers=2, bidirectional=True, batch_first=True)

    def body(self, x):
        x, first = self.layers[0](self.recurrent(x)[0])
        x, second = self.layers[1](x)
        return x, first + second

    def forward(self, x, part="all"):
        if part == "critic":
            return self.critic(x).sin().mean()
        hidden, probes = self.body(x)
        if part == "twice":
            return hidden.square().mean(), self.body(x + 1)[0].square().mean()
        return hidden if part == "generator" else (self.critic(hidden).square().mean() + 0 * probes, probes)


def optimizers(model, word):
    named = list(model.named_parameters())
    return [
        torch.optim.SGD([{"params": [p for n, p in named if (word in n) == own]}], 0.1)
        for own in (False, True)
    ]


def adversarial(model):
    generator, critic = optimizers(model, "critic")
    fake = model(X, "generator")
    (model(X, "critic") - model(fake.detach(), "critic")).backward()
    critic.step()
    model(fake, "critic").backward()
    generator.step()


def two_branches(model):
    for loss in model(X, "twice"):
        loss.backward()


def follow(plan):
    warnings.simplefilter("ignore")
    for loop in (adversarial, two_branches):
        plain, model = Network(), shardplan.parallelize(Network(), plan)
        for _ in range(2):
            loop(plain), loop(model)
        assert_gradients_match(model, plain, label=loop.__name__)
    loss, _ = model(X)
    assert model._runner.live.engine is not None
    loss.backward()
    with pytest.raises((shardplan.InputError, RuntimeError), match="retain_graph=True"):
        loss.backward()


@pytest.mark.parametrize("recipe", ["shard=2", "pp=2"])
def test_adversarial_steps_and_separate_backwards(recipe):
    on_ranks(follow, 2, recipe_plan(shardplan.capture(Network(), (X,)), recipe, precision="fp32"))


class Probed(Network):
    def forward(self, x):
        hidden, probes = self.body(x)
        return self.critic(hidden).square().mean(), probes


def probe_after_a_step(model):
    trunk, probe = optimizers(model, "probe")
    loss, probes = model(X)
    loss.backward()
    trunk.step()
    probes.backward()
    probe.step()


def follow_probe(plan, recompute):
    plain, model = Probed(), shardplan.parallelize(Probed(), plan)
    if recompute == "full":  # the probes' inputs would be made again, from the new weights
        with pytest.raises(shardplan.InputError, match="modified in place"):
            probe_after_a_step(model)
        return
    probe_after_a_step(plain), probe_after_a_step(model)
    torch.testing.assert_close(whole_tensors(model), dict(plain.named_parameters()))


@pytest.mark.parametrize(
    ("recipe", "recompute"), [("shard=2", "none"), ("pp=2", "none"), ("shard=2", "full")]
)
def test_a_step_between_two_backwards_is_refused_only_if_the_second_needs_its_weights(recipe, recompute):
    plan = recipe_plan(shardplan.capture(Probed(), (X,)), recipe, precision="fp32", recompute=recompute)
    on_ranks(follow_probe, 2, plan, recompute)


def fused_step(model):
    torch.optim.Adam(model.parameters(), fused=True).step()


def clamp_data(model):
    model.layers[0].up.weight.data.clamp_(-0.01, 0.01)


def assign_data(model):
    model.layers[0].up.weight.data = model.layers[0].up.weight.data * 0.5


def follow_hidden_writes(plan):
    for write in (fused_step, clamp_data, assign_data):
        model = shardplan.parallelize(Probed(), plan)
        model(X)[0].backward()
        loss, _ = model(X)
        write(model)
        with pytest.raises(shardplan.InputError, match="modified in place"):
            loss.backward()
    plain, model = Probed(), shardplan.parallelize(Probed(), plan)
    for each in (plain, model):
        clamp_data(each)
        loss, _ = each(X)
        clamp_data(each)  # which changes nothing now
        loss.backward()
    assert_gradients_match(model, plain)


def follow_indirect_writes(plan):
    refused = partial(pytest.raises, shardplan.InputError, match="modified in place")
    model = shardplan.parallelize(Probed(), plan)
    alias = model.layers[0].up.weight.data
    loss, _ = model(X)
    alias.mul_(0.5)
    with refused():
        loss.backward()
    del alias

    loss, probes = model(X)
    probes.backward()
    clamp_data(model)
    with refused():
        loss.backward()

    model.layers[0].up.requires_grad_(False)
    for write in (assign_data, lambda model: model.layers[0].up.weight.mul_(0.5)):
        loss, _ = model(X)
        write(model)
        with refused():
            loss.backward()


def test_a_write_by_an_old_alias_between_two_backwards_or_to_a_frozen_weight_is_noticed():
    plan = recipe_plan(shardplan.capture(Probed(), (X,)), "shard=2", precision="fp32")
    on_ranks(follow_indirect_writes, 2, plan)


def test_a_write_that_autograd_does_not_count_is_noticed_before_backward():
    plan = recipe_plan(shardplan.capture(Probed(), (X,)), "shard=2", precision="fp32")
    on_ranks(follow_hidden_writes, 2, plan)


class Scaled(Probed):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        scale = self.scale.exp()
        loss, probes = super().forward(x)
        return loss * scale, probes, scale


def keep_losses(plan):
    model, total, batches = shardplan.parallelize(Scaled(), plan), 0, []
    for _ in range(3):
        batch = X.clone()
        batches.append(weakref.ref(batch.untyped_storage()))
        loss, probes, scale = model(batch)
        loss.backward()
        total = total + loss + scale
    del batch, probes
    gc.collect()
    assert total.requires_grad
    assert [batch() for batch in batches[1:]] == [None, None]


@pytest.mark.parametrize("recipe", ["shard=2", "pp=2"])
def test_a_kept_loss_does_not_keep_its_pass(recipe):
    on_ranks(keep_losses, 2, recipe_plan(shardplan.capture(Scaled(), (X,)), recipe, precision="fp32"))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.position, self.layers = nn.Parameter(torch.randn(6)), nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        shared = x + self.position
        return tuple(layer(shared)[0].square().mean() for layer in self.layers)


def follow_two_heads(plan):
    plain, model = TwoHeads(), shardplan.parallelize(TwoHeads(), plan)
    for loss in (*plain(X), *model(X)):
        loss.backward()
    assert_gradients_match(model, plain)


def test_two_backwards_may_share_an_operator_that_saves_nothing():
    on_ranks(follow_two_heads, 2, recipe_plan(shardplan.capture(TwoHeads(), (X,)), "pp=2", precision="fp32"))
