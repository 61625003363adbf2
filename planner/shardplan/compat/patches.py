"""The one way to patch a library: for one block, for the calling thread alone, and loudly if the target has changed."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from shardplan.errors import ShardplanError

_MISSING: Any = object()
_INSTALLING = threading.Lock()
_STREAMS: dict[str, "_Switch"] = {}
"""Kept and used again, because a `print` on another thread crashes if its stream is freed under it."""


class VersionError(ShardplanError):
    """The installed version of a library lacks a private name that shardplan needs, or has changed it."""

    def __init__(self, owner: Any, name: str, problem: str) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        path = owner.__name__ if isinstance(owner, ModuleType) else f"{kind.__module__}.{kind.__qualname__}"
        library = path.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "(of unknown version)")
        super().__init__(
            f"{path}.{name} {problem} in {library} {version}. Install a version of {library} that shardplan supports."
        )

    def __reduce__(self) -> tuple[type[ShardplanError], tuple[Any, ...]]:
        return ShardplanError, self.args


class _Thread(threading.local):
    values: Mapping["_Switch", Any] = {}
    """What this thread finds behind each switch. It is replaced and never changed, so threads can share it."""


_THREAD = _Thread()


class _Switch:
    """Stands in an attribute's place while any thread patches it, and gives each thread its own value."""

    def __init__(self, owner: Any, name: str, original: Any) -> None:
        self._owner, self._original, self._users = owner, original, 0
        self._was_inherited = name not in vars(owner)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        value = _THREAD.values.get(self, self._original)
        return value.__get__(instance, kind) if hasattr(type(value), "__get__") else value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _THREAD.values.get(self, self._original)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(_THREAD.values.get(self, self._original), name)


def original(owner: Any, name: str, *, parameters: str = "") -> Any:
    """Returns the attribute as it is without patches; from a class, as it stands in the class's body.

    Raises VersionError if it is missing, or if its parameters do not begin with `parameters`, as in `"self module"`.
    """
    if isinstance(owner, type):
        found = next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), _MISSING)
    else:
        found = getattr(owner, name, _MISSING)
    while type(found) is _Switch:
        found = found._original
    if found is _MISSING:
        raise VersionError(owner, name, "does not exist")
    if parameters and not f"{_parameters_of(found)} ".startswith(f"{parameters} "):
        raise VersionError(owner, name, f"takes ({_parameters_of(found)}) and not ({parameters})")
    return found


@lru_cache(maxsize=256)
def _parameters_of(function: Any) -> str:
    function = function.__func__ if isinstance(function, classmethod) else function
    return " ".join(inspect.signature(function).parameters) if callable(function) else ""


@contextmanager
def patched(owner: Any, name: str, value: Any, *, parameters: str = "") -> Iterator[None]:
    """Replaces a function, a method or a stream that the whole process shares, for the calling thread alone.

    Other threads, autograd's own among them, get the original. Of nested patches, the innermost holds.
    """
    unpatched = original(owner, name, parameters=parameters)
    with _INSTALLING:
        switch = vars(owner).get(name)
        if type(switch) is not _Switch or switch._owner is not owner:
            switch = _STREAMS.get(name) if owner is sys else None
            if switch is None or switch._original is not unpatched:
                switch = _Switch(owner, name, unpatched)
            if owner is sys:
                _STREAMS[name] = switch
            setattr(owner, name, switch)
        switch._users += 1
    try:
        with _finding({switch: value}):
            yield
    finally:
        with _INSTALLING:
            switch._users -= 1
            if not switch._users and vars(owner).get(name) is switch:  # else someone has patched over it
                _put_back(owner, name, _MISSING if switch._was_inherited else switch._original)


def current_patches() -> Callable[[], AbstractContextManager[None]]:
    """Returns a context in which another thread, such as autograd's, meets the patches that this one holds now."""
    return partial(_finding, _THREAD.values)


@contextmanager
def _finding(values: Mapping[_Switch, Any]) -> Iterator[None]:
    before, _THREAD.values = _THREAD.values, {**_THREAD.values, **values}
    try:
        yield
    finally:
        _THREAD.values = before


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an existing attribute of an object that the caller has to itself, such as its model's config."""
    before = original(owner, name)
    if not inspect.isdatadescriptor(getattr(type(owner), name, None)):
        before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        _put_back(owner, name, before)


@contextmanager
def intercepting_reads(kind: type, name: str, on_read: Callable[[Any], Any]) -> Iterator[None]:
    """This thread gets `on_read(value)` when it reads that attribute of an instance. For one thread at a time."""
    thread, before = threading.get_ident(), vars(kind).get(name, _MISSING)
    default = inspect.getattr_static(kind, name, _MISSING)

    def read(instance: Any) -> Any:
        return on_read(stored(instance)) if threading.get_ident() == thread else stored(instance)

    def stored(instance: Any) -> Any:
        if name in vars(instance):
            return vars(instance)[name]
        if default is _MISSING:
            raise AttributeError(name)
        return default.__get__(instance, kind) if hasattr(type(default), "__get__") else default

    setattr(kind, name, property(read, lambda instance, value: vars(instance).update({name: value})))
    try:
        yield
    finally:
        _put_back(kind, name, before)


def _put_back(owner: Any, name: str, value: Any) -> None:
    if value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
