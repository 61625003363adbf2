"""Work that may fail on one rank alone, while the others would wait for it for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from shardplan.errors import InputError, ShardplanError


def gathered(note: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's note."""
    notes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(notes, note, group)
    return notes


@contextmanager
def together() -> Iterator[None]:
    """If the body raises on any rank, all raise. The body must run no collective."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, ShardplanError)
        gathered((isinstance(error, InputError), str(error) if ours else f"{type(error).__name__}: {error}"))
        raise
    for rank, failure in enumerate(gathered(None)):
        if failure:
            raise (InputError if failure[0] else ShardplanError)(f"On rank {rank}: {failure[1]}")


def raise_together(error: Exception | None, device: torch.device) -> None:
    """As `together`, for work that is done. If none has failed, it costs one small collective."""
    failures = torch.tensor([int(error is not None)], device=device)
    dist.all_reduce(failures)
    if int(failures):
        with together():
            if error is not None:
                raise error
