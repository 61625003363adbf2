"""Prices the clocks' rows and the limits, so that what is left is a plain sum for the oracle.

Any prices give a lower bound. The best come from the master's mixture of the choices found so far.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardplan.solver.dual.master import Master
from shardplan.solver.dual.oracle import Priced, PricePoint
from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints
from shardplan.solver.standing import Standing

MAX_ROUNDS = 100
PATIENCE = 4
"""Rounds without gain after which an ascent that passes messages gives up."""
STEP, MAX_GROWTH = 0.3, 3.0
"""Messages lag behind prices, so these move only part of the way, and the limits' grow only so fast."""


class Ascent:
    """Raises the bound of a network, or of parts of it in turn, and offers each choice that it meets."""

    def __init__(self, standing: Standing, network: Network, gap: float = 0.0) -> None:
        self.standing, self._base, self.gap = standing, network, max(gap, standing.gap)
        self.master: Master | None = None
        self.latest: Priced | None = None

    @property
    def wanted(self) -> float:
        """The lower bound at which the search can stop."""
        return min(self.standing.wanted, self.standing.best.cost * (1 - self.gap))

    def price(self, point: PricePoint, donors: Sequence[Ints] = (), *, sweep: bool = True) -> Priced:
        self.standing.work += point.oracle.work + point.oracle.unpaid
        point.oracle.unpaid = 0
        return Priced(point, donors, sweep=sweep)

    def learn(self, network: Network, choice: Ints) -> Floats:
        """Offers a choice, and lets the master mix it."""
        totals = network.totals(choice)
        self.standing.offer(network, choice, totals)
        if np.isfinite(totals[: network.rows]).all():
            self.master = self.master or Master(self._base, totals)
            self.master.add(network, choice, totals)
        return totals

    def climb(
        self, point: PricePoint, tolerance: float, work: float = math.inf, *, whole: bool = False
    ) -> Priced:
        """The best prices found within this much work. Their bound is infinite if nothing is within the limits.

        `whole` says that the network holds every choice that matters, so that its bounds are the problem's.
        """
        network, standing, until = point.network, self.standing, self.standing.work + work
        if self.master:
            self.master.confine(network)
        best = self.latest = latest = self.price(point, self._donors(network))
        gaps = [math.inf] * PATIENCE
        for _ in range(MAX_ROUNDS):
            if whole:
                standing.prove(best.bound)
            if best.bound >= self.wanted:
                break
            totals = self.learn(network, latest.choice)
            reachable, prices, exact = math.inf, latest.prices, latest.point.flow is None
            if best.bound >= self.wanted:
                break
            if self.master:
                reachable, prices = self.master.prices(prices)
            for _ in range(MAX_ROUNDS if exact else 1):
                if not self.master or not self.master.overflows or time.monotonic() > standing.deadline:
                    break
                # The limits' prices alone lead to a lean choice, or prove that none fits.
                lean = self.price(replace(point, prices=prices * network.limited), sweep=False)
                if lean.bound > 1e-11 * float(lean.prices @ network.limits):
                    best.bound = math.inf
                    return best
                self.learn(network, lean.choice)
                before, (reachable, prices) = reachable, self.master.prices(prices)
                if reachable >= before:
                    break
            gaps.append(reachable - best.bound)
            stalled = not exact and len(gaps) > 2 * PATIENCE and not gaps[-1] < 0.95 * gaps[-1 - PATIENCE]
            if gaps[-1] <= tolerance * abs(best.bound) or stalled or standing.spent(until):
                break
            prices = prices if exact else _cautious(network, latest.prices, prices, totals)
            donors = [] if exact else [latest.choice, *self._donors(network)]
            self.latest = latest = self.price(replace(latest.point, prices=prices), donors)
            best = max(best, latest, key=lambda priced: priced.bound)
        return best

    def _donors(self, network: Network) -> list[Ints]:
        if self.master is None or self.latest is None or self.latest.point.flow is None:
            return []
        return [network.local(original) for original in self.master.originals()[:3]]


def _cautious(network: Network, prices: Floats, target: Floats, totals: Floats) -> Floats:
    cost = sum(totals[list(clock)].max() for clock in network.problem.clocks)
    most = MAX_GROWTH * (float(prices @ network.limits) or 0.05 * cost)
    if 0 < most < (fee := float(target @ network.limits)):
        target = np.where(network.limited, target * most / fee, target)
    moved: Floats = prices + STEP * (target - prices)
    moved[network.limited & (moved < 1e-6 * moved[network.limited].max(initial=0)) & (target == 0)] = 0
    return moved
