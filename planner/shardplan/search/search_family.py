"""Finds the fastest plans in one family: bound ranges of its grid, solve what is left, and simulate.

The grid has a row for each micro-batch size and a column for each recompute. Each row's best
choice is simulated, and if it does not fit, the row is solved again under a tighter limit.
"""

import heapq
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.search.bounds.lower_bounds import lower_bounds, rounded
from shardplan.search.bucket_small_parameters import simulated
from shardplan.search.candidates.families import Family
from shardplan.search.objective.amounts import Amounts
from shardplan.search.objective.formulation import (
    TIE_BREAK,
    TIME_ROWS,
    Formulation,
    Leanest,
    formulate,
    tightened,
)
from shardplan.search.outcomes import Finding, Outcome, SearchLimits
from shardplan.sharding.caching import cached
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.roles import AxisRole
from shardplan.simulator.simulation import Simulation
from shardplan.solver import Solution, close_gap, relax
from shardplan.solver.problem import Floats

ROUGH_GAP = 0.01
"""A problem that a few branches bring this close gets no more."""
MAX_TIGHTENINGS = 8
AMOUNTS_KEPT = 4
SLACK_SHARE = 0.4
"""Where the lower bound of memory is below this share of the limit, the quickest config is tried first."""
PricesOf = Callable[[ParallelConfig], Prices]


def search_family(family: Family, limits: SearchLimits, prices_of: PricesOf) -> Outcome:
    """Searches a family. If its best plan leaves an axis idle, also searches for the best that uses every axis."""
    search = _FamilySearch(family, limits, prices_of)
    outcome = search.run()
    if outcome.idle_seconds == math.inf or family.busy:
        return outcome
    busy = _FamilySearch(replace(family, busy=True), replace(limits, cutoff=search.cutoff), prices_of).run()
    return replace(
        outcome,
        bounds=list(map(min, outcome.bounds, busy.bounds)),
        findings=outcome.findings + busy.findings,
        solved=max(outcome.solved, busy.solved),
        open_bounds=max(outcome.open_bounds, busy.open_bounds, key=len),
        busy_bounds=busy.bounds,
    )


def leaves_an_axis_idle(simulation: Simulation) -> bool:
    """A plan whose devices mostly repeat each other's products is a plan for a smaller cluster."""
    prices, sharding = simulation.routes.prices, simulation.routes.sharding
    analysis, structure = prices.analysis, prices.workload.structure
    flops = {
        index: structure.copies[decision] * float(analysis.rows[index].flops(prices.call(index)))
        for decision, index in enumerate(structure.decisions)
        if not analysis.nodes[index].is_source
    }

    def repeated(axis: int) -> float:
        return sum(n for i, n in flops.items() if sharding.strategy(i).split(axis) is None)

    axes = [axis for axis, role in enumerate(prices.config.roles) if role is AxisRole.MODEL]
    return any(2 * repeated(axis) >= sum(flops.values()) > 0 for axis in axes)


@dataclass(frozen=True, slots=True)
class _Answer:
    column: int
    formulation: Formulation
    solution: Solution
    multipliers: Floats
    has_slack: bool
    """The limit cost it nothing, so smaller micro-batches or more recompute cannot help."""


