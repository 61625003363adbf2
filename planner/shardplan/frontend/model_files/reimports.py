"""Imports a user's module afresh or, if it cannot run twice, gives its earlier copy.

A module that defines a torch operator or registers a config raises the second time that it runs.
"""

import ast
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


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


def remember(modules: Mapping[str, ModuleType]) -> None:
    files = {name: getattr(module, "__file__", None) for name, module in modules.items()}
    for name, module in modules.items():
        if (source := source_of(module)) is not None:
            imports = {other: files[other] for other in imported_by(source) & files.keys()}
            _copies[str(files[name])] = _Copy(module, source, imports)


def still_loaded() -> set[str]:
    """The top-level names under which `sys.modules` holds a remembered module."""
    remembered = {id(copy.module) for copy in _copies.values()}
    return {name.partition(".")[0] for name, module in sys.modules.copy().items() if id(module) in remembered}


def source_of(module: ModuleType) -> bytes | None:
    loader = getattr(getattr(module, "__spec__", None), "loader", None)
    with contextlib.suppress(OSError):
        return Path(loader.path).read_bytes() if isinstance(loader, SourceFileLoader) else None
    return None


def imported_by(source: bytes) -> set[str]:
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
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin not in _copies:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


@contextlib.contextmanager
def earlier_copies_as_fallback() -> Iterator[None]:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
