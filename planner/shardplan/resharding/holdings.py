"""`shard_ranges` for all devices at once, as arrays, and the bytes that a step brings each of them."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.resharding.geometry import chunk_sizes
from shardplan.resharding.layout import Axes, Layout
from shardplan.resharding.shortest import Floats
from shardplan.resharding.steps import LOCAL_KINDS, Step


@lru_cache(maxsize=256)
def group_places(mesh_shape: tuple[int, ...], axes: Axes) -> NDArray[np.int64]:
    """Each rank's row-major index over `axes`, in the order given."""
    coords = np.indices(mesh_shape).reshape(len(mesh_shape), -1)
    places = np.zeros(math.prod(mesh_shape), np.int64)
    for axis in axes:
        places = places * mesh_shape[axis] + coords[axis]
    return places


@lru_cache(maxsize=256)
def dimension_ranges(size: int, axes: Axes, mesh_shape: tuple[int, ...]) -> Floats:
    """[start or stop, rank] of one dimension. Floats hold every allowed size exactly."""
    edges = np.cumsum((0, *chunk_sizes(size, tuple(mesh_shape[axis] for axis in axes))), dtype=np.float64)
    places = group_places(mesh_shape, axes)
    return np.stack([edges[places], edges[places + 1]])


def common_elements(
    shape: tuple[int, ...], one: Layout, other: Layout, mesh_shape: tuple[int, ...]
) -> Floats:
    """How many elements each rank holds under both layouts."""
    count = np.ones(math.prod(mesh_shape))
    for size, first, second in zip(shape, one.dims, other.dims, strict=True):
        if first or second:
            a, b = dimension_ranges(size, first, mesh_shape), dimension_ranges(size, second, mesh_shape)
            count *= np.maximum(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0.0)
        else:
            count *= size
    return count


def received_elements(
    shape: tuple[int, ...], before: Layout, step: Step, mesh_shape: tuple[int, ...]
) -> Floats:
    """How many elements each rank receives from others in one step."""
    if step.kind in LOCAL_KINDS:
        return np.zeros(math.prod(mesh_shape))
    held = common_elements(shape, step.layout, step.layout, mesh_shape)
    members = math.prod(mesh_shape[axis] for axis in step.axes)
    if step.kind == "reduce_scatter":
        return held * (members - 1)
    if step.kind == "all_reduce":
        # Each member reduces one flat chunk, then collects the others' chunks.
        chunk = np.ceil(held / members)
        own = np.clip(held - group_places(mesh_shape, step.axes) * chunk, 0.0, chunk)
        moved: Floats = own * (members - 1) + held - own
        return moved
    return held - common_elements(shape, before, step.layout, mesh_shape)
