"""Makes every call of an autograd Function pass through Python, where a recorder can see it.

Up to torch 2.13, `Function.apply` is Python. From 2.14 it is C, so an alias such as `swish = Swish.apply` would run
past every patch, and the Function's backward would be lost. So aliases are replaced by equivalents in Python.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import BuiltinMethodType, CellType, MethodType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function, FunctionMeta, _SingleLevelFunction

from shardplan.compat.patches import original, patched
from shardplan.errors import InputError

APPLY_IS_C = not isinstance(original(Function, "apply"), classmethod)


def unpatched_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


@contextmanager
def intercepting_functions(call: Callable[..., Any], is_active: Callable[[], object]) -> Iterator[None]:
    """On this thread, `call(function, ...)` stands for every `apply`, also one that was given a name long before.

    While `is_active()`, an alias that runs past it raises InputError.
    """

    def new_context(context: Any) -> None:  # torch calls this just before the Function's forward
        if is_active() and sys._getframe(1).f_code is not unpatched_apply.__code__:
            name = context._forward_cls.__name__
            raise InputError(
                f"forward calls {name} through a saved `{name}.apply`, which cannot be followed on torch "
                f"{torch.__version__}. Write `{name}.apply(...)` at the call."
            )

    with ExitStack() as stack:
        stack.enter_context(patched(_SingleLevelFunction, "apply", classmethod(call)))
        if APPLY_IS_C:
            stack.enter_context(patched(Function, "apply", classmethod(call)))
            stack.enter_context(patched(BackwardCFunction, "__init__", new_context))
        yield


def checking_functions(check: Callable[[type], None]) -> AbstractContextManager[None]:
    """On this thread, `check(function)` runs before each call that is written `function.apply(...)`."""

    def checked(function: type, /, *args: Any, **kwargs: Any) -> Any:
        check(function)
        return original(Function, "apply").__get__(None, function)(*args, **kwargs)

    return patched(Function, "apply", classmethod(checked))


def wrap_backward(node: Any, function: Any, wrap: Callable[[Any], Any]) -> None:
    """If this `grad_fn` comes from a call of `function`, it runs `wrap(backward)` in place of its backward."""
    if isinstance(node, function._backward_cls):
        backward = original(type(node), "_get_user_fn", parameters="self")(node)
        node._get_user_fn = lambda: wrap(backward)


def replace_aliases() -> None:
    """Replaces those in globals, attributes, dicts, lists and closures. `intercepting_functions` refuses the rest."""
    objects = gc.get_objects() if APPLY_IS_C else []
    aliases = [
        each
        for each in objects
        if type(each) is BuiltinMethodType
        and each.__name__ == "apply"
        and isinstance(each.__self__, FunctionMeta)
    ]
    if not aliases:
        return
    new = {id(alias): MethodType(apply, alias.__self__) for alias in aliases}
    for kind in (each for each in objects if issubclass(type(each), type)):
        for name, value in list(vars(kind).items()):
            if id(value) in new:
                setattr(kind, name, new[id(value)])  # a write to its dict would leave Python's cache stale
    del objects
    for holder in gc.get_referrers(*aliases):
        if type(holder) is CellType:
            holder.cell_contents = new.get(id(holder.cell_contents), holder.cell_contents)
        elif type(holder) is list and holder is not aliases:
            holder[:] = [new.get(id(value), value) for value in holder]
        else:
            table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for key in [key for key, value in table.items() if id(value) in new]:
                table[key] = new[id(table[key])]


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An alias in Python. It has this name so that it pickles as the one that it replaces."""
    # Not `function.apply`, which a subclass may have overridden with code that calls this alias.
    return vars(Function)["apply"].__get__(None, function)(*args, **kwargs)
