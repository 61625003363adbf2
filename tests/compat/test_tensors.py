"""Storages and writes are told apart."""

import pytest
import torch

from shardplan.compat import tensors
from shardplan.compat.tensors import storage_id, version_of


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_share_a_storage_and_a_count_of_writes(device):
    tensor, other = torch.zeros(4, device=device), torch.zeros(4, device=device)
    assert storage_id(tensor) == storage_id(tensor[1:]) != storage_id(other)
    before = version_of(tensor)
    other.add_(tensor)
    assert version_of(tensor) == before
    tensor[1:].add_(1)
    assert version_of(tensor) == before + 1


class Doubled(torch.Tensor):
    __torch_function__ = tensors.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(args[0].half_of_it * 2, *args[1:])


def test_a_wrapper_has_a_shape_and_gets_its_operators_unwrapped():
    wrapper = tensors.make_wrapper_subclass(Doubled, (2, 3), (1, 2), dtype=torch.float32, device="cpu")
    wrapper.half_of_it = torch.ones(2, 3)
    assert (wrapper.shape, wrapper.stride()) == ((2, 3), (1, 2))
    assert type(total := wrapper.sum()) is torch.Tensor and total == 12


def test_a_subclass_can_call_a_function_as_a_plain_tensor():
    tensor = torch.ones(2).as_subclass(type("Kind", (torch.Tensor,), {}))
    with tensors.without_subclass_functions():
        assert type(tensor + 1) is torch.Tensor
    assert type(tensor + 1) is type(tensor)


def test_the_kernels_without_public_names():
    tensors.multiply_all(both := [torch.ones(1), torch.ones(1) * 2], torch.tensor(3.0))
    assert torch.cat(both).tolist() == [3, 6]
    tensors.assert_async(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="out of range"):
        tensors.assert_async(torch.tensor(False), "out of range")


def test_gradient_hooks_can_be_edited_and_outlive_a_swap():
    parameter, seen = torch.ones((), requires_grad=True), []
    assert tensors.gradient_hooks(parameter) == ({}, {})
    handle = parameter.register_hook(lambda gradient: gradient * 2)
    parameter.register_post_accumulate_grad_hook(seen.append)
    before, after = tensors.gradient_hooks(parameter)
    assert list(after.values()) == [seen.append]
    before[handle.id] = lambda gradient: gradient * 3
    torch._C._swap_tensor_impl(parameter, torch.ones((), requires_grad=True))
    tensors.rebind_gradient_hooks(parameter)
    (parameter + 1).backward()
    assert parameter.grad == 3 and len(seen) == 1
