"""What the solver is asked, and what it answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Choice = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Edge:
    first: int
    second: int
    costs: Floats
    """By the first node's option, the second's, and row. An infinite cost forbids the pair."""


@dataclass(frozen=True)
class Timeline:
    """Each node holds its option's usage while it is live, and the sum must always be within the limit."""

    intervals: Ints
    """For each node, the first moment at which it is live and the first at which it no longer is."""
    usages: Ints
    """For each option of each node in turn. Their sums must fit in 63 bits."""
    limit: int

    def profile(self, used: Ints) -> Ints:
        """The total at each moment, given each node's usage."""
        changes = np.zeros(self.intervals.max(initial=0) + 1, np.int64)
        np.add.at(changes, self.intervals[:, 0], used)
        np.subtract.at(changes, self.intervals[:, 1], used)
        return changes.cumsum()[:-1]

    def condensed(self) -> "Timeline":
        """The same constraints on fewer moments: those after a start and before the next end."""
        live = self.intervals[:, 0] < self.intervals[:, 1]
        starts, ends = np.unique(self.intervals[live, 0]), np.unique(self.intervals[live, 1])
        moments = np.unique(starts[np.searchsorted(starts, ends) - 1])
        return Timeline(np.searchsorted(moments, self.intervals) * live[:, None], self.usages, self.limit)


@dataclass(frozen=True)
class Problem:
    """Every option adds an amount, never negative, to each of several rows.

    The cost is the sum, over `clocks`, of the largest total among a clock's rows: work that overlaps takes
    as long as its slowest part. The total of each row in `limits` must stay within its limit.
    """

    nodes: Sequence[Floats]
    """For each node, its amounts by option and row."""
    edges: Sequence[Edge]
    clocks: Sequence[Sequence[int]]
    limits: Mapping[int, float]
    timeline: Timeline | None = None
    whole_costs: bool = False
    """Whether every choice costs a whole number, so that a bound less than 1 below a cost proves it best."""

    def totals(self, choice: Sequence[int]) -> Floats:
        parts = [amounts[option] for amounts, option in zip(self.nodes, choice, strict=True)]
        parts += [edge.costs[choice[edge.first], choice[edge.second]] for edge in self.edges]
        totals: Floats = np.sum(parts, axis=0)
        return totals

    def cost_of(self, totals: Floats) -> float:
        """Infinite if a limit is broken or a forbidden pair is used."""
        if not np.isfinite(totals).all() or any(totals[row] > limit for row, limit in self.limits.items()):
            return math.inf
        return float(sum(max(totals[row] for row in clock) for clock in self.clocks))

    def cost(self, choice: Sequence[int]) -> float:
        if self.timeline is not None:
            timeline, firsts = self.timeline.condensed(), np.cumsum([0, *map(len, self.nodes)])[:-1]
            if (timeline.profile(timeline.usages[firsts + choice]) > timeline.limit).any():
                return math.inf
        return self.cost_of(self.totals(choice))


@dataclass(frozen=True, slots=True)
class Solution:
    choice: Choice | None
    """None if nothing within the limits was found."""
    cost: float
    lower_bound: float
    """No choice costs less. Infinite if none is within the limits."""
    timed_out: bool = False

    @property
    def gap(self) -> float:
        return max(0.0, 1 - self.lower_bound / self.cost) if 0 < self.cost < math.inf else 0.0
