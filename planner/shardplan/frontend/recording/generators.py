"""Notices a forward pass that saves, restores or seeds torch's generators. A graph draws from streams of its own."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardplan.frontend.recording.call_templates import UnrecordableError

_FUNCTIONS = "get_rng_state", "set_rng_state", "manual_seed"


class Draws:
    def __init__(self) -> None:
        self.deferred = False
        """Whether the tape has a random operator."""
        self.state_is_handled = False
        self._state = torch.get_rng_state()

    def check(self) -> None:
        """Before each draw. Raises if it must be the one that plain PyTorch makes."""
        if self.state_is_handled or not torch.equal(torch.get_rng_state(), self._state):
            raise UnrecordableError("saves or seeds torch's generator and then draws from it")

    def drew(self) -> None:
        self._state = torch.get_rng_state()


def state_functions() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each with its owner and name."""
    for owner in (torch, torch.random, torch.cuda):
        yield from ((owner, name, getattr(owner, name)) for name in _FUNCTIONS)
