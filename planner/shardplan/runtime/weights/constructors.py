"""What a module's constructor does to its weights, read from its bytecode.

On the meta device such code leaves no trace: torch does not even count a write through `.data`.
"""

import dis
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from torch import nn

from shardplan.compat.stored_weights import INIT_EACH_METHOD, RESET_METHODS

RERUN = (*RESET_METHODS, INIT_EACH_METHOD, "init_weights")
_LIBRARIES = ("torch", "transformers", "peft")


@dataclass(frozen=True)
class Write:
    path: tuple[str, ...]
    """The attributes that lead to the tensor: from `self` if it begins with that, else from something unknown."""
    replaces: bool
    """Whether it puts another parameter there."""
    line: str

    def reaches(self, name: str) -> bool:
        """Whether the write may be to this tensor, named from the constructor's module."""
        if self.path[0] == "self":
            return ".".join(self.path[1:]) == name
        return f".{name}".endswith("".join(f".{part}" for part in self.path[1:]))


def constructor_writes(model: nn.Module, name: str) -> list[Write]:
    """Returns the writes to this tensor by the constructors around it, outside the methods that are run again."""
    steps = name.split(".")
    return [
        write
        for end in range(len(steps))
        for write in _writes(cast(Any, type(model.get_submodule(".".join(steps[:end])))))
        if write.reaches(".".join(steps[end:]))
    ]


@cache
def _writes(kind: type) -> list[Write]:
    waiting: list[Any] = [vars(each).get("__init__") for each in kind.__mro__]
    seen, found = set(), list[Write]()
    while waiting:
        function = getattr(candidate := waiting.pop(), "__func__", candidate)
        if not isinstance(function, types.FunctionType) or function.__module__.split(".")[0] in _LIBRARIES:
            continue
        if function not in seen and function.__name__ not in RERUN:
            seen.add(function)
            for code in _codes(function.__code__):
                found += _in_code(code)
                names = [name for name in code.co_names if name != "forward"]
                waiting += [getattr(kind, name, function.__globals__.get(name)) for name in names]
    return found


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _in_code(code: types.CodeType) -> Iterator[Write]:
    initialises = False
    for chain, stores, line in _chains(code):
        place = f"{code.co_qualname}, line {line}"
        in_place = chain[-1].endswith("_") and not chain[-1].endswith(("__", "requires_grad_"))
        if "data" in chain[1:] and (in_place or chain[-1] == "data"):
            yield Write(chain[: chain.index("data", 1)], False, place)
        elif chain[0] == "self" and (initialises or in_place):
            yield Write(chain[:-1] if in_place else chain, False, place)
        elif stores and (len(chain) > 2 or chain[0] != "self"):
            yield Write(chain, True, place)
        initialises = in_place and "init" in chain


def _chains(code: types.CodeType) -> Iterator[tuple[tuple[str, ...], bool, int | None]]:
    """Yields each run of attributes such as `self.fc.weight`, whether the last is assigned to, and its line."""
    chain: list[str] = []
    line = None
    for instruction in dis.get_instructions(code):
        name, given = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chain = [*(chain or ["?"]), given]
            line = instruction.positions and instruction.positions.lineno
        if name not in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG", "COPY"):
            if len(chain) > 1:
                yield tuple(chain), name == "STORE_ATTR", line
            starts = name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
            chain = [given[-1] if isinstance(given, tuple) else given] if starts else []
