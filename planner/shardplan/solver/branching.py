"""Closes the gap that prices leave, by splitting a node's options and pricing each side afresh.

The best mixture usually blends two regimes, such as a fast one that does not fit and a lean one. Prices tilted
towards either show which options belong to which, so near-equal options stay together and few splits suffice.
"""

import heapq
import itertools
import math
import time

import numpy as np

from shardplan.solver.master import admissible
from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Mask
from shardplan.solver.relaxation import Ascent, Priced

TILT = 0.5
"""The most that a price changes, as a logarithm."""
REBUILD_ENTRIES = 10_000
"""A network this large is built anew once most of it is barred."""


def branch_and_bound(ascent: Ascent, network: Network, prices: Floats, floor: float, branches: int) -> float:
    """A lower bound, after at most this many branches, lowest bound first."""
    serial = itertools.count(0, -1)
    queue, closed = [(floor, next(serial), network, prices)], math.inf
    for _ in range(branches):
        if not queue or queue[0][0] >= ascent.wanted or time.monotonic() > ascent.deadline:
            break
        floor, _, network, prices = heapq.heappop(queue)
        top = ascent.climb(_compact(network), prices, ascent.gap / 4)
        if max(floor, top.bound) >= ascent.wanted:
            closed = min(closed, max(floor, top.bound))
            continue
        network, tilted = top.network, _tilted(ascent, top)
        starts = network.option_starts[:-1]
        bounds = np.max([each.bound + each.regrets[: network.options] for each in (top, *tilted)], axis=0)
        kept = bounds < ascent.wanted
        closed = min(closed, bounds[~kept].min(initial=math.inf))
        if not np.logical_or.reduceat(kept, starts).all():
            continue
        if kept.sum() == len(starts):
            closed = min(closed, ascent.offer(network, np.flatnonzero(kept) - starts))
            continue
        for side in _split(top, tilted, kept):
            least = np.minimum.reduceat(np.where(side, bounds, np.inf), starts).max()
            heapq.heappush(queue, (max(floor, least), next(serial), network.only(side), top.prices))
    return float(min(closed, queue[0][0]) if queue else closed)


def _compact(network: Network) -> Network:
    if len(network.amounts) < REBUILD_ENTRIES:
        return network
    kept = np.ones(network.options, bool)
    kept[network.barred] = False
    sizes = np.add.reduceat(kept, network.option_starts[:-1], dtype=np.int64)
    return (
        network.restricted(kept)
        if sizes[network.pairs].prod(axis=1).sum() < len(network.amounts) / 2
        else network
    )


def _tilted(ascent: Ascent, top: Priced) -> list[Priced]:
    """The network at prices that favour one end of the mixture, and the other."""
    if ascent.master is None or len(weights := (mixture := ascent.master.mixture())[0]) < 2:
        return []
    offsets = (mixture[2] - weights @ mixture[2]) / ascent.master.scales * (top.prices > 0)
    direction = offsets[np.argmax(weights * (offsets**2).sum(axis=1))]
    direction *= TILT / max(np.abs(direction).max(), 1e-300)
    tilted = [
        Priced(top.network, admissible(top.network.problem, top.prices * np.exp(sign * direction)))
        for sign in (1, -1)
    ]
    for priced in tilted:
        ascent.offer(top.network, priced.choice)
    return tilted


def _split(top: Priced, tilted: list[Priced], kept: Mask) -> tuple[Mask, Mask]:
    """At the node where keeping either side hurts the other regime most; failing that, at the busiest."""
    network = top.network
    starts, scores = network.option_starts[:-1], np.full(len(network.sizes), -1.0)
    if tilted:
        first, second = (priced.regrets[: network.options] for priced in tilted)
        side = first < second
        harms = [
            np.minimum.reduceat(np.where(mask & kept, regrets, np.inf), starts)
            for mask, regrets in ((side, second), (~side, first))
        ]
        both = np.isfinite(harms[0] + harms[1])
        scores[both] = np.sqrt(harms[0][both]) * np.sqrt(harms[1][both])
    node = int(scores.argmax())
    if scores[node] <= 1e-12 * abs(top.bound):
        counts = np.add.reduceat(kept, starts, dtype=np.int64)
        links = network.pairs[(counts[network.pairs] > 1).all(axis=1)]
        node = int(((1 + np.bincount(links.ravel(), minlength=len(starts))) * (counts > 1)).argmax())
        ranked = np.flatnonzero(kept[starts[node] : starts[node] + network.sizes[node]]) + starts[node]
        side = np.zeros(network.options, bool)
        side[ranked[top.regrets[ranked].argsort(kind="stable")[: len(ranked) // 2]]] = True
    elsewhere = np.ones(network.options, bool)
    elsewhere[starts[node] : starts[node] + network.sizes[node]] = False
    return kept & (elsewhere | ~side), kept & (elsewhere | side)
