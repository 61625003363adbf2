"""Under a pipeline that nobody asked for, every rank sees every parameter and gradient, as under any other plan.

Only the stages that hold one compute with it. A number that is reduced from it is sent to the others.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils import _pytree as pytree

from shardplan.errors import InputError
from shardplan.runtime.groups import Groups

_ON_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")


@dataclass(frozen=True)
class Holders:
    stages: tuple[int, ...]
    groups: Groups
    mesh: DeviceMesh
    device: torch.device

    @property
    def holds(self) -> bool:
        return self.groups.stage in self.stages

    def whole(self, inner: Tensor) -> Tensor:
        """On all ranks together."""
        if not self.holds:
            return self.groups.from_stage(
                torch.empty_like(inner, device=self.device).contiguous(), self.stages[0]
            )
        value = (inner.full_tensor() if isinstance(inner, DTensor) else inner).contiguous()
        return self.groups.from_stage(value, self.stages[0])

    def replicated(self, whole: Tensor) -> Tensor:
        return DTensor.from_local(whole, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)


class Staged(Tensor):
    """It passes for a DTensor whose shards on the other stages are empty."""

    _sharded: Any
    """A DTensor, or on another stage a meta tensor."""
    _holders: Holders
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, inner: Tensor, holders: Holders) -> Any:
        made = Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=holders.device
        )
        made._sharded, made._holders = inner, holders
        return made

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DTensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function._opname.startswith(_ON_LISTS):
            return _by_holders(function, args, kwargs or {})
        return _call(function, args, kwargs or {})

    device_mesh = property(lambda self: self._holders.mesh)

    @property
    def placements(self) -> Any:
        return self._sharded.placements if self._holders.holds else (Replicate(),) * self._holders.mesh.ndim

    @property
    def _local_tensor(self) -> Any:
        holds, device = self._holders.holds, self._holders.device
        return self._sharded._local_tensor if holds else torch.empty(0, dtype=self.dtype, device=device)

    def to_local(self) -> Any:
        return self._local_tensor

    def full_tensor(self) -> Tensor:
        whole: Tensor = _Whole.apply(self)  # type: ignore[no-untyped-call]
        return whole

    def __create_write_items__(self, name: str, tensor: Any) -> Any:
        return self._sharded.__create_write_items__(name, self._sharded) if self._holders.holds else []

    def __create_chunk_list__(self) -> Any:
        return self._sharded.__create_chunk_list__() if self._holders.holds else []

    def __get_tensor_shard__(self, index: Any) -> Any:
        return self._sharded.__get_tensor_shard__(index)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sharded.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._sharded)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, staged: Staged) -> Tensor:
        context.holders = staged._holders
        return staged._holders.whole(staged._sharded).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        holders = context.holders
        return Staged.of(holders.replicated(gradient) if holders.holds else gradient.to("meta"), holders)


def is_staged(value: object) -> bool:
    return issubclass(type(value), Staged)


def _by_holders(function: Any, args: Any, kwargs: Any) -> Any:
    """An operator on lists runs once for the members of each stage."""
    count = len(args[0])
    lists = [arg for arg in args if isinstance(arg, list | tuple) and len(arg) == count]
    places: dict[Holders | None, list[int]] = {}
    for place, members in enumerate(zip(*lists, strict=True)):
        places.setdefault(next((each._holders for each in members if is_staged(each)), None), []).append(
            place
        )
    results: dict[int, Any] = {}
    for own in places.values():
        part = [[arg[place] for place in own] if any(arg is each for each in lists) else arg for arg in args]
        results.update(zip(own, _call(function, part, kwargs) or (), strict=False))
    return [results[place] for place in range(count)] if results else None


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    staged = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if is_staged(leaf)]
    if not staged:
        return function(*args, **kwargs)
    holders, writes = staged[0]._holders, function._schema.is_mutable
    target = pytree.tree_leaves(args[0])[0]
    if len({each._holders for each in staged}) > 1 or (writes and not is_staged(target)):
        if writes and is_staged(target):
            raise InputError(f"{function} mixes the parameters of several stages. Plan with --stages 1.")
        args, kwargs = pytree.tree_map_only(
            is_staged, lambda each: holders.replicated(each._holders.whole(each._sharded)), (args, kwargs)
        )
        return function(*args, **kwargs)
    if not holders.holds and writes:
        return args[0] if function._schema.returns else None
    gives_number = not any("Tensor" in str(each.type) for each in function._schema.returns) and not writes

    def inner(tensor: Any) -> Any:
        if is_staged(tensor):
            return tensor._sharded
        return tensor if holders.holds else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(Tensor, inner, (args, kwargs))
    if gives_number:
        number = [function(*args, **kwargs) if holders.holds else None]
        dist.broadcast_object_list(number, group=holders.groups.across(), group_src=holders.stages[0])
        return number[0]
    result = function(
        *args, **kwargs | ({"device": "meta"} if kwargs.get("device") and not holders.holds else {})
    )
    if writes:
        return result
    is_reduction = torch.Tag.reduction in function.tags or function._opname in (
        "_foreach_norm",
        "_foreach_max",
        "dot",
    )

    def outer(tensor: Tensor) -> Any:
        is_number = is_reduction and tensor.numel() == 1
        return holders.replicated(holders.whole(tensor)) if is_number else Staged.of(tensor, holders)

    return pytree.tree_map_only(Tensor, outer, result)
