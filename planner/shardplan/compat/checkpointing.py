"""The insides of `torch.utils.checkpoint`, and the hooks on saved tensors that it works by."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as torch_checkpoint

from shardplan.compat.patches import VersionError, original, patched

_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"
"""Its `checkpoint` works through a module's hooks."""
_IS_NEWER = torch.__version__ >= "2.14"
_GENERATOR = "_checkpoint_without_reentrant_generator" + ("_impl" if _IS_NEWER else "")


@cache
def _entry() -> tuple[Any, str, Callable[..., Any]]:
    """Returns the owner and name of what `checkpoint` calls however it was imported, and the code behind that."""
    if not PathFinder.find_spec(_COMPOSABLE, [f"{torch.__path__[0]}/distributed/_composable"]):  # no import
        raise VersionError(torch, _COMPOSABLE.removeprefix("torch."), "does not exist")
    if _IS_NEWER:
        return torch_checkpoint, "_checkpoint_impl", original(torch_checkpoint, "_checkpoint_impl")
    inner = original(torch_checkpoint.checkpoint, "__wrapped__", parameters="function args")
    return inner, "__dynamo_disable", inner


@contextmanager
def intercepting_checkpoints(call: Callable[..., Any], without_reentry: Callable[..., Any]) -> Iterator[None]:
    """On this thread these stand for `checkpoint`, and for the generator that yields once around its first run.

    Each is given torch's own, then the checkpointed function, then the other arguments.
    """
    owner, name, plain = _entry()
    if name not in vars(owner):  # torch sets it on first use, and restoring a model's state can take it off
        torch_checkpoint.checkpoint(int, use_reentrant=False)
    with ExitStack() as stack:
        stack.enter_context(patched(owner, name, partial(call, plain)))
        for module in filter(None, (torch_checkpoint, sys.modules.get(_COMPOSABLE))):
            generator = original(module, _GENERATOR, parameters="fn")
            stack.enter_context(patched(module, _GENERATOR, partial(without_reentry, generator)))
        yield


def is_composable_checkpoint(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == _COMPOSABLE


def current_pack_hook() -> Any:
    """Returns the function that autograd now gives each saved tensor to, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def noticing_pack_hooks(notice: Callable[[Any], None]) -> AbstractContextManager[None]:
    """On this thread, `notice(pack_hook)` runs before a block under `saved_tensors_hooks` begins."""

    def enter(hooks: Any) -> None:
        notice(hooks.pack_hook)
        original(saved_tensors_hooks, "__enter__")(hooks)

    return patched(saved_tensors_hooks, "__enter__", enter)
