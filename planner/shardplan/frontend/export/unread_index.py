"""Tells a layer that uses its own number from one that only hands it on, as to a cache that is not there."""

import operator
from collections.abc import Callable
from typing import Any


class UnreadIndex:
    """Acts as the integer, and calls `on_use` whenever anything may depend on its value."""

    def __init__(self, value: int, on_use: Callable[[], None]) -> None:
        self._value, self._on_use = value, on_use

    def _used(self) -> int:
        self._on_use()
        return self._value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._used(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._used())


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(UnreadIndex, f"__{name}__", lambda index, *others: function(index._used(), *others))


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda value, other: function(other, value)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", _swapped(getattr(operator, f"__{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "index"):
    _forward(_name, getattr(operator, _name))
for _function in (bool, int, float, hash, repr, str, format, round, divmod):
    _forward(_function.__name__, _function)
