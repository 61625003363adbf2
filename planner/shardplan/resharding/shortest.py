"""Shortest paths over edge arrays, many sources at once.

The edges stay while their weights change with every tensor. networkx would need a new graph each time, and took 45
times as long for one source among 176 layouts.
"""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

TIE = 1e-9  # costs this close, relatively, differ only by rounding
_BLOCK_ELEMENTS = 2**17  # sources × edges relaxed at once; small enough to stay in the cache


def distances(nodes: int, before: Indices, after: Indices, weights: Floats, sources: Indices) -> Floats:
    """Bellman-Ford, [source, node]. `after` is sorted. Paths have few steps, so it ends in a few rounds."""
    found = np.full((len(sources), nodes), np.inf)
    found[np.arange(len(sources)), sources] = 0.0
    if not len(after):
        return found
    starts = np.flatnonzero(np.concatenate(([True], after[1:] != after[:-1])))
    reached = after[starts]
    block = max(1, _BLOCK_ELEMENTS // len(after))
    for first in range(0, len(sources), block):
        rows = found[first : first + block]
        while True:
            offers = rows.take(before, axis=1)
            offers += weights
            best = np.minimum.reduceat(offers, starts, axis=1)
            known = rows.take(reached, axis=1)
            if not (best < known * (1 - TIE / 1000)).any():
                break
            rows[:, reached] = np.minimum(best, known)
    return found


def all_distances(nodes: int, before: Indices, after: Indices, weights: Floats) -> Floats:
    """Floyd-Warshall, [source, node]: quicker than `distances` on a small graph or from most of its nodes."""
    found = np.full((nodes, nodes), np.inf)
    np.minimum.at(found.reshape(-1), before * nodes + after, weights)
    np.fill_diagonal(found, 0.0)
    through = np.empty_like(found)
    for node in range(nodes):
        np.add(found[:, node, None], found[node], out=through)
        np.minimum(found, through, out=found)
    return found


def after_first_cost(
    nodes: int, before: Indices, after: Indices, weights: Floats, targets: list[int]
) -> Floats:
    """[target, node]: the least that a cheapest path still costs after its first edge that is not free."""
    order = np.argsort(before, kind="stable")
    before, after, weights = before[order], after[order], weights[order]
    left = distances(nodes, after, before, weights, np.array(targets))
    rows, edges = np.nonzero(weights + left[:, after] <= left[:, before] * (1 + TIE))
    paid, starts, ends = weights[edges] > 0, (rows, before[edges]), (rows, after[edges])
    found = left.copy()
    while True:
        known = found.copy()
        np.minimum.at(found, starts, np.where(paid, left[ends], found[ends]))
        if np.array_equal(found, known):
            return found


def last_edges(
    before: Indices, after: Indices, weights: Floats, ties: Floats, source: int, reach: Floats
) -> list[int]:
    """For each node, the last edge of its cheapest path with the least total of `ties`; -1 if it has none.

    `reach` is the source's row of `distances`. Ties are positive whole numbers.
    """
    offers = reach[before] + weights
    tight = np.flatnonzero((offers <= reach[after] * (1 + TIE)) & (offers < np.inf))
    before, after, ties = before[tight], after[tight], ties[tight]
    effort = distances(len(reach), before, after, ties, np.array([source]))[0]
    chosen = np.flatnonzero(effort[before] + ties == effort[after])[::-1]
    edges = np.full(len(reach), -1)
    edges[after[chosen]] = tight[chosen]
    found: list[int] = edges.tolist()
    return found


def edges_to(target: int, source: int, tree: list[int], before: Indices) -> list[int] | None:
    """The edges of the path in `tree`, which is the source's `last_edges`; None if there is no path."""
    edges = []
    while target != source:
        if tree[target] < 0:
            return None
        edges.append(tree[target])
        target = int(before[tree[target]])
    return edges[::-1]
