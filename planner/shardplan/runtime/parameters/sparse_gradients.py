"""A sharded table's sparse gradient, and how an optimizer steps with it.

DTensor holds no sparse tensor. But torch's sparse optimizers treat each element by itself, so for the length of a step
an optimizer is given each rank's shard as a plain parameter, with its part of the gradient and of the state.
"""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.compat import pytree
from shardplan.compat.dispatch import SPARSE_VALUES, name_of, schema_of
from shardplan.compat.distributed import DTensorWrapper, local_shard, sharded_like
from shardplan.compat.tensors import make_wrapper_subclass
from shardplan.errors import InputError
from shardplan.runtime.parameters.staged_tensors import Staged, is_staged


class SparseGradient(DTensorWrapper):
    """Passes for a DTensor whose shard is sparse. What does not write to it reads a dense copy."""

    entries: Tensor
    """A sparse tensor of the shard's shape."""
    _blank: DTensor

    @classmethod
    def of(cls, entries: Tensor, blank: DTensor) -> Self:
        """`blank` has the whole gradient's shape, type and placements."""
        made: Self = make_wrapper_subclass(
            cls, blank.shape, blank.stride(), dtype=blank.dtype, device=entries.device
        )
        made.entries, made._blank = entries, blank
        return made

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DTensor

    is_sparse = property(lambda self: True)
    device_mesh = property(lambda self: self._blank.device_mesh)
    placements = property(lambda self: self._blank.placements)

    def to_dense(self) -> DTensor:  # type: ignore[override]
        return sharded_like(self._blank, self.entries.to_dense())

    _sharded = property(to_dense)

    def full_tensor(self) -> Tensor:
        return self.to_dense().full_tensor()

    def to_local(self) -> Tensor:
        return self.entries

    _own_shard = to_local

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, own = name_of(function), kwargs or {}, args[0]
        if type(own) is cls and name in ("detach", "clone"):
            return cls.of(own.entries.clone() if name == "clone" else own.entries, own._blank)
        if (
            type(own) is cls
            and name in ("zero_", "mul_", "div_", "add_")
            and all(map(_suits(name), args[1:]))
        ):
            function(own.entries, *map(_plain, args[1:]), **kwargs)
            return own
        if function is SPARSE_VALUES:
            raise InputError(
                "A sharded sparse gradient has no _values(), which GradScaler needs. Train in bfloat16, which needs "
                "no scaler, or set sparse=False. to_local() has this rank's entries."
            )
        if schema_of(function).is_mutable and any(type(each) is cls for each in pytree.tree_leaves(own)):
            raise InputError(f"A sparse gradient does not take {name}. Set it to its to_dense() first.")
        args, kwargs = pytree.tree_map_only(lambda t: type(t) is cls, cls.to_dense, (args, kwargs))
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SparseGradient(local={self.entries!r}, placements={self.placements})"


def _suits(name: str) -> Callable[[Any], bool]:
    """A sparse gradient stays so if another is added, or if it is scaled."""
    if name == "add_":
        return lambda other: type(other) is SparseGradient
    return lambda other: not isinstance(other, Tensor) or not other.dim()


def _plain(operand: Any) -> Any:
    if type(operand) is SparseGradient:
        return operand.entries
    return operand.full_tensor() if isinstance(operand, DTensor) else operand


def _sparse_in(gradient: Any) -> SparseGradient | None:
    inner = gradient._sharded if is_staged(gradient) else gradient
    return inner if type(inner) is SparseGradient else None


def is_sparse(gradient: Tensor) -> bool:
    return _sparse_in(gradient) is not None


def dense(gradient: Tensor) -> Tensor:
    """The same gradient, sharded or not, with a value for every element."""
    if is_staged(gradient) and (sparse := _sparse_in(gradient)) is not None:
        staged: Tensor = Staged.of(sparse.to_dense(), gradient._holders)  # type: ignore[attr-defined]
        return staged
    return gradient.to_dense() if gradient.is_sparse else gradient


def densify(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.grad is not None and (whole := dense(parameter.grad)) is not parameter.grad:
            parameter.grad = whole


_Swap = tuple[list[Any], int, Any, Tensor]
"""A group's parameters, a place among them, the table that belongs there, and what stands in for it."""
_SWAPPED: WeakKeyDictionary[Optimizer, list[list[_Swap]]] = WeakKeyDictionary()
"""For each of an optimizer's running steps; a subclass's step may call its base's."""


def swap_in_shards(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Before a step. With a closure, the gradients are there only after that has run."""
    swaps: list[_Swap] = []
    _SWAPPED.setdefault(optimizer, []).append(swaps)
    if not callable(closure := kwargs.get("closure", args[1] if len(args) == 2 else None)):
        _swap_in(optimizer, swaps)
        return None

    def then_swap(*given: Any, **named: Any) -> Any:
        _swap_out(optimizer, swaps)
        loss = closure(*given, **named)
        _swap_in(optimizer, swaps)
        return loss

    return (args, kwargs | {"closure": then_swap}) if "closure" in kwargs else ((args[0], then_swap), kwargs)


def swap_out_shards(optimizer: Optimizer) -> None:
    if _SWAPPED.get(optimizer):
        _swap_out(optimizer, _SWAPPED[optimizer].pop())


def _swap_in(optimizer: Optimizer, swaps: list[_Swap]) -> None:
    for group in optimizer.param_groups:
        for place, table in enumerate(parameters := group["params"]):
            is_elsewhere = is_staged(table) and not table._holders.holds
            if (gradient := _sparse_in(table.grad)) is not None:
                shard = local_shard(table).detach().requires_grad_()
                shard.grad = gradient.entries
                state = {key: local_shard(value) for key, value in optimizer.state.pop(table, {}).items()}
                if (
                    group.get("nesterov") and state.get("momentum_buffer") is not None
                ):  # it is added to the gradient
                    state["momentum_buffer"] = state["momentum_buffer"].to_sparse(1)
                optimizer.state[shard] = state
            elif is_elsewhere and isinstance(optimizer, torch.optim.SparseAdam):  # which would find it dense
                shard = torch.empty(0)
            else:
                continue
            swaps.append((parameters, place, table, shard))
            parameters[place] = shard


def _swap_out(optimizer: Optimizer, swaps: list[_Swap]) -> None:
    while swaps:
        parameters, place, table, shard = swaps.pop()
        parameters[place] = table
        if state := optimizer.state.pop(shard, None):
            optimizer.state[table] = {key: _as_state(table, shard, value) for key, value in state.items()}


def _as_state(table: Any, shard: Tensor, value: Any) -> Any:
    """State with a value for each element is sharded as the table is, so that a checkpoint can hold it."""
    if not isinstance(value, Tensor) or value.shape != shard.shape:
        return value
    sharded = sharded_like(table._sharded, value.to_dense())
    return Staged.of(sharded, table._holders) if is_staged(table) else sharded
