"""The Python state that some code can reach, kept so that changes to it can be seen and undone."""

import pickle
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdRef

from shardplan.compat.modules import PARAMETRIZE_CACHE, HookWrapper

MAX_DEPTH = 8
MAX_ITEMS = 1000
"""In a longer container, only the container and its tensors are kept, and not what its other items hold."""
MAX_ELEMENTS = 1 << 22

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_TABLES = frozenset({dict, OrderedDict, set})
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "transformers", "peft", "shardplan", "pytest"}
_CLOSED = frozenset({"torch", "logging", "threading", "shardplan", "pytest", "_pytest", "unittest"})
_GENERATORS = random.Random, torch.Generator, np.random.Generator, np.random.RandomState
_HAS_CONTENTS = Tensor, np.ndarray, *_GENERATORS
_MISSING = object()


class _Slot:
    """One piece of state: how to read and write it, and what it held."""

    __slots__ = ("held", "read", "same", "write")

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], same: Any) -> None:
        self.read, self.write, self.same, self.held = read, write, same, read()


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(_same_item, first, second))


def _same_item(first: Any, second: Any) -> bool:
    return first is second or (type(first) in _PLAIN and type(first) is type(second) and first == second)


def _same_pickle(first: Any, second: Any) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)


def _items(container: Collection[Any]) -> list[Any]:
    return [item for item in container if len(container) <= MAX_ITEMS or type(item) is Tensor]


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or "").partition(".")[0]


@lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


