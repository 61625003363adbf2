"""Lets a model file import the modules beside it, as `python file.py` would, without another file getting them.

Each load imports them afresh. One that cannot run twice, as when it defines a torch operator or registers a config,
is replaced by its earlier copy.
"""

import ast
import atexit
import contextlib
import importlib
import os
import site
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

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
    hidden = {name: sys.modules.pop(name) for name in _with_submodules(_shadowing(folder) | _still_loaded())}
    path_before, loaded_before = list(sys.path), set(sys.modules)
    sys.path.insert(0, folder)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        added = [entry for entry in sys.path if entry not in path_before]
        own = _own_among(set(sys.modules) - loaded_before, {folder, *map(os.path.realpath, added)})
        _remember({name: sys.modules[name] for name in _with_submodules(own)})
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
    imports: dict[str, set[str]] = {name: set() for name in users - own if own}
    for part in _with_submodules(imports):
        imports[part.partition(".")[0]] |= _imported_by(_source_of(sys.modules[part]) or b"")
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


@dataclass(frozen=True)
class _Copy:
    module: ModuleType
    source: bytes
    imports: Mapping[str, str | None]
    """The file of each of the user's modules that it imports."""

    def is_current(self, file: str) -> bool:
        found = {name: getattr(PathFinder.find_spec(name), "origin", None) for name in self.imports}
        return found == self.imports and Path(file).read_bytes() == self.source


_copies: dict[str, _Copy] = {}


def _remember(modules: Mapping[str, ModuleType]) -> None:
    files = {name: getattr(module, "__file__", None) for name, module in modules.items()}
    for name, module in modules.items():
        if (source := _source_of(module)) is not None:
            imports = {other: files[other] for other in _imported_by(source) & files.keys()}
            _copies[str(files[name])] = _Copy(module, source, imports)


def _still_loaded() -> set[str]:
    """The top-level names under which `sys.modules` holds a remembered module."""
    remembered = {id(copy.module) for copy in _copies.values()}
    return {name.partition(".")[0] for name, module in sys.modules.copy().items() if id(module) in remembered}


def _source_of(module: ModuleType) -> bytes | None:
    loader = getattr(getattr(module, "__spec__", None), "loader", None)
    with contextlib.suppress(OSError):
        return Path(loader.path).read_bytes() if isinstance(loader, SourceFileLoader) else None
    return None


def _imported_by(source: bytes) -> set[str]:
    """The top-level modules that it imports, with a statement or with `import_module("name")`."""
    names = []
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import():
                    names += [alias.name for alias in node.names]
                case ast.ImportFrom(module=str(name), level=0):
                    names.append(name)
                case ast.Call(args=[ast.Constant(value=str(name)), *_]) if "import" in ast.unparse(node.func):
                    names.append(name)
    return {name.partition(".")[0] for name in names}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except Exception:
            if not _copies[self.path].is_current(self.path):
                raise
            sys.modules[self.name] = _copies[self.path].module  # what the import statement then returns


class _Finder:
    """Lets a module that was imported before fall back on its earlier copy."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin not in _copies:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec
