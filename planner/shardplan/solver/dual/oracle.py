"""At given prices a network is a plain sum. This gives a bound on it, a good choice, and each option's regret.

Elimination alone does that exactly where its tables fit. Otherwise messages are passed first, after which an
elimination in parts loses little. The largest networks get messages only.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from shardplan.solver.dual.crossing import crossed
from shardplan.solver.dual.elimination import Elimination
from shardplan.solver.dual.messages import Messages, Singles
from shardplan.solver.dual.ordering import Ordering
from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints, Mask
from shardplan.solver.ragged import argmins, ranges

TABLE, TRIPLE_TABLE = 1 << 18, 1 << 26
"""The most cells in a table, and in one over only three nodes, for an elimination that is all but exact."""
FEW_SPLITS = 8
ROUGH_TABLE = 1 << 14
MAX_ROUGH_NODES = 2500
MOMENTUM = 0.9
"""Each sweep starts this far beyond the last one's flow, which converges several times faster."""


def _elimination(sizes: bytes, pairs: bytes) -> tuple[Elimination | None, bool]:
    """The elimination, if any is worth its time, and whether it is too rough to be tried without messages."""
    counts = np.frombuffer(sizes, np.int64).tolist()
    links = np.frombuffer(pairs, np.int64).reshape(-1, 2).tolist()
    ordering = Ordering(counts, links, TABLE, TRIPLE_TABLE, max_splits=FEW_SPLITS)
    if ordering.splits <= FEW_SPLITS:
        return Elimination(ordering), False
    return Elimination(Ordering(counts, links, ROUGH_TABLE)) if len(counts) <= MAX_ROUGH_NODES else None, True


_CACHES = {500: lru_cache(maxsize=64)(_elimination), 3000: lru_cache(maxsize=6)(_elimination)}
"""By the most nodes. The planner asks about many problems of one shape."""


class Oracle:
    """What is worked out once for a network, whatever its prices and bars."""

    def __init__(self, network: Network, *, recurs: bool = False) -> None:
        self._network = network
        caches = (cache for most, cache in _CACHES.items() if recurs and len(network.sizes) <= most)
        make = next(caches, None) or _elimination
        self.elimination, self.rough = make(network.sizes.tobytes(), network.pairs.tobytes())
        self.exact = self.elimination is not None and not self.elimination.ordering.splits
        self.sweeps = 6 if self.elimination else 4
        self.unpaid = 1e-4 * len(network.sizes) * (1 + self.rough) + 5e-8 * len(network.amounts)
        """The work of making it, until a search has counted that."""
        self._loaded = np.zeros(0), 0.0, np.zeros(0)

    @cached_property
    def messages(self) -> Messages:
        return Messages(self._network)

    def capped(self, prices: Floats, scale: float | None) -> tuple[Floats, float]:
        """The edges' costs as `messages` holds them, cut off at a cap well above `scale`; and that cap."""
        network, (loaded, cap, values) = self._network, self._loaded
        prices = prices[: network.rows]
        if not np.array_equal(prices, loaded) or (scale and not 2 * scale <= cap <= 32 * scale):
            values = network.only(np.ones(network.options, bool)).priced(prices)
            sizes = np.where(np.isfinite(values), np.abs(values), 0)
            cap = min(8 * (scale or np.maximum.reduceat(sizes, network.starts[:-1]).sum() or 1.0), 1e30)
            self.messages.load(np.minimum(values, cap, out=values))
            self._loaded = prices, cap, values
        return values, cap

    @property
    def work(self) -> float:
        """About the seconds that one set of prices takes. Budgets count this, not the clock, so answers repeat."""
        network = self._network
        work = 6e-4 + 1e-9 * network.amounts.size + 4e-8 * len(network.origin.owner)
        if self.elimination:
            work += 1.5e-5 * self.elimination.steps + 1.5e-9 * self.elimination.cells
        if self.rough or "messages" in vars(self):
            work += (self.sweeps + 2) * (6e-6 * len(self.messages.batches) + 4e-9 * len(network.amounts))
        return work


@dataclass(frozen=True, slots=True)
class PricePoint:
    """A network at some prices, and how far message passing has come."""

    oracle: Oracle
    network: Network
    prices: Floats
    flow: Singles | None = None
    last_flow: Singles | None = None
    sweeps: int = 0
    scale: float | None = None
    """What a good choice costs at about these prices."""
    precise: bool = False
    """Whether the flow is small enough to be added to the costs for good."""

    def restricted(self, kept: Mask) -> "PricePoint":
        """A point on a new network with only the kept options. The flow is folded into its costs, to start warm."""
        network = self.network
        if self.flow is not None and self.precise:
            amounts = network.amounts.copy()
            amounts[:, list(network.problem.clocks[0])] += self.oracle.messages.shift(self.flow)[:, None]
            network = replace(network, amounts=amounts)
        network = network.restricted(kept)
        return PricePoint(Oracle(network), network, self.prices, scale=self.scale)

    def without_momentum(self, **changes: Network | Floats) -> "PricePoint":
        return replace(self, last_flow=None, sweeps=0, **changes)  # type: ignore[arg-type]


class Priced:
    """The answer at a point. `donors` are choices to take good pieces from, where the answer is not exact."""

    bound: float

    def __init__(self, point: PricePoint, donors: Sequence[Ints] = (), *, sweep: bool = True) -> None:
        self.point, self.network, self.prices = point, point.network, point.prices
        network, oracle = self.network, point.oracle
        self._fee = float(self.prices @ network.limits)
        self._elimination = oracle.elimination
        if oracle.elimination and not (sweep and (oracle.rough or point.flow is not None)):
            self._eliminate(network.priced(self.prices))
            if oracle.exact or not sweep or self.bound == np.inf or self._is_tight():
                return
        if sweep:
            self._pass_messages(donors)
        else:
            values = network.priced(self.prices)
            self.bound = float(np.minimum.reduceat(values, network.starts[:-1]).sum()) - self._fee
            own = values[: network.options]
            cheapest = argmins(own, network.option_starts)
            self.choice = oracle.messages.choose(np.minimum(values, 1e300), own, cheapest)

    def _eliminate(self, values: Floats) -> None:
        assert self._elimination is not None
        self._given, self._values = values, self._elimination.forward(values)
        self.bound = self._elimination.least(self._values) - self._fee

    def _is_tight(self) -> bool:
        value = float(self._given.take(self.network.entries(self.choice)).sum())
        return value <= (self.bound + self._fee) + 1e-9 * abs(self.bound + self._fee)

    def _pass_messages(self, donors: Sequence[Ints]) -> None:
        point, network, messages = self.point, self.network, self.point.oracle.messages
        values, cap = point.oracle.capped(self.prices, point.scale)
        self._own = network.priced(self.prices, network.options)
        own = values[: network.options] = np.minimum(self._own, 4 * cap)
        flow, last = messages.no_flow() if point.flow is None else point.flow, point.last_flow
        for sweep in range(point.sweeps, point.sweeps + point.oracle.sweeps):
            push = np.float32(min(MOMENTUM, sweep / (sweep + 3)))
            flow, last = flow.copy() if last is None else flow + push * (flow - last), flow
            messages.sweep(own, flow)
        found = [messages.choose(values, own, np.zeros_like(network.sizes), flow)]
        if self._elimination:
            self._eliminate(network.priced(self.prices) + messages.shift(flow))
            found.insert(0, self._elimination.choose(self._values))
        else:
            self.bound = messages.least(self._own, flow) - self._fee
        rounding = 4e-16 * float(np.abs(flow).max(initial=0)) * len(network.pairs)
        self.bound -= rounding
        precise = rounding <= 5e-11 * (self.bound + self._fee)
        choice, *others = (messages.choose(values, own, choice) for choice in found)
        for other in (*others, *donors):
            choice = crossed(network, values, choice, np.where(other < 0, choice, other))
        scale = float(np.abs(values.take(network.entries(choice)).sum())) or None
        scale = scale if network.allowed.take(network.entries(choice)).all() else point.scale
        self.choice = choice
        self.point = replace(point, flow=flow, last_flow=last, sweeps=sweep + 1, scale=scale, precise=precise)

    @cached_property
    def choice(self) -> Ints:
        """The elimination's, unless messages have given one."""
        assert self._elimination is not None
        return self._elimination.choose(self._values)

    @cached_property
    def entry_regrets(self) -> Floats:
        """For each entry, at least how far above the bound a choice with it costs."""
        if self._elimination:
            return self._elimination.regrets(self._values)
        network, (first, second) = self.network, self.network.pairs.T
        heights, widths = network.sizes[first], network.sizes[second]
        lines = self.regrets[ranges(network.starts[first], heights)].repeat(widths.repeat(heights))
        columns = self.regrets[ranges(network.starts[second].repeat(heights), widths.repeat(heights))]
        return np.where(network.allowed, np.concatenate([self.regrets, np.maximum(lines, columns)]), np.inf)

    @cached_property
    def regrets(self) -> Floats:
        """The same for the options alone."""
        if self._elimination:
            return self.entry_regrets[: self.network.options]
        assert self.point.flow is not None
        return self.point.oracle.messages.regrets(self._own, self.point.flow)
