"""Which layers of a model are alike, judged by all that their forward passes can read."""

import functools
import re
import types
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.compat.modules import TABLE_NAMES, child_table, is_empty_hook_table, tensor_tables

INDEX = re.compile(r"_?(layer|block)_?(idx|id|index|num|number)")
"""Attributes that number a layer. They do not set layers apart, so a trace must show that none is read."""

_PLAIN = (bool, int, str, bytes, type(None), torch.dtype, torch.device)
_MAX_DEPTH = 6


@dataclass(frozen=True)
class LayerState:
    path: str
    module: nn.Module
    kind: int
    """Equal for layers that are alike."""
    weights: tuple[str, ...]
    """The graph's names for its parameters and buffers, in the same order in all layers of a kind."""


class _Bare:
    """A class that is written in Python and has no slots."""


def _is_bare(value: Any) -> bool:
    """Whether it has no room for state outside its `__dict__`, as diffusers' attention processors have none."""
    return hasattr(value, "__dict__") and type(value).__basicsize__ == _Bare.__basicsize__


def describe(value: Any, tensor: Callable[[Tensor], Hashable], depth: int = 0) -> Hashable:
    """Returns a key that is equal only for values that act alike. A value that hides its contents equals no other."""
    kind: Any = type(value)
    if type(value) in _PLAIN:
        return kind, value
    if kind is float:
        return kind, repr(value)
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, torch.SymInt):
        return value.node.expr  # type: ignore[no-any-return]
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value
    parts: Any
    if isinstance(value, Mapping):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, types.MethodType) or not (getattr(value, "__dict__", None) or _is_bare(value)):
        return object()
    else:
        parts = [part for pair in vars(value).items() for part in pair]
    if depth > _MAX_DEPTH:
        return object()
    return kind, *(describe(part, tensor, depth + 1) for part in parts)


def find_layers(model: nn.Module) -> list[LayerState]:
    """The outermost members of module lists that have equals, and elsewhere the innermost members."""
    kinds = _Kinds()
    places = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    def within(parent: nn.Module, prefix: str) -> list[LayerState]:
        children = {name: child for name, child in parent.named_children() if places[id(child)] == 1}
        members = {}
        for name, child in children.items() if isinstance(parent, nn.ModuleList | nn.Sequential) else ():
            if child_table(child) and type(child).forward is not nn.Module.forward:
                weights: dict[int, int] = {}
                kind = kinds.of(child, weights)
                members[name] = LayerState(prefix + name, child, kind, tuple(names[each] for each in weights))
        counts = Counter(layer.kind for layer in members.values())
        found = []
        for name, child in children.items():
            layer = members.get(name)
            inner = [] if layer and counts[layer.kind] > 2 else within(child, f"{prefix}{name}.")
            found += inner or ([layer] if layer else [])
        return found

    return within(model, "")


class _Kinds:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._objects: dict[int, int] = {}

    def of(self, module: nn.Module, weights: dict[int, int]) -> int:
        """Numbers each weight in `weights` by its id, so that ties within a layer count too."""
        parts: list[Any] = [type(module)]
        for name, value in vars(module).items():
            if name in TABLE_NAMES or (type(value) is int and INDEX.fullmatch(name)):
                parts.append(name)
            elif not is_empty_hook_table(name, value):
                parts += name, self._attribute(value)
        for table in tensor_tables(module):
            for name, weight in table.items():
                parts.append(name)
                if weight is not None:
                    number = weights.setdefault(id(weight), len(weights))
                    parts.append((type(weight), weight.shape, weight.dtype, weight.requires_grad, number))
        for name, child in child_table(module).items():
            parts.append((name, None if child is None else self.of(child, weights)))
        return self._number(tuple(parts))

    def _attribute(self, value: Any) -> Hashable:
        if type(value) in _PLAIN:
            return describe(value, id)
        if id(value) not in self._objects:  # every layer holds the config
            self._objects[id(value)] = self._number(describe(value, id))
        return self._objects[id(value)]

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))
