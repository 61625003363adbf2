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
_SMALL_GRAPH = 80  # nodes; below this all pairs cost less than a few calls for single sources
_SWEEP_COST = 20  # Bellman-Ford's time for one edge and source, in cell updates of Floyd-Warshall


class ShortestPaths:
    """Searches edges that are sorted by `after`, and keeps what it has found.

    Of equally cheap paths it takes the one with the least total of `ties`, which are positive whole numbers.
    """

    def __init__(self, nodes: int, before: Indices, after: Indices, weights: Floats, ties: Floats) -> None:
        self._nodes, self._edges, self._ties = nodes, (before, after, weights), ties
        self._rows: dict[int, Floats] = {}
        self._later: dict[int, Floats] = {}
        self._trees: dict[int, list[int]] = {}

    def distances(self, sources: list[int]) -> Floats:
        """By source and node."""
        if missing := list(set(sources) - self._rows.keys()):
            nodes, edges = self._nodes, self._edges
            if nodes <= _SMALL_GRAPH or nodes**3 < _SWEEP_COST * len(missing) * len(self._ties):
                self._rows.update(enumerate(_floyd_warshall(nodes, *edges)))
            else:
                self._rows.update(zip(missing, _bellman_ford(nodes, *edges, missing), strict=True))
        return np.array([self._rows[source] for source in sources])

    def after_first_cost(self, targets: list[int]) -> Floats:
        """By target and node, the least that a cheapest path still costs after its first edge that is not free."""
        if missing := sorted(set(targets) - self._later.keys()):
            before, after, weights = self._edges
            order = np.argsort(before, kind="stable")
            before, after, weights = before[order], after[order], weights[order]
            left = _bellman_ford(self._nodes, after, before, weights, missing)
            rows, edges = np.nonzero(weights + left[:, after] <= left[:, before] * (1 + TIE))
            paid, starts, ends = weights[edges] > 0, (rows, before[edges]), (rows, after[edges])
            found, known = left.copy(), left[:0]
            while not np.array_equal(found, known):
                known = found.copy()
                np.minimum.at(found, starts, np.where(paid, left[ends], found[ends]))
            self._later.update(zip(missing, found, strict=True))
        return np.array([self._later[target] for target in targets])

    def path(self, source: int, target: int, *, alone: bool = False) -> list[int] | None:
        """The edges of the cheapest path; None if there is none. `alone` never searches from other sources."""
        if source not in self._trees:
            reach = _bellman_ford(self._nodes, *self._edges, [source]) if alone else self.distances([source])
            self._trees[source] = self._last_edges(source, reach[0]).tolist()
        tree, before, edges = self._trees[source], self._edges[0], []
        while target != source:
            if tree[target] < 0:
                return None
            edges.append(tree[target])
            target = int(before[tree[target]])
        return edges[::-1]

    def _last_edges(self, source: int, reach: Floats) -> Indices:
        """For each node, the last edge of its path from the source; -1 if it has none."""
        before, after, weights = self._edges
        offers = reach[before] + weights
        tight = np.flatnonzero((offers <= reach[after] * (1 + TIE)) & (offers < np.inf))
        before, after, ties = before[tight], after[tight], self._ties[tight]
        effort = _bellman_ford(self._nodes, before, after, ties, [source])[0]
        chosen = np.flatnonzero(effort[before] + ties == effort[after])[::-1]
        edges = np.full(self._nodes, -1)
        edges[after[chosen]] = tight[chosen]
        return edges


def _bellman_ford(nodes: int, before: Indices, after: Indices, weights: Floats, sources: list[int]) -> Floats:
    """Distances by source and node. `after` is sorted. Paths have few steps, so it ends in a few rounds."""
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


def _floyd_warshall(nodes: int, before: Indices, after: Indices, weights: Floats) -> Floats:
    """All distances: quicker than Bellman-Ford on a small graph or from most of its nodes."""
    found = np.full((nodes, nodes), np.inf)
    np.minimum.at(found.reshape(-1), before * nodes + after, weights)
    np.fill_diagonal(found, 0.0)
    through = np.empty_like(found)
    for node in range(nodes):
        np.add(found[:, node, None], found[node], out=through)
        np.minimum(found, through, out=found)
    return found
