"""What one rank sends to and receives from each member of its group, and the flat buffers that carry it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from shardplan.cluster import group_ranks
from shardplan.compat.dispatch import FakeTensor
from shardplan.resharding import Layout, Step, shard_ranges
from shardplan.resharding.exchange import senders
from shardplan.resharding.geometry import Box

Slices = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class Pieces:
    """One piece of a local tensor for each member of a group, in rank order."""

    shape: tuple[int, ...]
    slices: tuple[Slices, ...]
    counts: tuple[int, ...]
    in_place: bool  # the pieces, one after the other, are the tensor's own memory
    # For equal pieces: a view, and an order of its dimensions that puts the members first.
    tiling: tuple[tuple[int, ...], tuple[int, ...]] | None


@dataclass(frozen=True, slots=True)
class PieceRoutes:
    sent: Pieces
    received: Pieces
    place: int  # this rank's, in its group
    even: bool  # true or false on all ranks alike, so it may choose the collective


@lru_cache(maxsize=4096)
def routing(
    shape: tuple[int, ...], before: Layout, step: Step, mesh_shape: tuple[int, ...], rank: int
) -> PieceRoutes:
    """In every step, what goes from one rank to another is what the one has and the other needs."""
    groups = group_ranks(mesh_shape, step.axes)
    members = groups[(groups == rank).any(axis=1)][0]
    gives = takes = np.ones(len(members), bool)
    regular = step.kind not in ("permute", "exchange")
    if not regular:
        me = np.full_like(members, rank)
        gives = senders(before, step, mesh_shape, members, me) == me
        takes = senders(before, step, mesh_shape, me, members) == members
    even = regular and all(
        size % math.prod(mesh_shape[axis] for axis in axes) == 0
        for size, old, new in zip(shape, before.dims, step.layout.dims, strict=True)
        if old != new
        for axes in (old, new)
    )

    def pieces(mine: Layout, theirs: Layout, wanted: Sequence[bool]) -> Pieces:
        box = shard_ranges(shape, mine, mesh_shape, rank)
        local = tuple(stop - start for start, stop in box)
        slices, counts = [(slice(0, 0),) * len(box)] * len(members), [0] * len(members)
        for place in np.flatnonzero(wanted).tolist():
            slices[place] = slices_within(box, shard_ranges(shape, theirs, mesh_shape, int(members[place])))
            counts[place] = math.prod(s.stop - s.start for s in slices[place])
        tiling = _tiling(local, mine, theirs, step.axes, mesh_shape) if even else None
        return Pieces(local, tuple(slices), tuple(counts), _in_place(local, slices, counts), tiling)

    sent, received = pieces(before, step.layout, gives.tolist()), pieces(step.layout, before, takes.tolist())
    return PieceRoutes(sent, received, members.tolist().index(rank), even)


def slices_within(box: Box, other: Box) -> Slices:
    """Where the part that `box` shares with `other` lies in the tensor that holds `box`."""
    found = []
    for (start, stop), (low, high) in zip(box, other, strict=True):
        low, high = max(low, start), min(high, stop)
        found.append(slice(low - start, high - start) if low < high else slice(0, 0))
    return tuple(found)


def _in_place(shape: tuple[int, ...], slices: list[Slices], counts: list[int]) -> bool:
    row, offset = math.prod(shape[1:]), 0
    for piece, count in zip(slices, counts, strict=True):
        if count and shape and (piece[0].start * row, piece[0].stop * row) != (offset, offset + count):
            return False
        offset += count
    return offset == math.prod(shape)


def _tiling(
    shape: tuple[int, ...], mine: Layout, theirs: Layout, axes: tuple[int, ...], mesh_shape: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    view: list[int] = []
    position = {}
    for size, own, other in zip(shape, mine.dims, theirs.dims, strict=True):
        for axis in other[len(own) :]:
            position[axis] = len(view)
            view.append(mesh_shape[axis])
            size //= mesh_shape[axis]
        view.append(size)
    if len(position) < len(axes):  # Every member gets the whole tensor.
        return None
    first = [position[axis] for axis in sorted(axes)]
    return tuple(view), (*first, *(dim for dim in range(len(view)) if dim not in first))


def member_counts(pieces: Sequence[Pieces]) -> list[int]:
    """The elements for each member in a buffer that holds several tensors' pieces."""
    return [sum(counts) for counts in zip(*(one.counts for one in pieces), strict=True)]


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end; a view if there is one and it is contiguous."""
    return (
        tensors[0].contiguous().view(-1) if len(tensors) == 1 else torch.cat([t.reshape(-1) for t in tensors])
    )


def needs_buffer(pieces: Sequence[Pieces]) -> bool:
    """If not, `pack` and `unpack` share memory with what they are given."""
    return len(pieces) > 1 or not pieces[0].in_place


def pack(tensors: Sequence[Tensor], pieces: Sequence[Pieces], pitch: int = 0) -> Tensor:
    """A flat buffer: all the tensors' pieces for the first member, then for the second, and so on.

    With a `pitch`, each member's part is padded to that length.
    """
    if not needs_buffer(pieces):
        return flat(tensors)
    counts = member_counts(pieces)
    buffer = tensors[0].new_zeros(pitch * len(counts)) if pitch else tensors[0].new_empty(sum(counts))
    for piece, slot in _slots(tensors, pieces, buffer, pitch):
        slot.copy_(piece)
    return buffer


def unpack(buffer: Tensor, pieces: Sequence[Pieces], pitch: int = 0) -> list[Tensor]:
    if not needs_buffer(pieces):
        return [buffer.view(pieces[0].shape)]
    tensors = [buffer.new_empty(one.shape) for one in pieces]
    for piece, slot in _slots(tensors, pieces, buffer, pitch):
        piece.copy_(slot)
    return tensors


def _slots(
    tensors: Sequence[Tensor], pieces: Sequence[Pieces], buffer: Tensor, pitch: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of equal shape: a view of a tensor, and its place in the buffer."""
    if isinstance(buffer, FakeTensor):  # copies allocate nothing, and thousands of members make them slow
        return
    members, offset = len(pieces[0].counts), 0
    if all(one.tiling for one in pieces):
        rows = buffer.view(members, len(buffer) // members)
        for tensor, one in zip(tensors, pieces, strict=True):
            if one.tiling and (count := one.counts[0]):
                tiles = tensor.view(one.tiling[0]).permute(one.tiling[1])
                yield tiles, rows[:, offset : offset + count].view(tiles.shape)
                offset += count
        return
    for member in range(members):
        offset = member * pitch or offset
        for tensor, one in zip(tensors, pieces, strict=True):
            if count := one.counts[member]:
                piece = tensor[one.slices[member]]
                yield piece, buffer[offset : offset + count].view(piece.shape)
                offset += count
