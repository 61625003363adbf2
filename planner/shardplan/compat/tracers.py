"""torch.export and torch.fx: their expansions of operators, and keeping a trace to the thread that makes it."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._decomp import core_aten_decompositions as core_aten_decompositions
from torch._decomp import decomposition_table as decomposition_table
from torch.fx import _symbolic_trace, proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import Mod as Mod

from shardplan.compat.patches import original, patched, replaced

ASSERTIONS = re.compile(
    r"aten\.(_assert|_functional_assert|sym_constrain|_functional_sym_constrain|_is_all_true)"
)
"""How the names begin of the operators that only check a size or a value."""
_TRACING = threading.RLock()
_NO_STACKS = SimpleNamespace(extract=lambda: SimpleNamespace(summary=list))
"""Spares fx a stack trace for each node. Its own switch for that would hold for all threads."""
_ARITHMETIC = "_add _sub _mul _int_floordiv _sym_max _eq _ne _lt _le _gt _ge _and_ _or_"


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
        patched(proxy, "CapturedTraceback", _NO_STACKS),
        remembering_sizes(),
    ):
        yield


@contextmanager
def remembering_sizes() -> Iterator[None]:
    """Does each sum, product and comparison of open sizes once. torch asks sympy again for every tensor's strides."""
    with ExitStack() as stack:
        for name in _ARITHMETIC.split():
            stack.enter_context(patched(SymNode, name, _remembering(original(SymNode, name))))
        is_number = cache(original(sympy.Expr, "is_number").fget)
        stack.enter_context(patched(sympy.Expr, "is_number", property(is_number)))
        yield


def _remembering(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    known: dict[Any, dict[str, Any]] = {}

    def method(left: Any, right: Any) -> Any:
        sizes = left.shape_env
        is_plain = type(right) is SymNode and left._hint is not None and right._hint is not None
        if not is_plain or sizes is None or get_proxy_mode():  # a tracer must see the model's own arithmetic
            return operation(left, right)
        # The counter changes when the trace learns that a size equals another, or a number.
        key = (
            id(sizes),
            sizes._replacements_version_counter,
            left._expr,
            right._expr,
            left.pytype,
            right.pytype,
        )
        if (state := known.get(key)) is None:
            state = known[key] = vars(operation(left, right))
        result = object.__new__(SymNode)  # tracers tell results apart by identity
        vars(result).update(state)
        return result

    return method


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
