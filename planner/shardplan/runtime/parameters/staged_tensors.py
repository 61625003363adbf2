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

from shardplan.compat import pytree
from shardplan.compat.dispatch import name_of, schema_of
from shardplan.compat.distributed import DTensorWrapper, local_shard
from shardplan.compat.optimizers import LIST_OPERATOR_PREFIXES, LIST_REDUCTIONS
from shardplan.errors import InputError
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.devices import local_device
from shardplan.runtime.dtensors import replicated, sets_to_itself, stage_mesh
from shardplan.runtime.ops.randomness import seeded


@dataclass(frozen=True)
class Holders:
    """The stages that hold a tensor."""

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
        """Returns the whole tensor on every stage. It is a collective, unless every rank has it already."""
        if not self.holds:
            blank = torch.empty_like(inner, device=self.device).contiguous()
            return self.groups.from_stage(blank, self.stages[0])
        value = (inner.full_tensor() if isinstance(inner, DTensor) else inner).contiguous()
        return value if self == self.everywhere else self.groups.from_stage(value, self.stages[0])

    def of_whole(self, whole: Tensor) -> Any:
        """Wraps a tensor that every rank has whole. A DTensor would not know what to do with a Staged operand."""
        return Staged.of(replicated(whole, self.mesh), self.everywhere)

    def adopt(self, gradient: Tensor) -> Any:
        """Wraps a plain gradient, which is whole on every rank."""
        return gradient if isinstance(gradient, DTensor) else self.of_whole(gradient)

    def shared(self, inner: Tensor) -> Any:
        """A collective: returns a copy on every stage."""
        return self.of_whole(self.whole(inner))


class Staged(DTensorWrapper):
    """Passes for a DTensor whose shards on the other stages are empty. There it wraps a meta tensor."""

    _saved_holders: Any

    @classmethod
    def of(cls, inner: Tensor, holders: Holders) -> Any:
        made = cls.around(inner, holders.device)
        made._holders = holders
        return made

    @cached_property
    def _holders(self) -> Holders:
        """Finds the holders of a tensor from `torch.load`, which may have come before `parallelize`."""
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
        if name_of(function).startswith(LIST_OPERATOR_PREFIXES):
            return _by_holders(function, args, kwargs or {})
        return args[0] if sets_to_itself(function, args) else _call(function, args, kwargs or {})

    device_mesh = property(lambda self: self._holders.mesh)

    @property
    def placements(self) -> Any:
        return self._sharded.placements if self._holders.holds else (Replicate(),) * self._holders.mesh.ndim

    def to_local(self) -> Any:
        holds, device = self._holders.holds, self._holders.device
        return local_shard(self._sharded) if holds else torch.empty(0, dtype=self.dtype, device=device)

    _own_shard = to_local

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
    made = Staged.around(inner, device)
    made._saved_holders = holders
    return made


# Files from `torch.save` name this function, and older ones name it by the place that it had then.
torch.serialization.add_safe_globals(
    [_loaded, (_loaded, "shardplan.runtime.training.staged_tensors._loaded")]
)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, staged: Staged) -> Tensor:
        context.holders = staged._holders
        return staged._holders.whole(staged._sharded).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        holders = context.holders
        inner = replicated(gradient, holders.mesh) if holders.holds else gradient.to("meta")
        return Staged.of(inner, holders)


def is_staged(value: object) -> bool:
    return issubclass(type(value), Staged)


def _by_holders(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on lists once for each stage's members."""
    count = len(args[0])
    lists = [arg for arg in args if isinstance(arg, list | tuple) and len(arg) == count]
    places: dict[Holders | None, list[int]] = {}
    for place, members in enumerate(zip(*lists, strict=True)):
        holders = next((each._holders for each in members if is_staged(each)), None)
        places.setdefault(holders, []).append(place)
    results: dict[int, Any] = {}
    for holders, own in places.items():
        part = [[arg[place] for place in own] if any(arg is each for each in lists) else arg for arg in args]
        if holders and _updates_only(holders, function, part, kwargs):
            if holders.holds:
                with implicit_replication():
                    function(*map(_unwrapped, part), **kwargs)
            continue
        results.update(zip(own, _call(function, part, kwargs) or (), strict=False))
    return [results[place] for place in range(count)] if results else None


def _updates_only(holders: Holders, function: Any, args: list[Any], kwargs: Any) -> bool:
    """Whether it writes in place and needs no other stage's tensors, as an optimizer's step."""
    schema = schema_of(function)
    if not schema.is_mutable or schema.returns or not is_staged(args[0][0]):
        return False
    members = (each for arg in args for each in (arg if isinstance(arg, list) else [arg]))
    is_own = all(each._holders.stages == holders.stages for each in members if is_staged(each))
    return is_own and not any(map(is_staged, kwargs.values()))


def _unwrapped(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_unwrapped, arg))
    return arg._sharded if is_staged(arg) else arg


def _one_draw(function: Any, kwargs: dict[str, Any], device: torch.device) -> AbstractContextManager[None]:
    """Seeds a random operator so that every rank's generator moves alike, whether or not it holds the tensor."""
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return nullcontext()
    generator = kwargs.pop("generator", None)
    seed = torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu")
    return seeded(device, gathered(int(seed))[0])


def _refuse_plain(operands: list[Any]) -> None:
    """Raises as DTensor does. A submodule would run on one stage only, and the others' buffers would fall behind."""
    if any(isinstance(t, Tensor) and not isinstance(t, DTensor) and t.numel() > 1 for t in operands):
        raise InputError(
            "A parameter is a DTensor, and does not mix with a plain tensor. Call the model itself and not a part "
            "of it, or read the parameter with full_tensor()."
        )


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    operands = pytree.tree_leaves((args, kwargs))
    staged = [operand for operand in operands if is_staged(operand)]
    if not staged:
        return function(*args, **kwargs)
    schema, target = schema_of(function), pytree.tree_leaves(args[0])[0]
    writes = schema.is_mutable
    if not (writes or any("Tensor" in str(each.type) for each in schema.returns)):
        args, kwargs = pytree.tree_map_only(is_staged, lambda t: t._holders.whole(t._sharded), (args, kwargs))
        return function(*args, **kwargs)
    if writes and not is_staged(target):
        for each in filter(lambda each: each.grad_fn, staged):  # as in `loss += penalty`
            each.register_hook(each._holders.adopt)
        args, kwargs = pytree.tree_map_only(is_staged, lambda t: t._holders.whole(t._sharded), (args, kwargs))
        with implicit_replication():
            return function(*args, **kwargs)
    if not writes:
        _refuse_plain([operand for operand in operands if not is_staged(operand)])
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
            return given if schema.returns else None
        on_meta = {"device": "meta"} if kwargs.get("device") and not holders.holds else {}
        result = function(*args, **kwargs | on_meta)
    if writes:
        return result
    is_reduction = torch.Tag.reduction in function.tags or name_of(function) in (*LIST_REDUCTIONS, "dot")

    def outer(tensor: Tensor) -> Any:
        is_number = is_reduction and tensor.numel() == 1
        return holders.shared(tensor) if is_number else Staged.of(tensor, holders)

    return pytree.tree_map_only(Tensor, outer, result)
