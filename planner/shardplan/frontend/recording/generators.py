"""Notices a forward pass that saves, restores or seeds torch's generators. A graph draws from streams of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from shardplan.compat.patches import original, patched
from shardplan.frontend.recording.call_templates import UnrecordableError


class Draws:
    def __init__(self) -> None:
        self.deferred = False
        """Whether the tape has a random operator."""
        self.state_is_handled = False
        self._state = torch.get_rng_state()

    def check(self) -> None:
        """Raises, before a random draw, if that must be the very draw that plain PyTorch makes."""
        if self.state_is_handled or not torch.equal(torch.get_rng_state(), self._state):
            raise UnrecordableError("saves or seeds torch's generator and then draws from it")

    def drew(self) -> None:
        self._state = torch.get_rng_state()


@contextmanager
def noticing_generator_calls(notice: Callable[[], None]) -> Iterator[None]:
    """On this thread, `notice()` runs before each call that saves, restores or seeds a generator."""

    def noticed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        notice()
        return function(*args, **kwargs)

    with ExitStack() as stack:
        for owner in (torch, torch.random, torch.cuda):
            for name in ("get_rng_state", "set_rng_state", "manual_seed"):
                stack.enter_context(patched(owner, name, partial(noticed, original(owner, name))))
        yield
