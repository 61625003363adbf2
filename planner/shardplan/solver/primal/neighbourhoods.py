"""Local improvement: solves small networks that hold the best choices so far and a few likely options more."""

import itertools
import math

import numpy as np

from shardplan.solver.dual.ascent import Ascent
from shardplan.solver.dual.oracle import MAX_ROUGH_NODES, Priced
from shardplan.solver.network import Network
from shardplan.solver.primal.branching import Tree
from shardplan.solver.problem import Ints, Mask
from shardplan.solver.ragged import owners

WORK_EACH = 0.5
"""The most work spent on the branches of one neighbourhood, at first."""
REGION_ENTRIES, REGION_TABLE = 600_000, 1 << 14
KINDS = ("regret", "region", "mixture", "useful", "mixture", "region", "useful")
LARGE_KINDS = ("regret", "regret", "region", "regret", "useful")
"""For a network too large to eliminate, of which a region is only a small part."""
RECENT = 4
"""An option counts as useful for this many neighbourhoods."""


class Neighbourhoods:
    """Cycles through four kinds of neighbourhood, each of which adds options to a known choice.

    - regret: those of the mixture, and those of least regret anywhere.
    - region: all options in one region of the best choice.
    - mixture: the same around a choice in the mixture, which may lead to another regime.
    - useful: those that the last few found useful, so that one region can spend the memory that another frees.
    """

    def __init__(self, ascent: Ascent) -> None:
        self._ascent, self._rng = ascent, np.random.default_rng(0)
        self._count, self._extras = 0, itertools.cycle([250, 500, 1000, 2000, 4000])
        self._last_useful = np.full(ascent.standing.root.options, -RECENT - 1)

    def search(self, latest: Priced, work: float) -> None:
        standing = self._ascent.standing
        until = standing.work + work
        while True:
            self._solve(latest, self._next(latest), min(work, WORK_EACH * (1 + self._count / 20)))
            self._count += 1
            if standing.settled or standing.spent(until):
                return

    def _known(self) -> list[Ints]:
        """The best choice, and those in the master's mixture."""
        best, master = self._ascent.standing.best.choice, self._ascent.master
        return [*([np.array(best)] if best else []), *(master.originals() if master else [])]

    def _next(self, latest: Priced) -> Mask:
        network, rng, known = latest.network, self._rng, self._known()
        owner = owners(network.sizes)
        parents = [np.where(local < 0, latest.choice, local) for local in map(network.local, known)]
        kinds = KINDS if latest.point.oracle.elimination else LARGE_KINDS
        kind = kinds[self._count % len(kinds)] if self._ascent.standing.best.choice else "regret"
        if kind in ("region", "mixture"):
            centre = 0 if kind == "region" else rng.integers(min(1, len(parents) - 1), len(parents))
            return _spanned(network, [parents[centre]]) | _freed(network, rng)[owner]
        if kind == "useful":
            stale = self._last_useful[network.member_originals] < self._count - RECENT
            useful: Mask = np.bincount(network.member_options[stale], minlength=network.options) == 0
            near = _ranks(network, rng) + len(owner) * (np.bincount(owner, useful) < 2)
            useful &= (near.argsort().argsort() < MAX_ROUGH_NODES - 1)[owner]
            return _spanned(network, parents[:1]) | useful
        kept = _spanned(network, [*parents, latest.choice])
        undecided = network.counts(kept) > 1
        free = undecided | (_ranks(network, rng) < MAX_ROUGH_NODES - 1 - undecided.sum())
        others = np.flatnonzero(free[owner] & ~kept)
        kept[others[latest.regrets[others].argsort(kind="stable")[: next(self._extras)]]] = True
        return kept

    def _solve(self, latest: Priced, kept: Mask, work: float) -> None:
        standing, network = self._ascent.standing, latest.network
        point = latest.point.restricted(kept)
        standing.work += 2e-8 * len(network.amounts)
        inner = Ascent(standing, point.network, min(standing.best.gap, 0.02) / 20)
        _teach(inner, point.network, self._known())
        top = inner.climb(point, inner.gap / 2 + 1e-6, work / 2)
        found = inner.master.originals() if inner.master else []
        Tree(inner, top.point, top.bound).grow(work)
        if inner.master:
            self._last_useful[inner.master.options()] = self._count
        _teach(self._ascent, network, [*found, *self._known()[:1]])


def _teach(ascent: Ascent, network: Network, originals: list[Ints]) -> None:
    for choice in map(network.local, originals):
        if (choice >= 0).all():
            ascent.learn(network, choice)


def _spanned(network: Network, parents: list[Ints]) -> Mask:
    """The options of as many parents as leave few enough nodes undecided."""
    kept, undecided = np.zeros(network.options, bool), np.zeros(len(network.sizes), bool)
    for parent in parents:
        if (wider := undecided | (parent != parents[0])).sum() < MAX_ROUGH_NODES:
            kept[parent + network.option_starts[:-1]], undecided = True, wider
    return kept


def _freed(network: Network, rng: np.random.Generator) -> Mask:
    """A region, less the busy nodes that would keep it from being eliminated exactly."""
    ranks, count = _ranks(network, rng), len(network.sizes)
    entries = np.bincount(ranks[network.pairs].max(axis=1), network.sizes[network.pairs].prod(axis=1), count)
    size = min(int(entries.cumsum().searchsorted(REGION_ENTRIES)) + 2, MAX_ROUGH_NODES // 2)
    free: Mask = ranks < size * rng.uniform(0.5, 1.5)
    around: dict[int, set[int]] = {node: set() for node in np.flatnonzero(free).tolist()}
    for first, second in network.pairs[free[network.pairs].all(axis=1)].tolist():
        around[first] |= {second} - {first}
        around[second] |= {first} - {second}
    sizes, weights, waiting = network.sizes.tolist(), rng.exponential(size=count).tolist(), list(around)
    while around:
        if not waiting:
            node = max(around, key=lambda node: weights[node] * len(around[node]) ** 2)
            free[node] = False
        elif (node := waiting.pop()) not in around or (
            len(around[node]) > 2
            and math.prod(sizes[other] for other in (node, *around[node])) > REGION_TABLE
        ):
            continue
        neighbours = around.pop(node)
        for other in neighbours:
            around[other] = (around[other] | neighbours if free[node] else around[other]) - {node, other}
        waiting += sorted(neighbours)
    return free


def _ranks(network: Network, rng: np.random.Generator) -> Ints:
    """Each node's place by distance from a random one. Ways through busy nodes are long, since hubs lead everywhere."""
    count, (first, second) = len(network.sizes), network.pairs.T
    degrees = np.bincount(network.pairs.ravel(), minlength=count)
    lengths = (degrees[first] + degrees[second]) * rng.uniform(0.5, 1.5, len(first))
    start = rng.integers(count)
    distances = np.full(count, np.inf)
    distances[start] = 0
    for _ in range(64):
        np.minimum.at(distances, first, distances[second] + lengths)
        np.minimum.at(distances, second, distances[first] + lengths)
    return np.lexsort(((np.arange(count) - start) % count, distances)).argsort()
