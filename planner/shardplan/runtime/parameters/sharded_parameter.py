"""A parameter that stays the same object when it is sharded, with its hooks and attributes.

Python cannot turn an object into a DTensor, so it becomes a tensor that holds one and passes for it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from shardplan.compat import pytree
from shardplan.compat.distributed import DTensorWrapper
from shardplan.compat.optimizers import allow_foreach
from shardplan.compat.tensors import gradient_hooks, rebind_gradient_hooks
from shardplan.errors import InputError
from shardplan.frontend.recording.handles import become
from shardplan.frontend.recording.recorder import recording
from shardplan.runtime.dtensors import sets_to_itself
from shardplan.runtime.executor.outputs import as_whole
from shardplan.runtime.parameters.sparse_gradients import swap_in_shards, swap_out_shards
from shardplan.runtime.parameters.staged_tensors import Holders, Staged, is_staged
from shardplan.runtime.parameters.stale_weights import note_alias


class ShardedParameter(DTensorWrapper, is_parameter=True):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Inside a forward pass it is whole, as under FSDP, so code that looks for DTensors must find none."""
        return torch.nn.Parameter if recording() else DTensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if sets_to_itself(function, args):
            return args[0]
        return function(*map(_inner, args), **{key: _inner(value) for key, value in (kwargs or {}).items()})

    device_mesh, placements = DTensor.device_mesh, DTensor.placements
    to_local, full_tensor, redistribute = DTensor.to_local, DTensor.full_tensor, DTensor.redistribute

    @property
    def data(self) -> Any:
        data = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        if not recording():
            note_alias(self, data)
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        if has_torch_function_unary(self):
            handle_torch_function(Tensor.data.__set__, (self,), self, value)  # type: ignore[attr-defined]
        elif value is not self:
            if value.shape != self.shape:
                raise InputError("A parameter cannot change its shape after parallelize. Do that before.")
            note_alias(self, value)
            # Whoever holds the old `data` keeps its values.
            new: Any = like(self, value.detach().to(self.dtype))
            self._sharded = (new._sharded if is_staged(new) else new).detach().contiguous()

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        return Tensor.register_hook(self, _on_whole_gradient(hook))  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self._sharded!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter, (self._sharded, self.requires_grad)

    def __deepcopy__(self, memo: Any) -> Any:
        return torch.nn.Parameter(self._sharded.clone(), self.requires_grad)


class StagedParameter(Staged, ShardedParameter, is_parameter=True):  # type: ignore[misc]
    __class__ = vars(ShardedParameter)["__class__"]


def _is_sharded(parameter: object) -> bool:
    return issubclass(type(parameter), ShardedParameter)


def _inner(value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return [_inner(item) for item in value]
    return value._sharded if type(value) is ShardedParameter else value


def like(parameter: Any, value: Tensor) -> Tensor:
    """Returns `value` in the parameter's layout. A plain one must be whole, and equal on all ranks."""
    if is_staged(parameter):
        holders, given = parameter._holders, value._sharded if is_staged(value) else value  # type: ignore[attr-defined]
        return Staged.of(like(parameter._sharded, given) if holders.holds else parameter._sharded, holders)  # type: ignore[no-any-return]
    mesh, placements = parameter.device_mesh, parameter.placements
    if isinstance(value, DTensor):
        return value.redistribute(mesh, placements)
    return distribute_tensor(value.detach().to(parameter.device), mesh, placements, src_data_rank=None)


def shard(parameter: Any, inner: Tensor, holders: Holders | None, *, requires_grad: bool) -> None:
    """Changes the parameter in place. `inner` is its DTensor or, on a stage that does not hold it, a meta tensor."""
    _hook_optimizers()
    gradient = parameter.grad
    made: Tensor
    if holders:
        made = StagedParameter.of(inner, holders)
    else:
        made = torch.nn.Parameter(inner, False) if inner.is_meta else ShardedParameter.around(inner)
    become(parameter, made.requires_grad_(requires_grad))
    if gradient is not None and not parameter.is_meta:
        parameter.grad = like(parameter, gradient.to(parameter.dtype))
    hooks, _ = gradient_hooks(parameter)
    hooks.update({key: _on_whole_gradient(hook) for key, hook in hooks.items()})
    rebind_gradient_hooks(parameter)


class _Gathering(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(DTensor, lambda t: t.detach().full_tensor(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_whole_gradient(hook: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
    """Wraps a hook so that it sees whole tensors, as in plain PyTorch: its gradient, and parameters it reads."""

    def on_shards(gradient: Any) -> Any:
        if gradient is None:
            return None
        whole = as_whole(gradient.full_tensor())
        with _Gathering():
            changed = hook(whole)
        return like(gradient, whole if changed is None else changed)

    return on_shards


def shard_state(optimizer: torch.optim.Optimizer) -> None:
    """Shards the optimizer's state from before `parallelize`, such as what Adagrad's constructor makes."""
    for parameter, state in list(optimizer.state.items()):
        if parameter.is_meta:  # another stage's
            del optimizer.state[parameter]
        for key, value in state.items() if _is_sharded(parameter) else ():
            if type(value) is Tensor and value.shape == parameter.shape and key != "step":
                state[key] = like(parameter, value.to(parameter.dtype))


@cache
def _hook_optimizers() -> None:
    seen: WeakSet[torch.optim.Optimizer] = WeakSet()

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in seen and any(map(_is_sharded, optimizer.state)):
            shard_state(optimizer)
            optimizer.register_load_state_dict_post_hook(shard_state)
            seen.add(optimizer)

    def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """A fused step, or one through `.data`, does not count as a write, so a later backward would not see it."""
        swap_out_shards(optimizer)
        given = (parameter for group in optimizer.param_groups for parameter in group["params"])
        torch.autograd.graph.increment_version([p for p in given if _is_sharded(p) and p.grad is not None])

    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_pre_hook(swap_in_shards)
    optimizers.register_optimizer_step_post_hook(after_step)
    allow_foreach(ShardedParameter, StagedParameter)
