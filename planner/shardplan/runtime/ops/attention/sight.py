"""Which keys the queries of one call see, in numbers on the host."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from shardplan.compat.dispatch import FakeTensor
from shardplan.compat.tensors import version_of

Spans = list[tuple[int, int]]
"""The positions of the queries among the keys, as runs with a start and a length."""

_COPIES: WeakKeyDictionary[UntypedStorage, tuple[Any, NDArray[Any]]] = WeakKeyDictionary()


def on_host(numbers: Tensor) -> NDArray[Any]:
    """Returns a tensor's values. The host waits for a GPU once, however many layers read them."""
    if numbers.is_cpu or numbers.is_inference():
        return numbers.numpy(force=True)
    storage = numbers.untyped_storage()
    key = numbers.shape, numbers.stride(), numbers.storage_offset(), version_of(numbers)
    if storage not in _COPIES or _COPIES[storage][0] != key:
        _COPIES[storage] = key, numbers.numpy(force=True)
    return _COPIES[storage][1]


@dataclass(frozen=True, slots=True)
class Sight:
    length: int
    """Of the sequence's keys."""
    is_causal: bool
    window: int | None
    """None if it hides nothing."""
    bounds: tuple[tuple[int, ...], ...] | None
    """Where segments begin and end: for each sample, or once if all are alike. None if each is one segment."""

    @staticmethod
    def of(length: int, is_causal: bool, window: int | None, segments: Tensor | None) -> "Sight":
        """Fake segments, as in a dry run, are one for each sample, which takes the most memory."""
        bounds: tuple[tuple[int, ...], ...] | None = None
        if isinstance(segments, FakeTensor):
            bounds = ((0, length),)
        elif segments is not None:
            found = [(0, *(np.flatnonzero(np.diff(row)) + 1).tolist(), length) for row in on_host(segments)]
            if any(len(each) > 2 for each in found):
                bounds = tuple(found[:1] if len(set(found)) == 1 else found)
        return Sight(length, is_causal, window if window and window < length else None, bounds)

    def groups(self, samples: int) -> list[range]:
        """Returns the runs of samples that have the same segments."""
        apart = self.bounds is not None and len(self.bounds) > 1
        return [range(sample, sample + 1) for sample in range(samples)] if apart else [range(samples)]

    def pieces(self, sample: int, rows: range, keys: range) -> Iterator[tuple[range, range]]:
        """Yields, for each segment, those of these queries that lie in it and those of these keys that they see."""
        pieces = [(rows, keys)]
        if self.bounds is not None:
            bounds = self.bounds[sample]
            near = bounds[bisect_right(bounds, rows.start) - 1 : bisect_left(bounds, rows.stop) + 1]
            pieces = [(_clipped(rows, *segment), _clipped(keys, *segment)) for segment in pairwise(near)]
        for own, candidates in pieces:
            if seen := self.keys_for(own, candidates):
                yield own, seen

    def keys_for(self, rows: range, keys: range) -> range:
        """Returns those of the keys that the causal mask and the window show to any of the rows."""
        stop = rows.stop if self.is_causal else rows.stop + self.window - 1 if self.window else keys.stop
        return _clipped(keys, rows.start - self.window + 1 if self.window else keys.start, stop)


def _clipped(positions: range, start: int, stop: int) -> range:
    return range(max(positions.start, start), min(positions.stop, stop))
