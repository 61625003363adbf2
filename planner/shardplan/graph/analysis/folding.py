"""Finds the repeated blocks of a model by structure, so that each is solved once."""

from collections.abc import Hashable, Sequence

import numpy as np

MAX_PERIODS = 64


def find_folds(items: Sequence[Hashable], weighted: Sequence[bool], crossing: Sequence[int]) -> list[range]:
    """Disjoint runs of equal blocks, each as the starts of its blocks. The run that saves most is taken first.

    Only blocks with a `weighted` item fold. Where a run could begin at several items, it begins where
    `crossing`, the number of tensors alive before each item, is least.
    """
    codes: dict[Hashable, int] = {}
    tokens = np.array([codes.setdefault(item, len(codes)) for item in items], dtype=np.int64)
    folds: list[range] = []
    ranges = [(0, len(tokens))]
    while ranges:
        low, high = ranges.pop()
        runs = [_longest_run(tokens, low, high, period) for period in _periods(tokens, weighted, low, high)]
        runs = [(a, b, size) for a, b, size in runs if b - a >= 2 * size and any(weighted[a : a + size])]
        if not runs:
            continue
        first, last, period = max(runs, key=lambda run: (((run[1] - run[0]) // run[2] - 1) * run[2], -run[2]))
        count = (last - first) // period
        start = min(range(first, last - count * period + 1), key=lambda index: crossing[index])
        folds.append(range(start, start + count * period, period))
        ranges += [(low, start), (folds[-1].stop, high)]
    return sorted(folds, key=lambda fold: fold.start)


def _periods(tokens: np.ndarray, weighted: Sequence[bool], low: int, high: int) -> list[int]:
    """The commonest distances from a weighted item to its next few equals."""
    places: dict[int, list[int]] = {}
    for index in range(low, high):
        if weighted[index]:
            places.setdefault(int(tokens[index]), []).append(index)
    gaps = [
        np.subtract(at[skip:], at[:-skip]) for at in places.values() for skip in range(1, min(len(at), 33))
    ]
    if not gaps:
        return []
    periods, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return [int(period) for period in periods[np.argsort(-counts, kind="stable")[:MAX_PERIODS]]]


def _longest_run(tokens: np.ndarray, low: int, high: int, period: int) -> tuple[int, int, int]:
    equal = tokens[low : high - period] == tokens[low + period : high]
    edges = np.flatnonzero(np.diff(np.concatenate([[0], equal, [0]])))
    longest = int(np.argmax(edges[1::2] - edges[::2]))
    return low + int(edges[2 * longest]), low + int(edges[2 * longest + 1]) + period, period
