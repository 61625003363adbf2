"""The set of layouts that a search may pass through."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from shardplan.resharding.layout import Axes, Dims, Layout, Pending, normal_pending

MAX_LAYOUTS = 2500


class Universe(NamedTuple):
    rank: int
    homes: tuple[Axes, ...]  # for each mesh axis, the tensor dimensions that it may split
    pendings: tuple[Pending, ...]
    anchor: Dims = ()  # for each dimension, the outermost axes, which never move

    def layouts(self) -> tuple[Layout, ...]:
        found, anchor = [], self.anchor or ((),) * self.rank
        for pending in self.pendings:
            taken = {axis for _, axes in pending for axis in axes}
            choices: list[Dims] = [anchor]
            for axis, homes in enumerate(self.homes):
                if axis not in taken:
                    choices += [
                        (*dims[:dim], (*dims[dim][:place], axis, *dims[dim][place:]), *dims[dim + 1 :])
                        for dims in choices
                        for dim in homes
                        for place in range(len(anchor[dim]), len(dims[dim]) + 1)
                    ]
            found += [Layout(dims, pending) for dims in choices]
        return tuple(found)


def all_layouts(rank: int, axes: int, kinds: Iterable[str] = ()) -> tuple[Layout, ...]:
    """Every layout of a tensor with `rank` dimensions that has at most one of `kinds` pending."""
    pendings = pendings_near(tuple(((kind, (0,)),) for kind in kinds), axes)
    return Universe(rank, (tuple(range(rank)),) * axes, pendings).layouts()


@lru_cache(maxsize=1024)
def pendings_near(ends: tuple[Pending, ...], axes: int) -> tuple[Pending, ...]:
    """What can be pending between these ends: a tail of one, under its next kind on any free axes.

    With nothing pending at either end nothing is on the way: values are only copied, never padded and summed.
    """
    found: set[Pending] = {()}
    for pending in ends:
        for n, (kind, _) in enumerate(pending):
            tail = pending[n + 1 :]
            free = [axis for axis in range(axes) if all(axis not in taken for _, taken in tail)]
            for count in range(1, len(free) + 1):
                found.update(normal_pending(((kind, c), *tail)) for c in itertools.combinations(free, count))
    return tuple(sorted(found))


def sums(axes: int) -> tuple[Pending, ...]:
    """Nothing pending, or a sum on any axes."""
    return pendings_near(((("sum", (0,)),),), axes)


@lru_cache(maxsize=1024)
def whole_universe(
    rank: int, axes: int, pendings: tuple[Pending, ...], limit: int = MAX_LAYOUTS
) -> Universe | None:
    """Every layout with one of `pendings`, or None if they are more than `limit`."""
    count = 0
    for pending in pendings:
        free = axes - sum(len(taken) for _, taken in pending)
        count += sum(math.comb(free, used) * math.prod(range(rank, rank + used)) for used in range(free + 1))
    return Universe(rank, (tuple(range(rank)),) * axes, pendings) if count <= limit else None


@lru_cache(maxsize=1 << 14)
def anchored_universe(layout: Layout, staying: Axes, axes: int) -> Universe | None:
    """The layouts, with at most a sum pending, in which `staying` split just as they do in this one.

    None unless each of those axes splits a dimension before any other axis does.
    """
    anchor = tuple(tuple(itertools.takewhile(staying.__contains__, dim)) for dim in layout.dims)
    if not staying or sum(map(len, anchor)) < len(staying):
        return None
    return _around(anchor, axes)


@lru_cache(maxsize=1024)
def _around(anchor: Dims, axes: int) -> Universe:
    rank, staying = len(anchor), {axis for dim in anchor for axis in dim}
    homes = tuple(() if axis in staying else tuple(range(rank)) for axis in range(axes))
    return Universe(rank, homes, tuple(p for p in sums(axes) if not p or staying.isdisjoint(p[0][1])), anchor)


def narrow_universe(
    shape: tuple[int, ...], axes: int, pendings: tuple[Pending, ...], ends: Iterable[Layout]
) -> Universe:
    """For too many layouts: an axis splits only what it splits at either end, or the longest dimension."""
    homes = [{shape.index(max(shape))} for _ in range(axes)]
    for layout in ends:
        for dim, splitting in enumerate(layout.dims):
            for axis in splitting:
                homes[axis].add(dim)
    return Universe(len(shape), tuple(tuple(sorted(dims)) for dims in homes), pendings)
