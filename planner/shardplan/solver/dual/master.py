"""The best mixture of the choices found so far: a small linear program whose duals are the next prices."""

import math

import numpy as np

from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints

DEAREST_LIMIT = 1e4
"""The price of a whole limit, in units of the first cost found: breaking one must never pay."""
MAX_STORED = 1 << 24
"""The most numbers kept of past choices. Beyond it, the oldest half of those not in use is forgotten."""


def admissible(network: Network, prices: Floats) -> Floats:
    """The nearest prices that give a bound: each clock's sum to 1, and other rows have one only if limited."""
    given = np.where(np.isfinite(prices) & (prices > 0), prices, 0)
    fitted: Floats = given * network.limited
    for clock in map(list, network.problem.clocks):
        total = given[clock].sum()
        fitted[clock] += given[clock] / total if total > 0 else np.eye(len(clock))[0]
    return fitted


class Master:
    """Of a timeline's many moments it holds only those that some mixture has overfilled."""

    def __init__(self, network: Network, first: Floats) -> None:
        import highspy  # a first elimination often settles a problem

        self._base, problem = network, network.problem
        self._rows, self._limits = network.rows, network.limits
        self._unit = sum(max(first[row] for row in clock) for clock in problem.clocks) or 1.0
        self._scales = np.where(network.limited, np.maximum(self._limits, 1e-6 * first), self._unit)
        self._scales[self._scales == 0] = 1
        self._choices: list[Ints] = []
        self._totals: list[Floats] = []
        self._lp = highspy.Highs()
        for option, value in (("output_flag", False), ("threads", 1), ("presolve", "off")):
            self._lp.setOptionValue(option, value)
        self._optimal = highspy.HighsModelStatus.kOptimal
        self._lp.addRow(1, 1, 0, np.empty(0, np.int32), np.empty(0))
        self._held: list[int] = []
        """The rows and moments in the program."""
        self._columns = np.zeros(0, np.int32)
        self._excesses: list[int] = []
        for clock in problem.clocks:
            self._hold(list(clock), 0, 1)
        for row in problem.limits:
            self._hold([row], self._limits[row], DEAREST_LIMIT)
        self._weights = np.zeros(0)
        self.overflows = False
        """Whether even the best mixture breaks a limit."""

    def _hold(self, rows: list[int], limit: float, price: float) -> None:
        """Adds these rows, and a column by which they may exceed the limit together at this price."""
        self._excesses.append(self._lp.getNumCol())
        self._lp.addCol(price, 0, math.inf, 0, np.empty(0, np.int32), np.empty(0))
        columns = np.append(self._columns, self._excesses[-1]).astype(np.int32)
        for row in rows:
            values = np.array([*(totals[row] / self._scales[row] for totals in self._totals), -1.0])
            self._lp.addRow(-math.inf, limit / self._scales[row], len(columns), columns, values)
        self._held += rows

    def add(self, network: Network, choice: Ints, totals: Floats) -> None:
        """The network must be the master's own, or one made from it."""
        if network.origin is not self._base.origin:
            choice = self._base.local(network.original(choice))
        if len(self._totals) > 64 and len(self._totals) * (len(totals) + len(choice)) > MAX_STORED:
            self._forget()
        values = np.append(1.0, totals[self._held] / self._scales[self._held])
        self._columns = np.append(self._columns, np.int32(self._lp.getNumCol()))
        self._lp.addCol(0, 0, math.inf, len(values), np.arange(len(values), dtype=np.int32), values)
        self._choices.append(choice)
        self._totals.append(totals)

    def _forget(self) -> None:
        kept = np.ones(len(self._totals), bool)
        kept[np.flatnonzero(self._weights[: len(kept) // 2] <= 0)] = False
        gone = self._columns[~kept]
        self._lp.deleteCols(len(gone), gone)
        self._columns = (self._columns[kept] - gone.searchsorted(self._columns[kept])).astype(np.int32)
        self._excesses = (self._excesses - gone.searchsorted(self._excesses)).tolist()
        self._choices = [choice for choice, keep in zip(self._choices, kept, strict=True) if keep]
        self._totals = [totals for totals, keep in zip(self._totals, kept, strict=True) if keep]
        self._weights = self._weights[kept[: len(self._weights)]]

    def confine(self, network: Network) -> None:
        """Mixes only the choices that this network still has."""
        options = np.array(self._choices) + self._base.option_starts[:-1]
        count, inside = len(options), network.within(self._base)[options].all(axis=1)
        self._lp.changeColsBounds(count, self._columns, np.zeros(count), np.where(inside, np.inf, 0))

    def prices(self, last: Floats) -> tuple[float, Floats]:
        """The mixture's cost, which no prices can exceed as a bound, and the prices to try.

        Where there is no mixture, the prices stay at `last`.
        """
        while True:
            self._lp.run()
            if self._lp.getModelStatus() != self._optimal:
                self._weights, self.overflows = np.zeros(0), False
                return math.inf, last
            solution = self._lp.getSolution()
            values = np.array(solution.col_value)
            self._weights = values[self._columns]
            self.overflows = bool((values[self._excesses[len(self._base.problem.clocks) :]] > 1e-9).any())
            if len(self._limits) == self._rows:
                break
            weights, totals = self._mixture()
            excess = (weights @ totals - self._limits) / self._scales
            moment = self._rows + int(excess[self._rows :].argmax())
            if excess[moment] <= 1e-7 or moment in self._held:
                break
            self._hold([moment], self._limits[moment], DEAREST_LIMIT)
        prices = np.zeros(len(self._limits))
        duals = -np.array(solution.row_dual[1:]) * self._unit / self._scales[self._held]
        np.add.at(prices, self._held, duals)
        return self._lp.getObjectiveValue() * self._unit, admissible(self._base, prices)

    @property
    def moments(self) -> list[int]:
        return [row - self._rows for row in self._held if row >= self._rows]

    def _used(self) -> list[int]:
        used = np.flatnonzero(self._weights > 1e-9)
        columns: list[int] = used[(-self._weights[used]).argsort(kind="stable")].tolist()
        return columns

    def _mixture(self) -> tuple[Floats, Floats]:
        used = self._used()
        return self._weights[used], np.array([self._totals[column] for column in used])

    def originals(self) -> list[Ints]:
        """The choices in the last mixture, heaviest first."""
        return [self._base.original(self._choices[column]) for column in self._used()]

    def options(self) -> Ints:
        """The caller's options that any choice so far uses."""
        used = np.zeros(self._base.options, bool)
        used[np.array(self._choices) + self._base.option_starts[:-1]] = True
        return self._base.member_originals.compress(used[self._base.member_options])

    def spread(self) -> Floats | None:
        """The direction in which the totals in the last mixture lie farthest from it, if there are several."""
        weights, totals = self._mixture()
        if len(weights) < 2:
            return None
        offsets = (totals - weights @ totals) / self._scales
        direction: Floats = offsets[np.argmax(weights * (offsets[:, self._held] ** 2).sum(axis=1))]
        return direction
