"""Closes the gap that prices leave, by splitting a node's options and pricing each side afresh.

The best mixture usually blends two regimes, such as a fast one that does not fit and a lean one. Prices tilted
towards either show which options belong to which, so near-equal options stay together and few splits suffice.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from shardplan.solver.dual.ascent import Ascent
from shardplan.solver.dual.master import admissible
from shardplan.solver.dual.oracle import Priced, PricePoint
from shardplan.solver.problem import Floats, Mask

TILT = 0.5
"""The most that a price changes, as a logarithm."""
REBUILD_WORK = 2e-3
"""A network that takes this long to price is built anew once most of it is barred."""
WAITING_NUMBERS = 1 << 26
"""About the most numbers that waiting branches may hold, if each has a network of its own."""


@dataclass(frozen=True, order=True, slots=True)
class _Branch:
    bound: float
    serial: int
    point: PricePoint = field(compare=False)


class Tree:
    """Half of its work goes to the lowest bound, and half to dives, which find choices."""

    def __init__(self, ascent: Ascent, point: PricePoint, bound: float) -> None:
        self._ascent, self._serials = ascent, itertools.count(0, -1)
        self._queue = [_Branch(bound, next(self._serials), point)]
        self._dive: list[_Branch] = []
        self._closed, self._credit = math.inf, 0.0
        held = point.network.amounts.size + 4 * len(point.network.origin.options)
        self._most_waiting = min(max(WAITING_NUMBERS // held, 30), 2000)

    @property
    def bound(self) -> float:
        return min([self._closed, *(branch.bound for branch in (*self._queue[:1], *self._dive))])

    @property
    def finished(self) -> bool:
        return all(branch.bound >= self._ascent.wanted for branch in (*self._queue[:1], *self._dive))

    def grow(self, work: float, *, whole: bool = False) -> None:
        standing = self._ascent.standing
        until = standing.work + work
        while not self.finished and not standing.spent(until):
            diving, before = bool(self._dive), standing.work
            children = self._children(self._dive.pop() if diving else self._next())
            self._credit += (standing.work - before) * (-1 if diving else 1)
            if children and (diving or self._credit >= 0):
                children, self._dive = self._dive, children
            for child in children:
                heapq.heappush(self._queue, child)
            if whole:
                standing.prove(self.bound)

    def _next(self) -> _Branch:
        """The lowest; but once many wait, the newest, which keeps their number and memory from growing."""
        if len(self._queue) <= self._most_waiting:
            return heapq.heappop(self._queue)
        newest = self._queue.pop(min(range(len(self._queue)), key=lambda place: self._queue[place].serial))
        heapq.heapify(self._queue)
        return newest

    def _children(self, branch: _Branch) -> list[_Branch]:
        """The more promising one last."""
        ascent, bound = self._ascent, branch.bound
        if bound < ascent.wanted:
            point = _compact(branch.point)
            top = ascent.climb(point, max(ascent.gap / 4, 1e-5), 30 * point.oracle.work)
            bound = max(bound, top.bound)
        if bound >= ascent.wanted:
            self._closed = min(self._closed, bound)
            return []
        network, tilted = top.network, _tilted(ascent, top)
        starts = network.option_starts[:-1]
        bounds = np.max([each.bound + each.regrets for each in (top, *tilted)], axis=0)
        ascent.standing.work += top.point.oracle.work * (1 + len(tilted))
        kept = bounds < ascent.wanted
        self._closed = min(self._closed, bounds[~kept].min(initial=math.inf))
        if not network.counts(kept).all():
            return []
        if kept.sum() == len(starts):
            ascent.learn(network, choice := np.flatnonzero(kept) - starts)
            self._closed = min(self._closed, network.cost(choice))
            return []
        sides = _split(top, tilted, kept)
        if ascent.master and (heaviest := ascent.master.originals()[:1]):
            options = np.maximum(network.local(heaviest[0]), 0) + starts
            sides.sort(key=lambda side: side[options].sum())
        children = []
        for side in sides:
            least = np.minimum.reduceat(np.where(side, bounds, np.inf), starts).max()
            point = top.point.without_momentum(network=network.only(side))
            children.append(_Branch(max(bound, least), next(self._serials), point))
        return children


def _compact(point: PricePoint) -> PricePoint:
    network, kept = point.network, point.network.open
    if point.oracle.work < REBUILD_WORK or network.entries_with(kept) > len(network.amounts) / 2:
        return point
    return point.restricted(kept)


def _tilted(ascent: Ascent, top: Priced) -> list[Priced]:
    """The network at prices that favour one end of the mixture, and the other."""
    if ascent.master is None or (direction := ascent.master.spread()) is None:
        return []
    direction = direction * (top.prices > 0)
    direction *= TILT / max(np.abs(direction).max(), 1e-300)
    tilts: list[Floats] = [admissible(top.network, top.prices * np.exp(sign * direction)) for sign in (1, -1)]
    tilted = [ascent.price(top.point.without_momentum(prices=prices), [top.choice]) for prices in tilts]
    for priced in tilted:
        if priced.bound < math.inf:
            ascent.learn(top.network, priced.choice)
    return tilted


def _split(top: Priced, tilted: list[Priced], kept: Mask) -> list[Mask]:
    """At the node where keeping either side hurts the other regime most.

    Failing that, at a node that the mixture or the messages leave open, or else at the busiest.
    """
    network = top.network
    starts, scores = network.option_starts[:-1], np.zeros(len(network.sizes))
    if tilted:
        first, second = (priced.regrets for priced in tilted)
        side = first < second
        harms = [
            np.minimum.reduceat(np.where(mask & kept, regrets, np.inf), starts).clip(0)
            for mask, regrets in ((side, second), (~side, first))
        ]
        both = np.isfinite(harms[0] + harms[1])
        scores[both] = np.sqrt(harms[0][both]) * np.sqrt(harms[1][both])
    node, tiny = int(scores.argmax()), 1e-9 * abs(top.bound)
    if scores[node] <= tiny:
        counts = network.counts(kept)
        links = network.pairs[(counts[network.pairs] > 1).all(axis=1)]
        torn = network.counts(kept & (top.regrets <= 1e3 * tiny)) > 1
        degrees = 1 + np.bincount(links.ravel(), minlength=len(starts))
        node = int(((degrees + torn * len(links)) * (counts > 1)).argmax())
        ranked = np.flatnonzero(kept[starts[node] : starts[node] + network.sizes[node]]) + starts[node]
        ranked = ranked[top.regrets[ranked].argsort(kind="stable")]
        side = np.zeros(network.options, bool)
        side[ranked[::2] if torn[node] else ranked[: len(ranked) // 2]] = True
    elsewhere = np.ones(network.options, bool)
    elsewhere[starts[node] : starts[node] + network.sizes[node]] = False
    return [kept & (elsewhere | ~side), kept & (elsewhere | side)]
