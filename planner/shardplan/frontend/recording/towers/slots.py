"""Which of a tower's rows each sample gets.

A tower's inputs and activations are cut into the most *pieces* that all of them allow: images, tiles, clips, or the
patches of one token. A sample takes the run of pieces that its tokens read, one in each slot. The runs begin and
end only where the tower's attention and reorderings do not reach across.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardplan.frontend.recording.towers.row_origins import NoSlotsError


@dataclass(frozen=True)
class Slots:
    pieces: int
    starts: Tensor
    """By sample, its first piece."""
    counts: Tensor
    kept: Tensor | None = None
    """Of an activation whose padded rows the model had dropped, the others."""

    @cached_property
    def size(self) -> int:
        """How many slots every sample has."""
        return max(int(self.counts.max()), 1)

    @cached_property
    def held(self) -> Tensor:
        """By sample and slot, its piece, or -1."""
        slots = torch.arange(self.size)
        return torch.where(slots < self.counts[:, None], self.starts[:, None] + slots, -1)

    def filled(self, rows: Tensor, held: Tensor) -> Tensor:
        """From a tower's input to `[samples, slots, k, ...]`. An empty slot repeats a piece that nothing reads."""
        return torch.unflatten(rows, 0, (self.pieces, -1))[held.clamp_min(0)]

    def own_rows(self, index: Tensor, rows: int) -> Tensor:
        """Renumbers an index by sample into so many rows, so that it counts from each sample's first. -1 stays."""
        starts = self.starts.view(-1, *[1] * (index.dim() - 1)) * (rows // self.pieces)
        return torch.where(index < 0, -1, index - starts)

    def order(self, index: Tensor, rows: int) -> Tensor:
        """A reordering of so many rows, by sample and slot."""
        index = self.filled(index, self.held).masked_fill(self.held[..., None] < 0, -1)
        return self.own_rows(index, rows).clamp_min(0)

    def segments(self, ends: Tensor) -> Tensor:
        """By sample and slot, a number for each row's segment of attention. The empty slots are one more."""
        numbers = torch.bucketize(torch.arange(int(ends[-1])), ends, right=True)
        return self.filled(numbers, self.held).masked_fill(self.held[..., None] < 0, len(ends))

    def unpacked(self, rows: Tensor) -> Tensor:
        """From an activation in slots to the one that the model's Python saw. Every piece must be in a slot."""
        held = self.held.flatten()
        places = torch.zeros(self.pieces, dtype=torch.int64).index_put_(
            (held[held >= 0],), (held >= 0).nonzero()[:, 0]
        )
        rows = torch.unflatten(rows, 0, (len(held), -1))[places].flatten(0, 1)
        return rows if self.kept is None else rows[self.kept]


def assign_slots(
    pieces: int,
    reads: Sequence[tuple[Tensor, int]],
    orders: Iterable[tuple[Tensor, int]],
    segment_ends: Iterable[tuple[Tensor, int]],
    *,
    keeps_all: bool,
) -> Slots:
    """Each index comes with the number of rows that it picks from. `reads` are by sample and token, or -1.

    With `keeps_all`, the pieces that no token reads get slots too.
    """
    edges = torch.arange(pieces + 1)
    may_cut = torch.ones(pieces + 1, dtype=torch.bool)
    for index, rows in orders:
        if rows % pieces or len(index) % pieces or int(index.min()) < 0:
            raise NoSlotsError
        sources = index.view(pieces, -1) // (rows // pieces)
        may_cut[1:] &= sources.amax(1).cummax(0).values < edges[1:]
        may_cut[:-1] &= sources.amin(1).flip(0).cummin(0).values.flip(0) >= edges[:-1]
    for ends, rows in segment_ends:
        if rows % pieces or int(ends[0]) != 0 or int(ends[-1]) != rows:
            raise NoSlotsError
        may_cut &= torch.isin(edges * (rows // pieces), ends)
    read = torch.cat([index.div(rows // pieces, rounding_mode="floor") for index, rows in reads], 1)
    cuts, has_any = edges[may_cut], (read >= 0).any(1)
    first, last = read.masked_fill(read < 0, pieces).amin(1), read.amax(1)
    starts = cuts[torch.searchsorted(cuts, first, right=True) - 1] * has_any
    stops = cuts[torch.searchsorted(cuts, last + 1)] * has_any
    if keeps_all:
        takers = has_any.nonzero()[:, 0] if has_any.any() else torch.tensor([0])
        takers = takers[starts[takers].argsort(stable=True)]
        stops[takers] = stops[takers].maximum(torch.cat([starts[takers[1:]], edges[-1:]]))
        starts[takers[0]] = 0
    return Slots(pieces, starts, stops - starts)
