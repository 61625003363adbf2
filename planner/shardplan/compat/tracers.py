"""torch.export and torch.fx: their expansions of operators, and keeping a trace to the thread that makes it."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch._decomp import core_aten_decompositions as core_aten_decompositions
from torch._decomp import decomposition_table as decomposition_table
from torch.fx import _symbolic_trace
from torch.utils._sympy.functions import Mod as Mod

from shardplan.compat.patches import original, patched, replaced

ASSERTIONS = re.compile(
    r"aten\.(_assert|_functional_assert|sym_constrain|_functional_sym_constrain|_is_all_true)"
)
"""How the names begin of the operators that only check a size or a value."""
_TRACING = threading.RLock()


@contextmanager
def tracing_alone() -> Iterator[None]:
    """Traces in this block wait for those of other threads, and leave other threads' modules and flags alone.

    By itself, torch sends every thread's modules through the tracer, and tells every thread that it is compiled.
    """
    from torch.export import _trace  # slow to import

    patcher = original(_symbolic_trace, "_Patcher")
    # Compiled functions raise on any thread while this says yes. They have bound it, so its code is replaced.
    is_symbolic = original(_symbolic_trace, "is_fx_symbolic_tracing")
    with (
        _TRACING,
        patched(_trace, "_compiling_state_context", _compiling_here),
        patched(patcher, "patch_method", _patch_method_here, parameters="self cls name new_fn"),
        replaced(is_symbolic, "__code__", (lambda: False).__code__),
    ):
        yield


@contextmanager
def _compiling_here() -> Iterator[None]:
    with (
        patched(torch.compiler, "is_compiling", lambda: True),
        patched(torch.compiler, "is_exporting", lambda: True),
    ):
        yield


def _patch_method_here(patcher: Any, kind: type, name: str, tracing: Any, *rest: Any, **named: Any) -> None:
    """fx puts its patches on and takes them off as it goes, so it gets a method that chooses by thread."""
    plain, thread = getattr(kind, name), threading.get_ident()

    @wraps(tracing)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (tracing if threading.get_ident() == thread else plain)(*args, **kwargs)

    original(type(patcher), "patch_method")(patcher, kind, name, method, *rest, **named)
