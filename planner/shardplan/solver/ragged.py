"""Lists of lists as one flat array and the start of each list, so that numpy treats them all at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.solver.problem import Ints


def starts_of(lengths: Ints) -> Ints:
    """Where each list starts, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def ranges(firsts: Ints | int, lengths: Ints) -> Ints:
    """`range(first, first + length)` for each list, end to end."""
    starts = starts_of(lengths)
    flat: Ints = (firsts - starts[:-1]).repeat(lengths)
    flat += np.arange(starts[-1])
    return flat


def owners(lengths: Ints) -> Ints:
    """For each element, the number of its list."""
    return np.arange(len(lengths)).repeat(lengths)


def argmins(values: NDArray[Any], starts: Ints) -> Ints:
    """The place of the first least element in each list. No list may be empty."""
    firsts = starts[:-1]
    least = (values == np.minimum.reduceat(values, firsts).repeat(starts[1:] - firsts)).nonzero()[0]
    places: Ints = least[least.searchsorted(firsts)] - firsts
    return places


def alike(*keys: Ints) -> Iterator[Ints]:
    """The indices that agree on every key, a group at a time."""
    order = np.lexsort(keys)
    if len(order):
        yield from np.split(order, np.flatnonzero(np.diff(np.stack(keys)[:, order]).any(axis=0)) + 1)
