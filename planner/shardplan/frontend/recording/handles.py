"""What a forward pass holds in place of tensors and their sizes while it is recorded."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardplan.compat.dispatch import swap_contents
from shardplan.compat.tensors import NO_TORCH_FUNCTION, make_wrapper_subclass
from shardplan.errors import InputError


class Meta(NamedTuple):
    """All that is known of a tensor before it is computed."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Meta":
        return Meta(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)

    @staticmethod
    @lru_cache(maxsize=4096)
    def dense(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> "Meta":
        stride, step = [], 1
        for size in reversed(shape):
            stride.append(step)
            step *= max(size, 1)
        return Meta(shape, tuple(reversed(stride)), dtype, requires_grad)


class Handle(Tensor):
    """A tensor with no values. One that outlives the forward pass becomes the real tensor, in place."""

    tape: Any
    value: int
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def make(tape: Any, value: int, meta: Meta, device: torch.device, requires_grad: bool) -> "Handle":
        handle: Handle = make_wrapper_subclass(
            Handle, meta.shape, meta.stride, dtype=meta.dtype, device=device, requires_grad=requires_grad
        )
        handle.tape, handle.value = tape, value
        return handle

    def twin(self) -> "Handle":
        """Returns another handle for the same value."""
        twin = Handle.make(self.tape, self.value, Meta.of(self), self.device, self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise InputError(
            f"{function} was given a tensor of a forward pass that has no values yet, or failed."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return Tensor.__repr__(self) if torch.overrides.has_torch_function_unary(self) else "Handle()"  # type: ignore[no-untyped-call]


def become(tensor: Tensor, other: Tensor) -> None:
    """Gives `tensor` the class and contents of `other`, which is spent. Every reference to `tensor` sees them."""
    set_class = vars(object)["__class__"].__set__  # a class may have a `__class__` of its own
    kinds = type(tensor), type(other)
    swap_contents(tensor, other)
    set_class(tensor, kinds[1])
    set_class(other, kinds[0])
    if kinds[0] is Handle:
        del tensor.tape, tensor.value  # type: ignore[attr-defined]
    vars(tensor).update(vars(other))


Expression = Any
"""A number, `(None, value, dim)` for a tensor's size, or `(operator, left, right)`."""


def _tracked(function: Callable[[int, int], int], *, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "RecordedSize", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        tape, own = self.tape, self.expression
        theirs = other.expression if type(other) is RecordedSize and other.tape is tape else int(other)
        if swapped:
            return RecordedSize(function(int(other), int(self)), tape, (function, theirs, own))
        return RecordedSize(function(int(self), int(other)), tape, (function, own, theirs))

    return method


class RecordedSize(int):
    """An int that remembers which sizes it came from, so that one tape serves every batch and length.

    It is the true number, so code that loses the expression is still right, though only for these sizes.
    """

    tape: object
    expression: Expression

    def __new__(cls, number: int, tape: object, expression: Expression) -> "RecordedSize":
        size = int.__new__(cls, number)
        size.tape, size.expression = tape, expression
        return size

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __neg__(self) -> int:
        return cast(int, self * -1)

    __add__, __radd__ = _tracked(operator.add), _tracked(operator.add, swapped=True)
    __sub__, __rsub__ = _tracked(operator.sub), _tracked(operator.sub, swapped=True)
    __mul__, __rmul__ = _tracked(operator.mul), _tracked(operator.mul, swapped=True)
    __mod__, __rmod__ = _tracked(operator.mod), _tracked(operator.mod, swapped=True)
    __floordiv__, __rfloordiv__ = _tracked(operator.floordiv), _tracked(operator.floordiv, swapped=True)


def size_of(expression: Expression, shape: Callable[[int], Any]) -> Any:
    """The expression's value, where `shape` gives each value's."""
    if type(expression) is int:
        return expression
    function, left, right = expression
    return shape(left)[right] if function is None else function(size_of(left, shape), size_of(right, shape))


def with_values(expression: Expression, change: Callable[[int], Any]) -> Expression:
    """The same expression over other values' sizes."""
    if type(expression) is int:
        return expression
    function, left, right = expression
    if function is None:
        return None, change(left), right
    return function, with_values(left, change), with_values(right, change)
