"""Keeps the ranks' Python in step while each records a forward pass, so that none waits for another for ever."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.export.tracing import model_line
from shardplan.runtime.comm.together import gathered


class Point(IntEnum):
    """Where a rank's pass has come to."""

    RECORDED = 0
    EAGER = 1
    GATHERING = 2
    FINISHED = 3
    FAILED = 4


class OutOfStepError(InputError):
    """Every rank raises it."""


class OtherRankError(ShardplanError):
    """Another rank's pass has failed."""


def meet(point: Point, tag: int, device: torch.device, what: object = "") -> list[tuple[int, int]]:
    """Each rank calls this before any collective in a recorded pass. Gives every rank's point and tag.

    A rank that has failed gives its error as `what`; the others then raise.
    """
    everyone = torch.empty(dist.get_world_size(), 2, dtype=torch.int64, device=device)
    dist.all_gather_single(everyone.view(-1), torch.tensor([point, tag], dtype=torch.int64, device=device))
    found = [(theirs, their_tag) for theirs, their_tag in everyone.tolist()]
    points = {theirs for theirs, _ in found}
    if Point.FAILED not in points and (len(set(found)) == 1 or points <= {Point.RECORDED, Point.EAGER}):
        return found
    line = f" at {model_line()}" * (point is Point.GATHERING)
    notes = gathered(f"{type(what).__name__}: {what}" if point is Point.FAILED else f"{what}{line}")
    if point is Point.FAILED:
        return found
    if Point.FAILED in points:
        rank = [theirs for theirs, _ in found].index(Point.FAILED)
        raise OtherRankError(f"On rank {rank}: {notes[rank]}")
    odd = next(rank for rank, theirs in enumerate(found) if theirs != found[0])
    raise OutOfStepError(
        f"The model's Python differs between the ranks: rank 0 {notes[0]}, while rank {odd} {notes[odd]}. "
        "Let every rank run the code that reads tensors, with the same settings."
    )


@contextmanager
def with_first_ranks_draws(device: torch.device) -> Iterator[None]:
    """`random`, numpy and torch's CPU generator draw what they do on rank 0. One with another seed keeps its own."""
    (version, words, gauss), (_, keys, *rest) = random.getstate(), np.random.get_state()
    own = [
        torch.from_numpy(np.array([*words, math.nan if gauss is None else gauss], np.float64)),
        torch.from_numpy(np.concatenate([keys, rest], dtype=np.float64)),
        torch.get_rng_state(),
    ]
    first = torch.cat([state.view(torch.uint8) for state in own]).to(device)
    dist.broadcast(first, 0)
    setters: list[Callable[[torch.Tensor], None]] = [
        partial(_set_python, version),
        _set_numpy,
        torch.set_rng_state,
    ]
    with ExitStack() as stack:
        for mine, theirs, set_state in zip(
            own, first.cpu().split([s.nbytes for s in own]), setters, strict=True
        ):
            if not torch.equal(theirs, mine.view(torch.uint8)):
                stack.callback(set_state, mine)
                set_state(theirs.clone().view(mine.dtype))
        yield


def _set_python(version: int, state: torch.Tensor) -> None:
    *words, gauss = state.tolist()
    random.setstate((version, tuple(map(int, words)), None if math.isnan(gauss) else gauss))


def _set_numpy(state: torch.Tensor) -> None:
    keys, (place, has_gauss, gauss) = state[:-3].numpy().astype(np.uint32), state[-3:].tolist()
    np.random.set_state(("MT19937", keys, int(place), int(has_gauss), gauss))
