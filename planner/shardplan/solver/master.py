"""The best mixture of the choices found so far: a small linear program whose duals are the next prices."""

import math

import numpy as np

from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints, Problem

DEAREST_LIMIT = 1e4
"""The price of a whole limit, in units of the first cost found: breaking one must never pay."""


def admissible(problem: Problem, prices: Floats) -> Floats:
    """The nearest prices that give a bound: each clock's sum to 1, and other rows have one only if limited."""
    given, fitted = np.maximum(np.nan_to_num(prices, posinf=0), 0), np.zeros(len(prices))
    fitted[list(problem.limits)] = given[list(problem.limits)]
    for clock in map(list, problem.clocks):
        total = given[clock].sum()
        fitted[clock] += given[clock] / total if total > 0 else np.eye(len(clock))[0]
    return fitted


class Master:
    def __init__(self, network: Network, first: Floats) -> None:
        import highspy  # a first elimination often settles a problem

        self._problem = problem = network.problem
        self._unit = sum(max(first[row] for row in clock) for clock in problem.clocks) or 1.0
        self.scales = np.full(len(first), self._unit)
        self._choices: list[Ints] = []
        self._totals: list[Floats] = []
        self._lp = lp = highspy.Highs()
        for option, value in (("output_flag", False), ("threads", 1), ("presolve", "off")):
            lp.setOptionValue(option, value)
        nothing = np.empty(0, np.int32), np.empty(0)
        clocked = {row for clock in problem.clocks for row in clock}
        for row in range(len(first)):
            most = problem.limits[row] > 0 if row in problem.limits else 0 if row in clocked else math.inf
            lp.addRow(-math.inf, float(most), 0, *nothing)
        lp.addRow(1, 1, 0, *nothing)
        for clock in problem.clocks:
            self._column(1, list(clock), [-1.0] * len(clock))
        for row, limit in problem.limits.items():
            self.scales[row] = limit if limit > 0 else first[row] or 1.0
            self._column(DEAREST_LIMIT, [row], [-1.0])
        self._first = lp.getNumCol()
        self.weights = np.zeros(0)
        self.overflows = False
        """Whether even the best mixture breaks a limit."""

    def _column(self, cost: float, rows: list[int], values: list[float]) -> None:
        self._lp.addCol(cost, 0, math.inf, len(rows), np.array(rows, np.int32), np.array(values))

    def add(self, original: Ints, totals: Floats) -> None:
        self._column(0, list(range(len(totals) + 1)), [*(totals / self.scales), 1.0])
        self._choices.append(original)
        self._totals.append(totals)

    def confine(self, network: Network) -> None:
        """Mixes only the choices that this network still has."""
        count, inside = len(self._choices), network.includes(np.array(self._choices))
        columns = np.arange(count, dtype=np.int32) + self._first
        self._lp.changeColsBounds(count, columns, np.zeros(count), np.where(inside, np.inf, 0))

    def prices(self) -> tuple[float, Floats]:
        """The mixture's cost, which no prices can exceed as a bound, and the prices to try."""
        self._lp.run()
        solution = self._lp.getSolution()
        values = np.array(solution.col_value)
        self.weights = values[self._first :]
        self.overflows = bool((values[len(self._problem.clocks) : self._first] > 1e-9).any())
        prices = admissible(self._problem, -np.array(solution.row_dual[:-1]) * self._unit / self.scales)
        return self._lp.getObjectiveValue() * self._unit, prices

    def mixture(self) -> tuple[Floats, Ints, Floats]:
        """The weights, choices and totals in the last mixture."""
        used = np.flatnonzero(self.weights > 1e-9).tolist()
        return (
            self.weights[used],
            np.array([self._choices[column] for column in used]),
            np.array([self._totals[column] for column in used]),
        )
