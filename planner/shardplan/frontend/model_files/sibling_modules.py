"""Lets a model file import the modules beside it, as `python file.py` would, without another file getting them."""

import atexit
import contextlib
import importlib
import os
import site
import sys
import threading
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from shardplan.frontend.model_files.reimports import (
    earlier_copies_as_fallback,
    imported_by,
    remember,
    source_of,
    still_loaded,
)

_lock = threading.RLock()
_still_open = contextlib.ExitStack()
atexit.register(_still_open.close)  # left to the collector, it would run after sys.path is gone


@contextlib.contextmanager
def imports_beside(file: Path, *, until_next: bool = False) -> Iterator[None]:
    """Makes the file's siblings importable in the block or, with `until_next`, until another file is loaded."""
    with _lock, contextlib.ExitStack() as stack:
        _still_open.close()
        stack.enter_context(_own_modules(str(file.resolve().parent)))
        # Bytecode is trusted by its source's size and whole second, so a quick edit would go unseen.
        usual, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = usual
        if until_next:
            _still_open.push(stack.pop_all())


@contextlib.contextmanager
def _own_modules(folder: str) -> Iterator[None]:
    """Afterwards the file's modules are forgotten, but for those that the caller would find in the same place."""
    importlib.invalidate_caches()
    hidden = {name: sys.modules.pop(name) for name in _with_submodules(_shadowing(folder) | still_loaded())}
    path_before, loaded_before = list(sys.path), set(sys.modules)
    sys.path.insert(0, folder)
    try:
        with earlier_copies_as_fallback():
            yield
    finally:
        added = [entry for entry in sys.path if entry not in path_before]
        own = _own_among(set(sys.modules) - loaded_before, {folder, *map(os.path.realpath, added)})
        remember({name: sys.modules[name] for name in _with_submodules(own)})
        callers = {name for name in own if _roots(name) == _roots_of(PathFinder.find_spec(name, path_before))}
        for name in _with_submodules(own - callers | own & hidden.keys()):
            del sys.modules[name]
        sys.modules.update(hidden)
        for entry in added if folder in added else [folder, *added]:
            with contextlib.suppress(ValueError):
                sys.path.remove(entry)


def _own_among(loaded: Collection[str], folders: set[str]) -> set[str]:
    """The top-level modules from these folders, and those of the user's from elsewhere that import one of them."""
    libraries = _library_folders()
    users = {
        name
        for name in loaded
        if "." not in name and name not in sys.stdlib_module_names and _roots(name) - libraries
    }
    own = {name for name in users if _roots(name) & folders - libraries}
    imports = {
        name: {
            other
            for part in _with_submodules([name])
            for other in imported_by(source_of(sys.modules[part]) or b"")
        }
        for name in (users - own if own else ())
    }
    while more := {name for name, others in imports.items() if others & own} - own:
        own |= more
    return own


def _shadowing(folder: str) -> set[str]:
    """The caller's own modules from elsewhere that have a sibling's name. Installed libraries are never replaced."""
    return {
        name
        for name in list(sys.modules)
        if "." not in name
        and name not in ("__main__", "shardplan")
        and name not in sys.stdlib_module_names
        and (sibling := PathFinder.find_spec(name, [folder]))
        and (sibling.has_location or not getattr(sys.modules[name], "__file__", None))
        and (roots := _roots(name))
        and not roots & {folder, *_library_folders()}
    }


def _roots(name: str) -> set[str]:
    """The entries of `sys.path` under which a top-level module was found."""
    return _roots_of(getattr(sys.modules.get(name), "__spec__", None))


def _roots_of(spec: ModuleSpec | None) -> set[str]:
    places = spec and (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location)
    return {os.path.realpath(os.path.dirname(place)) for place in places or ()}


def _library_folders() -> set[str]:
    return {os.path.realpath(entry) for entry in (*site.getsitepackages(), site.getusersitepackages())}


def _with_submodules(names: Collection[str]) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] in names]
