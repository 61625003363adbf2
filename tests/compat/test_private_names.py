"""No source file outside compat/ uses a private name of torch, transformers or peft."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

ROOT = Path(__file__).parents[2]
LIBRARIES = {"torch", "transformers", "peft"}
PRIVATE = re.compile(r"_(?!_.*__$)\w+")
DOTTED = re.compile(rf"({'|'.join(LIBRARIES)})(\.\w+)+")
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}
EXAMPLES = torch.Tensor, DTensor, torch.nn.Module(), torch.ops.aten.add.Tensor, torch.autograd.Function
OF_TORCH = {name for example in EXAMPLES for name in dir(example) if PRIVATE.fullmatch(name)}
"""These count on any object but `self`, even if one of our classes has the same name."""


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()) if is_self(owner):
                yield name


def imports_in(tree):
    """Yields each import's line, its full path, the name that it binds, and the package behind that name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                yield node.lineno, path, alias.asname or alias.name.split(".")[0], path.split(".")[0]


def has_private_part(path):
    return any(map(PRIVATE.fullmatch, path.split(".")))


def private_uses(tree, ours):
    """Yields the line and name of each. Objects have no types here, so a name that is not `ours` is a library's."""
    packages = {}
    for line, path, name, package in imports_in(tree):
        packages[name] = package
        if package in LIBRARIES and has_private_part(path):
            yield line, path
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name) if PRIVATE.fullmatch(name):
                package = packages.get(ast.unparse(owner).split(".")[0])
                is_foreign = name not in ours | OF_NAMED_TUPLES or (name in OF_TORCH and not is_self(owner))
                if package in LIBRARIES or (is_foreign and package not in sys.stdlib_module_names):
                    yield node.lineno, name
            case ast.Constant(value=str(text)):
                if text in OF_TORCH or (DOTTED.fullmatch(text) and has_private_part(text)):
                    yield node.lineno, text
            case ast.Call(
                func=ast.Name() | ast.Attribute() as function, args=[_, ast.Constant(str(name)), *_]
            ):
                by_name = re.search(
                    r"attr$|^(original|patched|replaced|patch\.object)$", ast.unparse(function)
                )
                if by_name and PRIVATE.fullmatch(name) and name not in ours:
                    yield node.lineno, name


def test_only_compat_uses_private_names():
    files = [file for folder in ("planner", "workers", "service") for file in (ROOT / folder).rglob("*.py")]
    trees = {file.relative_to(ROOT): ast.parse(file.read_text("utf-8")) for file in files}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    found = {
        f"{file}:{line} {name}"
        for file, tree in trees.items()
        if file.parent != Path("planner/shardplan/compat")
        for line, name in private_uses(tree, ours)
    }
    assert len(trees) > 100 and not found, "\n".join(sorted(found))


@pytest.mark.parametrize(
    ("code", "is_private"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree as pytree", True),
        ("from transformers.utils._x import y", True),
        ("import torch as t; t.nn._mine", True),
        ("tensor._version", True),
        ("config._attn_implementation", True),
        ("self._modules", True),
        ("getattr(config, '_attn_implementation', None)", True),
        ("vars(module)['_parameters']", True),
        ("import_module('torch.export._trace')", True),
        ("import torch; torch.__version__", False),
        ("import os; os._exit(1)", False),
        ("self._version, other._mine, meta._replace()", False),
    ],
)
def test_the_scan_tells_private_names_from_ours(code, is_private):
    assert bool(list(private_uses(ast.parse(code), {"_mine", "_version"}))) == is_private
