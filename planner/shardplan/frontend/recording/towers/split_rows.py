"""A tower's input of which each data-parallel rank has loaded only its own images."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.tensors import NO_TORCH_FUNCTION, make_wrapper_subclass
from shardplan.frontend.recording.towers.slots import Slots


class SplitRows(Tensor):
    """It acts as the rows of all ranks, one after the other. They are gathered only if an operator reads them."""

    local: Tensor
    counts: Tensor
    """By data-parallel rank, its rows."""
    whole: Callable[[], Tensor]
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def make(local: Tensor, counts: Sequence[int], gather: Callable[[], Tensor]) -> "SplitRows":
        shape = sum(counts), *local.shape[1:]
        rows: SplitRows = make_wrapper_subclass(SplitRows, shape, dtype=local.dtype, device=local.device)
        rows.local, rows.counts, rows.whole = local, torch.tensor(counts), cache(gather)
        return rows

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(SplitRows, lambda rows: rows.whole(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def in_slots(self, slots: Slots, samples: slice) -> Tensor:
        """Returns these samples' slots. Nothing is sent if every rank's samples read only that rank's rows."""
        size, ranks = len(self) // slots.pieces, len(self.counts)
        share = len(slots.counts) // ranks
        stops = self.counts.cumsum(0)[:, None]
        starts = stops - self.counts[:, None]
        if samples.stop - samples.start != share or len(slots.counts) % ranks or (stops % size).any():
            return slots.filled(self.whole(), slots.held[samples])
        held = slots.held.view(ranks, -1)
        if not ((held < 0) | ((held * size >= starts) & (held * size < stops))).all():
            return slots.filled(self.whole(), slots.held[samples])
        own = self.local if len(self.local) else self.local.new_ones(size, *self.shape[1:])
        first = int(starts[samples.start // share]) // size
        return torch.unflatten(own, 0, (-1, size))[(slots.held[samples] - first).clamp_min(0)]
