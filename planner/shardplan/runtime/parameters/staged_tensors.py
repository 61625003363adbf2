"""Under a pipeline that the loop must not notice, every rank sees every parameter and gradient, as under any plan.

Only the stages that hold one compute with it. A number that is reduced from it is sent to the others.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils import _pytree as pytree

from shardplan.errors import InputError
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.devices import local_device
from shardplan.runtime.ops.randomness import seeded
from shardplan.runtime.parameters.dtensors import replicated, stage_mesh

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

    @property
    def everywhere(self) -> "Holders":
        return replace(self, stages=tuple(range(self.groups.stages)))

    def whole(self, inner: Tensor) -> Tensor:
        """On all ranks together, unless every rank has it already."""
        if not self.holds:
            return self.groups.from_stage(
                torch.empty_like(inner, device=self.device).contiguous(), self.stages[0]
            )
        value = (inner.full_tensor() if isinstance(inner, DTensor) else inner).contiguous()
        return value if self == self.everywhere else self.groups.from_stage(value, self.stages[0])

    def replicated(self, whole: Tensor) -> Tensor:
        return replicated(whole, self.mesh)

    def adopt(self, gradient: Tensor) -> Any:
        """A plain gradient is whole on every rank."""
        return (
            gradient
            if isinstance(gradient, DTensor)
            else Staged.of(self.replicated(gradient), self.everywhere)
        )

    def shared(self, inner: Tensor) -> Any:
        """A copy on every rank. It is no DTensor, which would not know what to do with a Staged operand."""
        return Staged.of(self.replicated(self.whole(inner)), self.everywhere)


class Staged(Tensor):
    """It passes for a DTensor whose shards on the other stages are empty."""

    _sharded: Any
    """A DTensor, or on another stage a meta tensor."""
    _saved_holders: Any
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, inner: Tensor, holders: Holders) -> Any:
        made = Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=holders.device
        )
        made._sharded, made._holders = inner, holders
        return made

    @cached_property
    def _holders(self) -> Holders:
        """Of one from `torch.load`, which may come before `parallelize`."""
        stages, mesh_shape, count, names = self._saved_holders
        groups, device = Groups.of(mesh_shape, count), local_device()
        holders = Holders(stages, groups, stage_mesh(groups, names, device), device)
        if holders.holds == self._sharded.is_meta:
            raise InputError(
                "This tensor was saved by another stage. Load on each rank the file that it saved."
            )
        return holders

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
        holders, groups = self._holders, self._holders.groups
        saved = holders.stages, tuple(groups.mesh_shape), groups.stages, holders.mesh.mesh_dim_names
        return _loaded, (self._sharded, saved)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._sharded)

    def __format__(self, spec: str) -> str:
        return format(self.item() if spec and not self.dim() else repr(self), spec)


def _loaded(inner: Tensor, holders: Any) -> Tensor:
    device = local_device() if inner.is_meta and torch.distributed.is_initialized() else inner.device
    made = Tensor._make_wrapper_subclass(
        Staged, inner.shape, inner.stride(), dtype=inner.dtype, device=device
    )
    made._sharded, made._saved_holders = inner, holders
    return made


torch.serialization.add_safe_globals([_loaded])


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


def _one_draw(function: Any, kwargs: dict[str, Any], device: torch.device) -> AbstractContextManager[None]:
    """Every rank's generator must move alike, whether or not its stage holds the tensor."""
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return nullcontext()
    generator = kwargs.pop("generator", None)
    seed = torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu")
    return seeded(device, gathered(int(seed))[0])


def _refuse_plain(operands: list[Any]) -> None:
    """As under any plan. A submodule would run on one stage only, and the others' buffers would fall behind."""
    if any(
        isinstance(t, Tensor) and not isinstance(t, DTensor) and t.numel() > 1
        for t in operands
        if not is_staged(t)
    ):
        raise InputError(
            "A parameter is a DTensor, and does not mix with a plain tensor. Call the model itself and not a part "
            "of it, or read the parameter with full_tensor()."
        )


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    operands = pytree.tree_leaves((args, kwargs))
    staged = [operand for operand in operands if is_staged(operand)]
    if not staged:
        return function(*args, **kwargs)
    writes, target = function._schema.is_mutable, pytree.tree_leaves(args[0])[0]
    if not (writes or any("Tensor" in str(each.type) for each in function._schema.returns)):
        args, kwargs = pytree.tree_map_only(is_staged, lambda t: t._holders.whole(t._sharded), (args, kwargs))
        return function(*args, **kwargs)
    if writes and not is_staged(target):
        for each in filter(lambda each: each.grad_fn, staged):  # as in `loss += penalty`
            each.register_hook(each._holders.adopt)
        args, kwargs = pytree.tree_map_only(is_staged, lambda t: t._holders.whole(t._sharded), (args, kwargs))
        with implicit_replication():
            return function(*args, **kwargs)
    if not writes:
        _refuse_plain(operands)
    fewest = min((each._holders for each in staged), key=lambda each: len(each.stages))
    holders = target._holders if writes else fewest

    def inner(tensor: Any) -> Any:
        if is_staged(tensor):
            has_it = set(holders.stages) <= set(tensor._holders.stages)
            tensor = (tensor if has_it else tensor._holders.shared(tensor._sharded))._sharded
        if holders.holds or tensor.is_meta:
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    given, (args, kwargs) = args[0], pytree.tree_map_only(Tensor, inner, (args, kwargs))
    with _one_draw(function, kwargs, holders.device), implicit_replication():
        if writes and not holders.holds:
            return given if function._schema.returns else None
        on_meta = {"device": "meta"} if kwargs.get("device") and not holders.holds else {}
        result = function(*args, **kwargs | on_meta)
    if writes:
        return result
    is_reduction = torch.Tag.reduction in function.tags or function._opname in (
        "_foreach_norm",
        "_foreach_max",
        "dot",
    )

    def outer(tensor: Tensor) -> Any:
        is_number = is_reduction and tensor.numel() == 1
        return holders.shared(tensor) if is_number else Staged.of(tensor, holders)

    return pytree.tree_map_only(Tensor, outer, result)
