"""Prices the clocks' rows and the limits, so that what is left is a plain sum that elimination minimises.

Any prices give a lower bound. The best come from a small linear program over the choices found so far.
"""

import math
import time
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from shardplan.solver.elimination import Elimination
from shardplan.solver.master import Master, admissible
from shardplan.solver.network import Network
from shardplan.solver.ordering import Ordering
from shardplan.solver.problem import Floats, Ints, Problem, Solution

MAX_ROUNDS = 60
CLOSE_ENOUGH = 1e-4


@lru_cache(maxsize=48)
def _elimination(sizes: bytes, pairs: bytes) -> Elimination:
    counts, links = np.frombuffer(sizes, np.int64), np.frombuffer(pairs, np.int64).reshape(-1, 2)
    budget = max(1 << 18, min(int(counts.max()) ** 3, 1 << 26))
    return Elimination(Ordering(counts.tolist(), links.tolist(), budget))


class Priced:
    """A network at one set of prices."""

    def __init__(self, network: Network, prices: Floats) -> None:
        self.network, self.prices = network, prices
        self._elimination = _elimination(network.sizes.tobytes(), network.pairs.tobytes())
        self._values = self._elimination.forward(network.priced(prices))
        self.bound = self._elimination.least(self._values) - float(prices @ network.limits)

    @cached_property
    def choice(self) -> Ints:
        return self._elimination.choose(self._values)

    @cached_property
    def regrets(self) -> Floats:
        """For each entry, how far above the bound a choice with it costs."""
        return self._elimination.regrets(self._values)


class Ascent:
    """Raises the bound of a network, or of parts of it in turn, and keeps the best choice that it meets."""

    def __init__(self, best: Solution, cutoff: float, gap: float, deadline: float) -> None:
        self.best, self.deadline = best, deadline
        self._cutoff, self.gap = cutoff, max(gap, 1e-9)
        self.master: Master | None = None

    @property
    def wanted(self) -> float:
        """A bound this high settles the matter."""
        return min(self._cutoff, self.best.cost * (1 - self.gap))

    def offer(self, network: Network, choice: Ints) -> float:
        if (cost := network.cost(choice)) < self.best.cost:
            self.best = Solution(tuple(network.original(choice).tolist()), cost, 0.0)
        return cost

    def climb(self, network: Network, prices: Floats, tolerance: float) -> Priced:
        """The best prices. Their bound is infinite if nothing is within the limits."""
        if self.master:
            self.master.confine(network)
        best = latest = Priced(network, prices)
        for _ in range(MAX_ROUNDS):
            if best.bound >= self.wanted:
                break
            self.offer(network, latest.choice)
            totals = network.totals(latest.choice)
            if best.bound >= self.wanted or not np.isfinite(totals).all():
                break
            self.master = master = self.master or Master(network, totals)
            master.add(network.original(latest.choice), totals)
            reachable, prices = master.prices()
            if master.overflows:  # the limits' prices alone lead to a lean choice, or prove that none fits
                latest = Priced(
                    network, prices * np.isin(np.arange(len(prices)), list(network.problem.limits))
                )
                if latest.bound > 1e-12 * float(latest.prices @ network.limits):
                    best.bound = math.inf
                if time.monotonic() > self.deadline:
                    break
                continue
            if reachable - best.bound <= tolerance * abs(reachable) or time.monotonic() > self.deadline:
                break
            latest = Priced(network, prices)
            best = max(best, latest, key=lambda priced: priced.bound)
        return best


@dataclass(frozen=True)
class Relaxation:
    network: Network
    best: Solution
    prices: Floats


def relax(
    problem: Problem, *, cutoff: float = math.inf, deadline: float = math.inf, prices: Floats | None = None
) -> Relaxation:
    """Stops early once the bound reaches `cutoff`. `deadline` is a time of `time.monotonic`.

    `prices`, from a similar problem, are tried first.
    """
    network = Network.of(problem)
    first = prices if prices is not None and len(prices) == network.rows else np.zeros(network.rows)
    ascent = Ascent(Solution(None, math.inf, 0.0), cutoff, 0.0, deadline)
    top = ascent.climb(network, admissible(problem, first), CLOSE_ENOUGH)
    best = ascent.best
    return Relaxation(network, Solution(best.choice, best.cost, min(top.bound, best.cost)), top.prices)
