"""Keeps the ranks' Python in step while each records a forward pass, so that none waits for another for ever."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.tracing import model_line
from shardplan.runtime.training.together import gathered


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
    """`random`, numpy and torch's CPU generator draw what they do on rank 0. A rank with another seed keeps its own."""
    own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    (_, words, gauss), (_, keys, *rest), generator = own
    numbers = np.array(
        [*words, *np.asarray(keys).tolist(), *rest, math.nan if gauss is None else gauss], np.float64
    )
    mine = torch.cat([torch.from_numpy(numbers).view(torch.uint8), generator])
    first = mine.to(device, copy=True)
    dist.broadcast(first, 0)
    if torch.equal(first := first.cpu(), mine):
        yield
        return
    *theirs, place, has_gauss, cached, gauss = first[: numbers.nbytes].view(torch.float64).tolist()
    whole: Any = list(map(int, theirs))
    _set(
        (own[0][0], tuple(whole[: len(words)]), None if math.isnan(gauss) else gauss),
        ("MT19937", whole[len(words) :], int(place), int(has_gauss), cached),
        first[numbers.nbytes :].clone(),
    )
    try:
        yield
    finally:
        _set(*own)


def _set(python: Any, numpy: Any, generator: torch.Tensor) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(generator)
