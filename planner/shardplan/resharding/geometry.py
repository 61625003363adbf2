"""Which indices each device holds. Costs and the runtime both rest on `shard_ranges`."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from shardplan.resharding.layout import Layout

Box = tuple[tuple[int, int], ...]


def shard_ranges(shape: Sequence[int], layout: Layout, mesh_shape: Sequence[int], rank: int) -> Box:
    """The `(start, stop)` that a rank holds in each dimension: `torch.chunk`, nested in axis order.

    Ten over two axes of 2 are 3, 2, 3, 2, not a flat chunk's 3, 3, 3, 1.
    """
    coords = coordinates(mesh_shape, rank)
    return tuple(
        _nested_chunk(size, ((mesh_shape[axis], coords[axis]) for axis in axes))
        for size, axes in zip(shape, layout.dims, strict=True)
    )


def _nested_chunk(size: int, cuts: Iterable[tuple[int, int]]) -> tuple[int, int]:
    start, stop = 0, size
    for parts, index in cuts:
        chunk = -((start - stop) // parts)
        start, stop = min(start + index * chunk, stop), min(start + (index + 1) * chunk, stop)
    return start, stop


def shard_shape(
    shape: Sequence[int], layout: Layout, mesh_shape: Sequence[int], rank: int
) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in shard_ranges(shape, layout, mesh_shape, rank))


def fullest_shape(shape: Sequence[int], layout: Layout, mesh_shape: Sequence[int]) -> tuple[int, ...]:
    """The largest shard, which is rank 0's."""
    return tuple(
        -(-size // math.prod(mesh_shape[axis] for axis in axes))
        for size, axes in zip(shape, layout.dims, strict=True)
    )


@lru_cache(maxsize=4096)
def chunk_sizes(size: int, parts: tuple[int, ...]) -> tuple[int, ...]:
    """The lengths of all the nested chunks of one dimension, in order."""
    if size % math.prod(parts) == 0:
        return (size // math.prod(parts),) * math.prod(parts)
    ranges = (_nested_chunk(size, [(parts[0], index)]) for index in range(parts[0]))
    return tuple(length for start, stop in ranges for length in chunk_sizes(stop - start, parts[1:]))


def coordinates(mesh_shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """A rank's place on each axis. Ranks fill the mesh in row-major order."""
    coords = []
    for size in reversed(mesh_shape):
        rank, index = divmod(rank, size)
        coords.append(index)
    return tuple(reversed(coords))
