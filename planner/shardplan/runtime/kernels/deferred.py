"""The value of an operator that a later, fused kernel computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.tensors import NO_TORCH_FUNCTION, make_wrapper_subclass
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_operator import LocalOperator

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclass(eq=False)
class Application:
    """An operator with its operands, of which some may be deferred too."""

    work: LocalOperator
    operands: Sequence[Any]
    needs_gradient: bool
    result: Tensor | None = None
    """Set if it had to run alone after all."""


class Deferred(Tensor):
    """A tensor with a shape and no memory. Only one that the model returns has a way to get its values."""

    __torch_function__ = NO_TORCH_FUNCTION
    application: Application
    make: Callable[[], Tensor] | None

    @classmethod
    def of(cls, work: LocalOperator, make: Callable[[], Tensor] | None = None) -> "Deferred":
        return cls._shaped(work.call.shape, torch_dtype(work.call.dtype), work.device, make)

    @classmethod
    def _shaped(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, make: Callable[[], Tensor] | None
    ) -> "Deferred":
        value: Deferred = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        value.make = make
        return value

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if function in _ALIASES:
            return cls._shaped(first.shape, first.dtype, first.device, first.make)
        if function is torch.ops.aten.new_empty.default:
            return function(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        args, kwargs = pytree.tree_map_only(Deferred, with_values, (args, kwargs))
        return function(*args, **kwargs)


def with_values(tensor: Tensor) -> Tensor:
    """An output as a plain tensor. One that was deferred is computed now, outside autograd."""
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor.make is None:
        raise RuntimeError("A value inside a fused kernel was read from outside it.")
    return tensor.make()


def applications(last: Application) -> list[Application]:
    """The last one and those deferred before it, in the graph's order."""
    found, waiting = {last.work.index: last}, [last]
    while waiting:
        for operand in waiting.pop().operands:
            if isinstance(operand, Deferred) and (each := operand.application).work.index not in found:
                found[each.work.index] = each
                waiting.append(each)
    return [found[index] for index in sorted(found)]
