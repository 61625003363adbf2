"""Prices the clocks' rows and the limits, so that what is left is a plain sum that elimination minimises.

Any prices give a lower bound. The best come from a small linear program over the choices found so far.
"""

import math
import time
from dataclasses import dataclass

import highspy
import numpy as np

from shardplan.solver.elimination import Elimination
from shardplan.solver.problem import Choice, Floats, Problem, Solution

MAX_ROUNDS = 60
CLOSE_ENOUGH = 1e-4
DEAREST_LIMIT = 1e4
"""The price of a whole limit, in units of the first cost found: breaking one must never pay."""


@dataclass(frozen=True)
class Relaxation:
    problem: Problem
    best: Solution
    prices: Floats
    terms: "Terms"

    def regrets(self) -> list[Floats]:
        """For each node's options and then each edge's pairs, how far above the bound a choice with it costs."""
        return self.terms.elimination.regrets(self.terms.at(self.prices))


class Terms:
    """All of a problem's amounts in one array, so that new prices take one product."""

    def __init__(self, problem: Problem) -> None:
        tables = [*problem.nodes, *(edge.costs for edge in problem.edges)]
        self._shapes = [table.shape[:-1] for table in tables]
        self._starts = np.cumsum([0, *map(math.prod, self._shapes)]).tolist()
        self._amounts = np.concatenate([table.reshape(-1, table.shape[-1]) for table in tables])
        self._forbidden = np.flatnonzero(~np.isfinite(self._amounts.sum(axis=1)))
        self._amounts[self._forbidden] = 0
        pairs = [(edge.first, edge.second) for edge in problem.edges]
        self.elimination = Elimination([len(amounts) for amounts in problem.nodes], pairs)

    def at(self, prices: Floats) -> list[Floats]:
        flat = self._amounts @ prices
        flat[self._forbidden] = np.inf
        return [
            flat[a:b].reshape(shape)
            for a, b, shape in zip(self._starts, self._starts[1:], self._shapes, strict=False)
        ]

    def minimise(self, prices: Floats) -> tuple[float, Choice]:
        return self.elimination.minimise(self.at(prices))


def relax(problem: Problem, *, cutoff: float = math.inf, deadline: float = math.inf) -> Relaxation:
    """Stops early once the bound reaches `cutoff`. `deadline` is a time of `time.monotonic`."""
    problem = problem.merged()
    terms = Terms(problem)
    rows = problem.nodes[0].shape[1]
    limits = np.zeros(rows)
    limits[list(problem.limits)] = list(problem.limits.values())
    prices = np.zeros(rows)
    prices[[clock[0] for clock in problem.clocks]] = 1
    best, bound, best_prices = Solution(None, math.inf, 0.0), -math.inf, prices
    master: _Master | None = None

    def learn(choice: Choice) -> None:
        nonlocal best, master
        totals = problem.totals(choice)
        if (cost := problem.cost_of(totals)) < best.cost:
            best = Solution(choice, cost, 0.0)
        if np.isfinite(totals).all():
            master = master or _Master(problem, totals)
            master.add(totals)

    for round_ in range(MAX_ROUNDS):
        least, choice = terms.minimise(prices)
        if least - prices @ limits > bound:
            bound, best_prices = float(least - prices @ limits), prices
        learn(choice)
        if round_ == 0 and best.choice is None and bound < cutoff:
            for row, limit in problem.limits.items():
                least, choice = terms.minimise(np.eye(rows)[row])
                if least > limit * (1 + 1e-12):
                    return Relaxation(problem, Solution(None, math.inf, math.inf), prices, terms)
                learn(choice)
        if master is None or bound >= min(cutoff, best.cost * (1 - 1e-9)) or time.monotonic() > deadline:
            break
        reachable, prices = master.prices()
        if reachable - bound <= CLOSE_ENOUGH * abs(reachable):
            break
    return Relaxation(problem, Solution(best.choice, best.cost, bound), best_prices, terms)


class _Master:
    """The best mixture of the choices so far. Its dual values are the next prices to try."""

    def __init__(self, problem: Problem, first: Floats) -> None:
        self._problem = problem
        self._unit = sum(max(first[row] for row in clock) for clock in problem.clocks) or 1.0
        self._scales = np.full(len(first), self._unit)
        self._lp = lp = highspy.Highs()
        lp.setOptionValue("output_flag", False)
        nothing = np.empty(0, np.int32), np.empty(0)
        clocked = {row for clock in problem.clocks for row in clock}
        for row in range(len(first)):
            lp.addRow(
                -math.inf, 1 if row in problem.limits else 0 if row in clocked else math.inf, 0, *nothing
            )
        lp.addRow(1, 1, 0, *nothing)
        for clock in problem.clocks:
            self._column(1, list(clock), [-1.0] * len(clock))
        for row, limit in problem.limits.items():
            self._scales[row] = limit if limit > 0 else 1.0
            self._column(DEAREST_LIMIT, [row], [-1.0])

    def _column(self, cost: float, rows: list[int], values: list[float]) -> None:
        self._lp.addCol(cost, 0, math.inf, len(rows), np.array(rows, np.int32), np.array(values))

    def add(self, totals: Floats) -> None:
        self._column(0, list(range(len(totals) + 1)), [*(totals / self._scales), 1.0])

    def prices(self) -> tuple[float, Floats]:
        self._lp.run()
        duals = np.maximum(-np.array(self._lp.getSolution().row_dual[:-1]), 0)
        for clock in self._problem.clocks:  # the bound holds only if each clock's prices sum to at most 1
            duals[list(clock)] /= max(duals[list(clock)].sum(), 1)
        return self._lp.getObjectiveValue() * self._unit, duals * self._unit / self._scales