class Snapshot:
    """Attributes, containers, closures, and the globals and class attributes that the user's own code names.

    With `contents` it also has what is in small tensors and arrays, and the state of random generators.
    Without `of_tensors` it leaves out the tensors', which code on a tape cannot change.
    """

    def __init__(self, *roots: Any, contents: bool, of_tensors: bool = True) -> None:
        self.reversible = True
        """False if it met an iterator, which cannot be wound back."""
        self.tensors: list[Tensor] = []
        self._contents, self._of_tensors, self._seen = contents, of_tensors, set[int]()
        self._slots: list[_Slot] = []
        self._marks: list[Hashable] = []
        self._data: list[Tensor | np.ndarray] = []
        self._empty: list[Any] = []
        """Most containers are a module's tables with no hooks, so these share one slot."""
        self._keep(partial(_filled, self._empty), partial(_fill_only, self._empty))
        for root in roots:
            self._visit(root, 0)
        if contents:
            self._keep(random.getstate, random.setstate, tuple.__eq__)
            self._keep(np.random.get_state, np.random.set_state, _same_pickle)

    @property
    def fingerprint(self) -> int:
        """A hash of the plain values and the code that were found."""
        return hash(tuple(self._marks))

    def outline(self) -> Hashable:
        """Returns a key that changes with a plain value, an array or a tensor's identity, and keeps none alive."""
        arrays = [a for a in self._data if isinstance(a, np.ndarray) and a.size <= MAX_ELEMENTS]
        tensors = [WeakIdRef(t) for t in self._data if isinstance(t, Tensor)]
        return *self._marks, *tensors, *(hash(array.tobytes()) for array in arrays)

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._seen

    def changed(self) -> bool:
        return any(not slot.same(slot.held, slot.read()) for slot in self._slots)

    def contents_changed(self) -> bool:
        """Whether the contents of a tensor, an array or a generator have changed."""
        return any(s.same is not _identical and not s.same(s.held, s.read()) for s in self._slots)

    def restore(self) -> list[tuple[_Slot, Any]]:
        """Puts the state back, and returns what that overwrote."""
        changes = [(slot, now) for slot in self._slots if not slot.same(slot.held, now := slot.read())]
        for slot, _ in changes:
            slot.write(slot.held)
        return changes

    @contextmanager
    def rewound(self) -> Iterator[None]:
        changes = self.restore()
        try:
            yield
        finally:
            for slot, value in changes:
                slot.write(value)

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._marks.append(value)
            return
        if id(value) in self._seen or depth > MAX_DEPTH:
            return
        self._seen.add(id(value))
        if kind in _TABLES and not value:
            self._marks.append(cast(Hashable, kind))
            self._empty.append(value)
            return
        if kind is Tensor:
            self.tensors.append(value)
        if issubclass(kind, Tensor | np.ndarray):
            self._data.append(value)
        self._marks.append(value.__code__ if kind is types.FunctionType else cast(Hashable, kind))
        depth = 0 if isinstance(value, nn.Module) else depth + 1
        for part in self._parts(value):
            self._visit(part, depth)

    def _parts(self, value: Any) -> Any:
        """Keeps what the value itself holds, and gives what to look into next."""
        if isinstance(value, dict):
            self._keep(lambda: [*value, *value.values()], partial(_refill, value))
            return _items(value.values())
        if isinstance(value, list | deque | set):
            self._keep(lambda: list(value), partial(_refill, value))
            return _items(value)
        if isinstance(value, tuple):
            return value
        if isinstance(value, _HAS_CONTENTS):
            return self._keep_contents(value) if self._contents else ()
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, types.BuiltinMethodType):
            return (value.__self__,)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, type):
            if _package(value) in _LIBRARIES:
                return ()
            names = [name for name in vars(value) if name == "__call__" or not name.startswith("__")]
            return *value.__bases__, *self._attributes(value, names)
        if isinstance(value, Iterator) and _package(type(value)) not in ("io", "_io", "_pytest"):
            self.reversible = False
        if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
            slots = getattr(type(value), "__slots__", ()) if _package(type(value)) not in _LIBRARIES else ()
            return self._attributes(value, list(slots))
        if _package(type(value)) in _CLOSED and not isinstance(value, nn.Module):
            return (value.hook,) if isinstance(value, HookWrapper) else ()
        if isinstance(value, parametrize.ParametrizationList):  # `parametrize.cached()` keeps its results
            return vars(value), type(value), *self._attributes(*PARAMETRIZE_CACHE)
        return vars(value), type(value)

    def _keep(self, read: Callable[[], Any], write: Callable[[Any], object], same: Any = _identical) -> None:
        self._slots.append(_Slot(read, write, same))

    def _function(self, function: types.FunctionType) -> list[Any]:
        parts: list[Any] = [function.__defaults__, vars(function)]
        for cell in function.__closure__ or ():
            parts += self._attributes(cell, ["cell_contents"])
        scope = function.__globals__
        if str(scope.get("__name__")).partition(".")[0] not in _LIBRARIES:
            names = sorted(_names(function.__code__))
            named = [name for name in names if name in scope]
            self._keep(
                lambda: [scope.get(n) for n in named], lambda old: scope.update(zip(named, old, strict=True))
            )
            for value in [scope[name] for name in named]:
                if not isinstance(value, types.ModuleType):
                    parts.append(value)
                elif value.__name__.partition(".")[0] not in _LIBRARIES:
                    parts += self._attributes(value, [name for name in names if name in vars(value)])
        return parts

    def _attributes(self, owner: Any, names: list[str]) -> list[Any]:
        def read_one(name: str) -> Any:
            try:
                return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
            except (AttributeError, KeyError, ValueError):
                return _MISSING

        def write(values: list[Any]) -> None:
            for name, value in zip(names, values, strict=True):
                if value is not _MISSING and value is not read_one(name):
                    setattr(owner, name, value)

        self._keep(lambda: list(map(read_one, names)), write)
        return list(self._slots[-1].held)

    def _keep_contents(self, value: Any) -> tuple[()]:
        if isinstance(value, random.Random):
            self._keep(value.getstate, value.setstate, tuple.__eq__)
        elif isinstance(value, torch.Generator):
            self._keep(value.get_state, value.set_state, torch.equal)
        elif isinstance(value, np.random.RandomState):
            self._keep(value.get_state, value.set_state, _same_pickle)
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._keep(lambda: bits.state, partial(setattr, bits, "state"), _same_pickle)
        elif isinstance(value, np.ndarray):
            if value.size <= MAX_ELEMENTS and value.flags.writeable:
                self._keep(value.copy, partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes())
        elif self._of_tensors and type(value) is Tensor and _is_small(value):
            self._keep(value.detach().clone, value.detach().copy_, same_values)
        return ()


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= MAX_ELEMENTS and not (tensor.is_meta or tensor.is_sparse)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(
        ((first == second) | (first != first) & (second != second)).all()
    )


def _filled(tables: list[Any]) -> list[Any]:
    return [(table, table.copy()) for table in filter(None, tables)]


def _fill_only(tables: list[Any], filled: list[Any]) -> None:
    for table in tables:
        table.clear()
    for table, contents in filled:
        table.update(contents)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        for key, value in zip(items[:half], items[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
