"""The state of a search: its best choice, its lower bound, and when it ends."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints, Solution

ROUNDING = 1e-9
"""Costs that differ by less than this share count as equal."""


@dataclass
class Standing:
    root: Network
    """The problem as it was given, by which every choice is judged."""
    best: Solution = field(default_factory=lambda: Solution(None, math.inf, 0.0))
    cutoff: float = math.inf
    gap: float = 0.0
    deadline: float = math.inf
    progress: Callable[[Solution], None] | None = None
    work: float = 0.0
    """Estimated seconds so far."""
    _excluded: float = math.inf

    @property
    def wanted(self) -> float:
        """The lower bound at which the search can stop."""
        cost, step = self.best.cost, 0.99 if self.root.problem.whole_costs else 0
        return min(self.cutoff, cost * (1 - max(self.gap, ROUNDING)), cost - step)

    @property
    def settled(self) -> bool:
        return self.best.lower_bound >= self.wanted

    @property
    def over(self) -> bool:
        return self.settled or time.monotonic() > self.deadline

    def spent(self, work: float) -> bool:
        """Whether the work has reached this much, or the deadline has passed."""
        return self.work >= work or time.monotonic() > self.deadline

    def offer(self, network: Network, choice: Ints, totals: Floats) -> None:
        if network.cost_of(totals) < self.best.cost:
            original = network.original(choice)
            if (cost := self.root.cost(original)) < self.best.cost:
                self._update(Solution(tuple(original.tolist()), cost, min(self.best.lower_bound, cost)))

    def exclude(self, bound: float) -> None:
        """Notes that choices which cost at least this much are left out of the search from now on."""
        self._excluded = min(self._excluded, bound)

    def prove(self, bound: float) -> None:
        """Notes a bound on all choices not left out."""
        if (bound := float(min(bound, self._excluded, self.best.cost))) > self.best.lower_bound:
            self._update(replace(self.best, lower_bound=bound))

    def _update(self, best: Solution) -> None:
        self.best = best
        if self.progress:
            self.progress(best)
