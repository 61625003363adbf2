"""Finds the options that another option of their node beats, whatever the neighbours choose."""

import time

import numpy as np

from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints, Mask
from shardplan.solver.ragged import alike, ranges, starts_of

CHUNK = 1 << 17
MAX_WORK, MAX_TOTAL_WORK = 1 << 24, 1 << 29
"""The most comparisons spent on one node, and on all. The cheapest nodes go first."""


def undominated(network: Network, deadline: float) -> Mask:
    """An option goes if one that stays is no worse in any row, nor in any member's usage."""
    sizes, rows, count = network.sizes, network.rows, len(network.sizes)
    ends, others = network.pairs.ravel(), network.pairs[:, ::-1].ravel()
    work = sizes**2 * rows * (1 + np.bincount(ends, sizes[others], count))
    ranked = np.sort(work)
    affordable = ranked[ranked.cumsum() <= MAX_TOTAL_WORK].max(initial=0)
    tried = (sizes > 1) & (work <= MAX_WORK) & ((work < affordable) | (work.sum() <= MAX_TOTAL_WORK))
    places = starts_of(sizes**2 * tried)
    # By node, option, other option and row: the most that taking the other can add.
    excess = np.zeros((places[-1], rows))

    def compare(nodes: Ints, firsts: Ints, step: int, width: int, stride: int) -> None:
        size = sizes[nodes[0]]
        grid = np.arange(width)[:, None, None] * stride + np.arange(size)[:, None] * step
        each = max(1, CHUNK // (size * size * rows))
        for start in range(0, len(nodes), each):
            tables = network.amounts.take(grid + firsts[start : start + each], axis=0)
            worst: Floats = np.full((size, *tables.shape[1:]), -np.inf)
            with np.errstate(invalid="ignore"):  # NaN where both are forbidden, which fmax skips
                for column in tables:
                    np.fmax(worst, column - column[:, None], out=worst)
                cells = np.arange(size * size)[:, None] + places[nodes[start : start + each]]
                np.add.at(excess.ravel(), (cells[..., None] * rows + np.arange(rows)).ravel(), worst.ravel())

    nodes, sides = np.flatnonzero(tried), np.flatnonzero(tried[ends])
    for group in alike(sizes[nodes]):
        compare(nodes[group], network.starts[nodes[group]], 1, 1, 0)
    for group in alike(sizes[ends[sides]], sizes[others[sides]], sides % 2):
        if time.monotonic() > deadline:
            return np.ones(network.options, bool)
        these = sides[group]
        size, width = int(sizes[ends[these[0]]]), int(sizes[others[these[0]]])
        step, stride = (1, size) if these[0] % 2 else (width, 1)
        compare(ends[these], network.edge_starts[these // 2], step, width, stride)

    beats: Mask = np.asarray((excess <= 0).all(axis=1))
    _compare_usages(network, tried, places, beats)
    kept = np.ones(network.options, bool)
    for group in alike(sizes[nodes]):
        these, size = nodes[group], int(sizes[nodes[group[0]]])
        table = beats[places[these, None] + np.arange(size * size)].reshape(-1, size, size)
        alive = np.ones((len(these), size), bool)
        for option in reversed(range(size)):  # one at a time, so that one of two equals stays
            alive[:, option] = False
            alive[:, option] = ~(table[:, option] & alive).any(axis=1)
        kept[ranges(network.starts[these], sizes[these])] = alive.ravel()
    return kept


def _compare_usages(network: Network, tried: Mask, places: Ints, beats: Mask) -> None:
    if network.timeline is None:
        return
    owner, (low, high) = network.origin.owner, network.timeline.intervals.T
    members = np.flatnonzero(tried[owner] & (low < high))
    for group in alike(network.sizes[owner[members]]):
        size = int(network.sizes[owner[members[group[0]]]])
        for these in np.array_split(members[group], 1 + len(group) * size * size // (8 * CHUNK)):
            usages = network.member_usages[network.member_starts[these, None] + np.arange(size)]
            cells = places[owner[these], None] + np.arange(size * size)
            beats[cells[(usages[:, None] > usages[:, :, None]).reshape(cells.shape)]] = False
