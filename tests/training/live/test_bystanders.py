"""What shardplan changes in torch is not met by other threads, tensors or models."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shardplan
from shardplan.validation import reference
from tests.compat.threads import elsewhere
from tests.ranks import on_ranks
from tests.training.live.test_loop_on_parameters import TOKENS, Network
from tests.training.oracle import recipe_plan


@pytest.fixture(scope="module")
def plan():
    return recipe_plan(shardplan.capture(Network(), (TOKENS,)), "pp=2", precision="fp32")


def test_another_thread_builds_real_weights_meanwhile():
    with shardplan.without_weights():
        ours, theirs = nn.Linear(2, 2), elsewhere(lambda: nn.Linear(2, 2))
    assert ours.weight.is_meta and not theirs.weight.is_meta


def test_another_thread_keeps_its_precision_and_dropout_while_a_reference_trains(plan):
    def settings():
        return torch.backends.mkldnn.matmul.fp32_precision, bool(nn.Dropout(1.0)(torch.ones(1)))

    seen, forward = set(), Network.forward
    with patch.object(Network, "forward", lambda *args: seen.add(elsewhere(settings)) or forward(*args)):
        reference.make_case(plan, 1, f"{__file__}:build")
    assert seen == {settings()}


def build():
    return Network(), (TOKENS,)


def outcome(action):
    torch.manual_seed(0)
    try:
        result = action()
    except Exception as error:
        return type(error).__name__
    return repr((type(result), result.to_local() if isinstance(result, DTensor) else result))


def outcomes(mesh):
    """Of all that the runtime changes, on a DTensor and a model that are not its own."""

    def sharded():
        return distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])

    def trained(loss_scale):
        model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(model.parameters())
        scaler.scale(model(torch.ones(2)).sum() * loss_scale).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        return norm, model.weight, model.weight._version

    actions = [
        lambda: sharded().sum().item(),
        lambda: f"{sharded().sum():.1f}",
        lambda: f"{sharded()}",
        lambda: sharded()[2:4],
        lambda: sharded().uniform_(),
        lambda: sharded().fill_(torch.tensor(1.0)),
        lambda: torch.zeros(()).add_(sharded().sum()),
        lambda: sharded().sub_(sharded()),
        lambda: nn.utils.clip_grad_norm_(nn.Linear(2, 2).parameters(), 1.0),
        lambda: trained(1.0),
        lambda: trained(torch.inf if mesh.get_rank() else 1.0),
    ]
    return [outcome(action) for action in actions]


def before_and_after(plan):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("theirs",))
    before, model = outcomes(mesh), shardplan.parallelize(Network(), plan)
    model(TOKENS).backward()
    assert outcomes(mesh) == before


def test_other_dtensors_and_models_act_as_before(plan):
    on_ranks(before_and_after, 2, plan)
