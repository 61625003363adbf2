"""The lasting changes to torch's optimizers, clipping and loss scaling take effect, or say why they cannot."""

import pytest
import torch
from torch.amp import GradScaler
from torch.nn import utils
from torch.optim import optimizer

from shardplan.compat import optimizers
from shardplan.compat.dispatch import TorchDispatchMode, name_of
from shardplan.compat.patches import VersionError


@pytest.fixture
def parameter(monkeypatch):
    """Also takes the test's changes to torch back."""
    (cell,) = utils.get_total_norm.__closure__
    monkeypatch.setattr(cell, "cell_contents", cell.cell_contents)
    monkeypatch.setattr(GradScaler, "_unscale_grads_", GradScaler._unscale_grads_)
    made = torch.nn.Parameter(torch.zeros(2))
    made.grad = torch.tensor([3.0, 4.0])
    return made


def test_clipping_takes_the_wrappers_norm_and_shows_its_parameters(parameter):
    seen = []

    def doubled(total_norm, *args):
        seen.append(list(optimizers.parameters_being_clipped()))
        return total_norm(*args) * 2

    for _ in range(2):
        optimizers.wrap_total_norm(doubled)
    assert utils.get_total_norm([parameter.grad]) == 10
    assert utils.clip_grad_norm_(iter([parameter]), 1.0) == 10
    torch.testing.assert_close(parameter.grad, torch.tensor([0.3, 0.4]))
    assert seen == [[], [parameter]]


def test_a_scaler_skips_the_step_on_the_wrappers_word(parameter):
    optimizers.wrap_unscale(lambda given, flags: {at: flag + (given is sgd) for at, flag in flags.items()})
    scaler, sgd = GradScaler("cpu"), torch.optim.SGD([parameter], lr=1)
    scaler.scale(parameter.sum()).backward()
    scaler.step(sgd)
    assert not parameter.any()


def test_optimizers_choose_kernels_on_lists_for_an_allowed_class(monkeypatch):
    monkeypatch.setattr(optimizer, "_foreach_supported_types", list(optimizer._foreach_supported_types))
    monkeypatch.setattr(optimizer, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    tensor = torch.ones(1).as_subclass(type("Kind", (torch.Tensor,), {}))
    assert optimizer._default_to_fused_or_foreach([tensor], False) == (False, False)
    optimizers.allow_foreach(type(tensor))
    assert optimizer._default_to_fused_or_foreach([tensor], False) == (False, True)


def test_the_operators_on_lists_have_the_names_listed(parameter):
    seen = set()

    class OnLists(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if args and isinstance(args[0], list) and isinstance(next(iter(args[0]), None), torch.Tensor):
                seen.add(name_of(function))
            return function(*args, **(kwargs or {}))

    scaler = GradScaler("cpu")
    scaler.scale(parameter.sum())
    with OnLists():
        scaler.step(torch.optim.AdamW([parameter], foreach=True))
        torch.optim.AdamW([parameter], fused=True).step()
        utils.get_total_norm([parameter], foreach=True)
        torch._foreach_max([parameter.detach()])
    assert all(name.startswith(optimizers.LIST_OPERATOR_PREFIXES) for name in seen - {"stack"})
    assert seen >= {"_fused_adamw_", *optimizers.LIST_REDUCTIONS}


@pytest.mark.parametrize(
    ("owner", "name", "other", "wrap"),
    [
        (
            utils,
            "get_total_norm",
            lambda tensors, norm_type, error_if_nonfinite, foreach: 0,
            "wrap_total_norm",
        ),
        (utils, "get_total_norm", lambda tensors: 0, "wrap_total_norm"),
        (GradScaler, "_unscale_grads_", lambda self, gradients: {}, "wrap_unscale"),
    ],
)
def test_a_changed_target_is_named_with_torchs_version(monkeypatch, owner, name, other, wrap):
    monkeypatch.setattr(owner, name, other)
    with pytest.raises(VersionError, match=rf"{name} .* in torch 2\."):
        getattr(optimizers, wrap)(lambda *args: None)
