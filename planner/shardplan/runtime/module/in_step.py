"""Keeps the ranks' Python in step while each records a forward pass, so that none waits for another for ever."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.tracebacks import model_line
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.consensus import first_differing

_STATE_BYTES = 8192  # more than any generator's pickled state
_GENERATORS: tuple[tuple[Callable[[], Any], Callable[[Any], None]], ...] = (
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (lambda: torch.get_rng_state().numpy(), lambda state: torch.set_rng_state(torch.from_numpy(state))),
)


class Point(IntEnum):
    """How far a rank's forward pass has come."""

    RECORDED = 0
    EAGER = 1
    GATHERING = 2
    FINISHED = 3
    FAILED = 4


class OutOfStepError(InputError):
    """The model's Python took different paths on different ranks. Every rank raises it."""


class OtherRankError(ShardplanError):
    """The model's Python has failed on another rank."""


def meet(point: Point, tag: int, device: torch.device, what: object = "") -> list[tuple[int, int]]:
    """Returns every rank's point and tag. Each rank calls it before any collective in a recorded forward pass.

    A rank that has failed gives its error as `what`; the others then raise.
    """
    everyone = torch.empty(dist.get_world_size(), 2, dtype=torch.int64, device=device)
    dist.all_gather_single(everyone.view(-1), torch.tensor([point, tag], dtype=torch.int64, device=device))
    found = [(theirs, their_tag) for theirs, their_tag in everyone.tolist()]
    points = {theirs for theirs, _ in found}
    if Point.FAILED not in points and (len(set(found)) == 1 or points <= {Point.RECORDED, Point.EAGER}):
        return found
    line = f" at {model_line()}" if point is Point.GATHERING else ""
    notes = gathered(f"{type(what).__name__}: {what}" if point is Point.FAILED else f"{what}{line}")
    if point is Point.FAILED:
        return found
    if Point.FAILED in points:
        rank = [theirs for theirs, _ in found].index(Point.FAILED)
        raise OtherRankError(f"On rank {rank}: {notes[rank]}")
    odd = first_differing(found)
    raise OutOfStepError(
        f"The model's Python differs between the ranks: rank 0 {notes[0]}, while rank {odd} {notes[odd]}. "
        "Let every rank run the code that reads tensors, with the same settings."
    )


@contextmanager
def first_ranks_draws(device: torch.device) -> Iterator[None]:
    """Makes `random`, numpy and torch's CPU generator draw as on rank 0. One in another state gets that back after."""
    own = [pickle.dumps(get_state()).ljust(_STATE_BYTES) for get_state, _ in _GENERATORS]
    sent = torch.frombuffer(bytearray().join(own), dtype=torch.uint8).view(len(own), _STATE_BYTES).to(device)
    dist.broadcast(sent, 0)
    with ExitStack() as stack:
        for (_, set_state), mine, first in zip(_GENERATORS, own, map(bytes, sent.cpu().numpy()), strict=True):
            if first != mine:
                stack.callback(set_state, pickle.loads(mine))
                set_state(pickle.loads(first))
        yield