class _FamilySearch:
    def __init__(self, family: Family, limits: SearchLimits, prices_of: PricesOf) -> None:
        self.family, self.limits, self.prices_of = family, limits, prices_of
        self.cutoff, self.multipliers = limits.cutoff, limits.multipliers
        assert limits.memory_bytes is not None
        self.limit, rows = limits.memory_bytes, range(len(family.micro_batches))
        self.recomputes = family.recompute_options
        self.selective = len(self.recomputes) - (len(self.recomputes) > 1)
        """The column of selective recompute. Those before it recompute more and more blocks."""
        least = lower_bounds(family, rows, communication=False)
        if any((each.nbytes <= self.limit).any() for each in least):
            least = lower_bounds(family, rows)
        self.needs = np.array([each.nbytes for each in least])
        self.hosts = np.array([each.host_seconds for each in least])
        self.first_bounds = np.array([each.seconds for each in least])
        self.bounds = self.first_bounds.copy()
        self.bounds[self.needs > self.limit] = math.inf
        self.settled = np.zeros(self.bounds.shape, bool)
        for row in rows:
            if self._open(row).any():
                self.bounds[row, np.logical_not(family.allowed(row))] = math.inf
        self.solved: set[tuple[int, int]] = set()
        self.findings: list[Finding] = []
        self.idle_seconds = math.inf
        self._amounts: dict[int, Amounts] = {}
        several = [row for row in rows if family.micro_batches[row][1] > 1 and self._open(row).any()]
        self._shared_row = min(several, default=len(rows))
        """The first with several micro-batches, whose amounts give bounds for the later rows."""

    def run(self) -> Outcome:
        """The row with the lowest bound comes next: first to be bounded, and if it is still lowest to be solved."""
        probed: set[int] = set()
        rows = range(len(self.bounds))
        while (waiting := [row for row in rows if self._open(row).any()]) and not self._is_late():
            row = min(waiting, key=lambda row: rounded(self._least()[row, self._open(row)].min()))
            if row in probed or len(waiting) == 1 or (not probed and self._has_slack(row)):
                self._solve_row(row)
            else:
                self._bound_from(row)
                columns = np.flatnonzero(self._open(row)[: self.selective])
                self._bound_span(row, columns, self.bounds[row], self.limit)
            probed.add(row)
        least = self._least()
        still = [bound for row in rows for bound in least[row, self._open(row)].tolist()]
        return Outcome(least.min(axis=1).tolist(), self.findings, len(self.solved), still, self.idle_seconds)

    def _least(self) -> Floats:
        least: Floats = np.maximum(self.bounds, self.hosts)
        return least

    def _open(self, row: int) -> Any:
        """For each column, whether it may still hold a faster plan."""
        return (np.maximum(self.bounds[row], self.hosts[row]) < self.cutoff) & ~self.settled[row]

    def _is_late(self) -> bool:
        return self.cutoff < math.inf and time.monotonic() > self.limits.deadline

    def _has_slack(self, row: int) -> bool:
        return bool(self.needs[row, self._open(row).argmax()] < SLACK_SHARE * self.limit)

    def _formulate(
        self, row: int, column: int, limit: float, leanest: Leanest | None = None, *, exact: bool = False
    ) -> Formulation:
        """Unless `exact`, a row that has no amounts of its own yet uses those of a larger micro-batch."""
        source = row if exact or row in self._amounts else min(row, self._shared_row)
        if source not in self._amounts:
            self._amounts = {each: kept for each, kept in self._amounts.items() if each == self._shared_row}
            self._amounts[source] = _amounts(self.prices_of(self.family.config(source, 0)))
        prices = self.prices_of(self.family.config(row, column))
        return formulate(prices, self._amounts[source], limit, leanest)

    def _bound_from(self, row: int) -> None:
        """One bound for this row and all with smaller micro-batches."""
        opens = np.array([self._open(below) for below in range(row, len(self.bounds))])
        last, columns = row + np.flatnonzero(opens.any(axis=1))[-1], np.flatnonzero(opens.any(axis=0))
        # Where this row needs more recompute than those below, the bound would leave out the dearer part.
        if last < row + 2 or not opens[0, columns[0]] or self.family.pipeline:
            return
        low = 0 if columns[-1] == self.selective else int(columns[0])
        high = min(int(columns[-1]), self.selective - 1)
        share = self.family.micro_batches[last][0] / self.family.micro_batches[row][0]
        bound = self._bound(row, low, self.limit, Leanest(self.recomputes[high], share), self.cutoff)
        box = self.bounds[row : last + 1, low : columns[-1] + 1]
        np.maximum(box, bound, out=box)

    def _bound_span(
        self, row: int, columns: Any, bounds: Floats, limit: float, ceiling: float = math.inf
    ) -> None:
        if len(columns):
            low, high = int(columns[0]), int(columns[-1])
            leanest = Leanest(self.recomputes[high], 1, self.family.pipeline_at(high))
            span = bounds[low : high + 1]
            np.maximum(span, self._bound(row, low, limit, leanest, ceiling), out=span)

    def _bound(self, row: int, column: int, limit: float, leanest: Leanest, ceiling: float) -> float:
        problem = self._formulate(row, column, limit, leanest).problem
        found = relax(problem, cutoff=_in_solver(min(ceiling, self.cutoff)), prices=self.multipliers)
        return found.best.lower_bound / (1 + TIE_BREAK)

    def _solve_row(self, row: int) -> None:
        limit, bounds = self.limit, self.bounds[row]
        for attempt in range(MAX_TIGHTENINGS):
            if (answer := self._best_in_row(row, bounds, limit)) is None:
                break
            formulation, choice = answer.formulation, answer.solution.choice
            assert choice is not None
            simulation = simulated(formulation, choice, self.limit, hasty=self.limits.gap > ROUGH_GAP)
            if simulation.charged_bytes <= self.limit:
                self._record(row, answer, simulation)
                break
            limit = tightened(formulation.problem, choice, simulation.charged_bytes, self.limit, attempt)
            bounds = np.where(self.needs[row] > limit, math.inf, bounds)  # no longer true bounds, so a copy
        self.settled[row] |= not self._is_late()

    def _record(self, row: int, answer: _Answer, simulation: Simulation) -> None:
        self.settled[row, answer.column] = not answer.solution.timed_out
        if answer.has_slack:
            self.settled[self._beyond(row, answer.column)] = True
        is_last_resort = self.family.busy and self.limits.cutoff == math.inf
        if not is_last_resort and leaves_an_axis_idle(simulation):
            self.idle_seconds = min(self.idle_seconds, simulation.step_seconds)
            return
        cost = max(answer.solution.cost / (1 + TIE_BREAK), float(self.hosts[row, answer.column]))
        self.findings.append(Finding.of(simulation, row, answer.column, cost, answer.multipliers))
        self.cutoff = min(self.cutoff, simulation.step_seconds * (1 - self.limits.gap))

    def _beyond(self, row: int, column: int) -> tuple[slice, slice]:
        """The configs with this recompute or more and, but for a pipeline, with this micro-batch or a smaller one."""
        rows = slice(row, row + 1 if self.family.pipeline else None)
        return rows, slice(column, self.selective if 0 < column < self.selective else None)

    def _best_in_row(self, row: int, bounds: Floats, limit: float) -> _Answer | None:
        """Branches on the number of recomputed blocks, lowest bound first."""
        best, ceiling, wanted = None, self.cutoff, self._open(row)
        spans = [(0.0, 0, self.selective), (0.0, self.selective, len(self.recomputes))]
        doubted: set[int] = set()
        while spans and not self._is_late():
            promised, start, stop = heapq.heappop(spans)
            columns = start + np.flatnonzero(wanted[start:stop] & (bounds[start:stop] < ceiling))
            if not len(columns):
                continue
            low, high, least = int(columns[0]), int(columns[-1]), float(bounds[columns].min())
            # Where the span's own ends differ by less than the gap, its leanest end stands for all of it.
            spread = self.first_bounds[row, high] - self.first_bounds[row, low]
            is_narrow = low == high or (low > 0 and spread <= self.limits.gap * least / 2)
            lacks_amounts = row > self._shared_row and row not in self._amounts
            if least > promised:
                heapq.heappush(spans, (least, low, high + 1))
            elif is_narrow and high not in doubted and (low < high or lacks_amounts):
                doubted.add(high)
                self._bound_span(row, columns, bounds, limit, ceiling)
                heapq.heappush(spans, (least, low, high + 1))
            elif is_narrow:
                if answer := self._solve(row, high, bounds, limit, ceiling):
                    best, ceiling = answer, answer.solution.cost / (1 + TIE_BREAK) * (1 - self.limits.gap)
                heapq.heappush(spans, (least, low, high))
            else:
                middle = low + 1
                if low or self.needs[row, low] >= SLACK_SHARE * limit:
                    self._bound_span(row, columns, bounds, limit, ceiling)
                    middle = low + (high - low + 2) // 3
                heapq.heappush(spans, (least, low, middle))
                heapq.heappush(spans, (least, middle, high + 1))
        return best

    def _solve(self, row: int, column: int, bounds: Floats, limit: float, ceiling: float) -> _Answer | None:
        formulation = self._formulate(row, column, limit, exact=True)
        gap, cutoff = self.limits.gap, _in_solver(ceiling)
        deadline = self.limits.deadline if self.cutoff < math.inf else math.inf
        relaxation = relax(formulation.problem, cutoff=cutoff, deadline=deadline, prices=self.multipliers)
        solution = close_gap(relaxation, cutoff=cutoff, deadline=deadline, gap=gap, thorough=False)
        rough = max(gap, ROUGH_GAP)
        if solution.lower_bound < min(cutoff, solution.cost) * (1 - rough) and not solution.timed_out:
            deadline = max(self.limits.deadline, time.monotonic() + 2 * (self.cutoff == math.inf))
            further = close_gap(relaxation, cutoff=cutoff, deadline=deadline, gap=rough)
            bound = max(solution.lower_bound, further.lower_bound)
            solution = replace(min(further, solution, key=lambda each: each.cost), lower_bound=bound)
        self.solved.add((row, column))
        bounds[column] = max(bounds[column], solution.lower_bound / (1 + TIE_BREAK))
        unlimited = relaxation.best.lower_bound * (not relaxation.prices[TIME_ROWS:].any())
        if unlimited < math.inf:
            beyond = self._beyond(row, column)
            for box in (self.bounds[beyond], bounds[beyond[1]]):
                np.maximum(box, unlimited / (1 + TIE_BREAK), out=box)
        if solution.choice is None or solution.cost >= cutoff:
            return None
        self.multipliers = relaxation.prices
        has_slack = math.inf > unlimited >= solution.cost * (1 - rough)
        return _Answer(column, formulation, solution, relaxation.prices, has_slack)


def _amounts(prices: Prices) -> Amounts:
    """Pipelines that differ only in their cuts share theirs."""
    config = prices.config
    if config.pipeline is None:
        return Amounts(prices)
    kept = _recent_amounts(prices.tables)
    if (key := replace(config, pipeline=None)) not in kept:
        if len(kept) == AMOUNTS_KEPT:
            del kept[next(iter(kept))]
        kept[key] = Amounts(prices)
    return kept[key]


@cached
def _recent_amounts(tables: Tables) -> dict[ParallelConfig, Amounts]:
    return {}


def _in_solver(seconds: float) -> float:
    """A hair above, so that a bound that reaches it is not below `seconds` once rounded."""
    return seconds * (1 + TIE_BREAK) * (1 + 1e-12)
