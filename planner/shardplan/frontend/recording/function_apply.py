"""Makes every call of an autograd Function pass through Python, where a recorder can see it.

Up to torch 2.13, `Function.apply` is Python. From 2.14 it is C, so an alias such as `swish = Swish.apply` would run
past every patch, and the Function's backward would be lost. So aliases are replaced by equivalents in Python.
"""

import gc
import sys
from types import BuiltinMethodType, CellType, MethodType
from typing import Any

import torch
from torch.autograd.function import FunctionMeta, _SingleLevelFunction

from shardplan.errors import InputError

APPLY_IS_C = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def unpatched_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


def refuse_unseen_apply(context: Any) -> None:
    """From the constructor of a Function's context, which torch calls just before the Function's forward."""
    if sys._getframe(2).f_code is not unpatched_apply.__code__:
        name = context._forward_cls.__name__
        raise InputError(
            f"forward calls {name} through a saved `{name}.apply`, which cannot be followed on torch "
            f"{torch.__version__}. Write `{name}.apply(...)` at the call."
        )


def replace_aliases() -> None:
    """Those in globals, attributes, dicts, lists and closures. `refuse_unseen_apply` stops the rest."""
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
            holder.cell_contents = new[id(holder.cell_contents)]
        elif type(holder) is list and holder is not aliases:
            holder[:] = [new.get(id(value), value) for value in holder]
        else:
            table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for key in [key for key, value in table.items() if id(value) in new]:
                table[key] = new[id(table[key])]


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An alias in Python. It has this name so that it pickles as the one that it replaces."""
    # Not `function.apply`, which a subclass may have overridden with code that calls this alias.
    return vars(torch.autograd.Function)["apply"].__get__(None, function)(*args, **kwargs)
