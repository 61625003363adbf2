"""Loops that compute with the parameters themselves, or save what they computed, beside plain PyTorch."""

import io
import zipfile

import pytest
import torch
from torch import nn

import shardplan
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan, unasked, whole_tensors

TOKENS = torch.randint(8, (4, 5), generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(8, 6)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(2))
        )

    def forward(self, tokens):
        return self.layers(self.embed(tokens)).square().mean()


def penalties_in_place(model):
    loss, bonus = model(TOKENS), torch.tensor(0.0)
    loss += 0.1 * sum(parameter.square().sum() for parameter in model.parameters())
    for parameter in model.parameters():
        bonus -= parameter.abs().sum()
    (total := loss + 0.01 * bonus).backward()
    return total.item()


def padding_reset_before_backward(model):
    loss = model(TOKENS)
    model.embed.weight.data[0] = 0
    loss.backward()
    return loss.item()


def resumed_by_each_rank(model):
    optimizer, file = torch.optim.AdamW(model.parameters(), lr=0.01), io.BytesIO()
    averages = [parameter.detach().clone() for parameter in model.parameters()]
    for step in range(4):
        optimizer.zero_grad()
        model(TOKENS).backward()
        optimizer.step()
        for average, parameter in zip(averages, model.parameters(), strict=True):
            average.mul_(0.5).add_(parameter.data, alpha=0.5)
        if step == 0:
            torch.save([model.state_dict(), optimizer.state_dict(), averages], file)
        if step == 2:
            weights, state, averages = torch.load(io.BytesIO(file.getvalue()))
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
    return sum(average.square().sum().item() for average in averages)


def load_as_released(model):
    """`torch.save` names a function of ours for a tensor under a pipeline, and that function has moved."""
    saved, old = io.BytesIO(), io.BytesIO()
    torch.save(model.embed.weight.detach(), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(old, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"runtime.parameters.", b"runtime.training."))
    assert b"runtime.training.staged_tensors" in old.getvalue()
    assert torch.equal(torch.load(io.BytesIO(old.getvalue())).full_tensor(), model.embed.weight.full_tensor())


def follow(plan):
    for loop in (penalties_in_place, padding_reset_before_backward, resumed_by_each_rank):
        plain, model = Network(), shardplan.parallelize(Network(), plan)
        assert loop(model) == pytest.approx(loop(plain), rel=1e-5), loop.__name__
        assert_gradients_match(model, plain, label=loop.__name__)
        torch.testing.assert_close(whole_tensors(model), dict(plain.named_parameters()), msg=loop.__name__)
    if plan.pipeline:
        load_as_released(model)


@pytest.mark.parametrize("recipe", ["shard=2", "tp=2", "pp=2"])
def test_the_loop_gives_plain_pytorchs_result(recipe):
    plan = recipe_plan(shardplan.capture(Network(), (TOKENS,)), recipe, precision="fp32")
    on_ranks(follow, 2, unasked(plan) if recipe == "pp=2" else plan)
