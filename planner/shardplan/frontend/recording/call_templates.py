"""A call's arguments as a hashable template, with its tensors, sizes and numbers taken out."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from shardplan.frontend.recording.handles import Handle, RecordedSize

_CONSTANTS = frozenset({type(None), bool, type(...), complex, torch.dtype, torch.memory_format, torch.layout})
_NO_KEYWORDS = dict, ()
_DEVICE = re.compile(r"(cpu|cuda|meta)(:\d+)?")


class UnrecordableError(Exception):
    """Says what a module does that no tape can hold, as in `reads the values in a tensor`."""


@dataclass(slots=True)
class Parts:
    """The tensors, sizes and numbers that `encode` took out of a call's arguments, in order."""

    tape: object
    tensors: list[Tensor] = field(default_factory=list)
    sizes: list[RecordedSize] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)

    def encode_call(self, args: Any, kwargs: dict[str, Any]) -> Hashable:
        """As `encode((args, kwargs))`."""
        return tuple, (tuple, *map(self.encode, args)), self.encode(kwargs) if kwargs else _NO_KEYWORDS

    def encode(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is Handle:  # the usual kinds come first
            self.tensors.append(value)
            return Tensor
        if kind is tuple:
            return tuple, *map(self.encode, value)
        if kind is int or kind is float:
            self.numbers.append(value)
            return cast(Hashable, kind)
        if kind is dict:
            return dict, tuple(value), *map(self.encode, value.values())
        if kind in _CONSTANTS:
            return None, value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor
        if kind is RecordedSize and value.tape is self.tape:
            self.sizes.append(value)
            return RecordedSize
        if kind is torch.device or (kind is str and _DEVICE.fullmatch(value)):
            return torch.device
        if kind is str or value is int or value is float or value is bool:  # these also stand for dtypes
            return None, value
        if isinstance(value, tuple | list | range):
            return tuple if isinstance(value, tuple) else list, *map(self.encode, value)
        if kind is slice:
            return slice, self.encode(value.start), self.encode(value.stop), self.encode(value.step)
        if isinstance(value, np.ndarray | np.generic):
            return self.encode(torch.tensor(value) if value.ndim else value.item())
        if isinstance(value, int | float):
            return self.encode(int(value) if isinstance(value, int) else float(value))
        raise UnrecordableError(f"gives an operator a {kind.__name__}")


def decode(template: Any, tensors: Any, sizes: Any, numbers: Any, device: torch.device) -> Any:
    """The arguments again, from the template and these parts."""
    given: dict[Any, Iterator[Any]] = {Tensor: iter(tensors), RecordedSize: iter(sizes), int: iter(numbers)}
    given[float] = given[int]

    def value(part: Any) -> Any:
        if type(part) is not tuple:
            return device if part is torch.device else next(given[part])
        kind, *rest = part
        if kind is None:
            return rest[0]
        if kind is dict:
            return dict(zip(rest[0], map(value, rest[1:]), strict=True))
        return slice(*map(value, rest)) if kind is slice else kind(map(value, rest))

    try:
        return value(template)
    finally:
        given.clear()  # `value` refers to itself, and must not keep tensors until the next collection
