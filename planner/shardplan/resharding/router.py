"""The cheapest steps between two layouts of one tensor, direct exchanges included."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardplan.cluster import Mesh
from shardplan.errors import NoFitError
from shardplan.inputs.units import format_bytes
from shardplan.resharding.exchange import PricedExchange, price_exchanges
from shardplan.resharding.holdings import received_elements
from shardplan.resharding.layout import Layout, Pending
from shardplan.resharding.pricing import PricedGraph
from shardplan.resharding.shortest import TIE, Floats, ShortestPaths
from shardplan.resharding.stepgraph import TIE_BREAKS
from shardplan.resharding.steps import STEP_KINDS, Step
from shardplan.resharding.universe import Universe

# Pricing one exchange looks at every pair of devices, so a search prices only so many.
MAX_EXCHANGE_DEVICES = 2048
_DEVICE_PAIRS = 10**8
_EXCHANGES = 50_000


class RoutedSteps(NamedTuple):
    steps: tuple[Step, ...]
    received_bytes: int  # by the device that receives the most over all the steps


class Router:
    """Searches one universe of layouts, and keeps what it has found."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, mesh: Mesh, universe: Universe) -> None:
        self.priced = PricedGraph(universe, shape, itemsize, mesh, latency=True)
        self.graph = self.priced.graph
        self._peers: dict[Pending, list[Layout]] = defaultdict(list)
        for layout in self.graph.layouts:
            self._peers[layout.pending].append(layout)
        self._joined = np.eye(len(self.graph.layouts), dtype=bool)
        usable = self.priced.seconds < np.inf
        self._joined[self.graph.before[usable], self.graph.after[usable]] = True
        affordable = min(_EXCHANGES, _DEVICE_PAIRS // mesh.devices**2)
        self._affordable = affordable if mesh.devices <= MAX_EXCHANGE_DEVICES else 0
        self._pairs = sum(len(peers) ** 2 for peers in self._peers.values())
        self._complete: _Network | None = None

    def route(self, source: Layout, target: Layout, memory_limit: int | None) -> RoutedSteps:
        index = self.graph.index
        return self._network(source, target).route(index[source], index[target], memory_limit)

    def steps_from(self, layout: Layout, exchanges: bool) -> list[Step]:
        leaving = (self.graph.before == self.graph.index[layout]) & (self.priced.seconds < np.inf)
        steps = [self.priced.step(edge) for edge in np.flatnonzero(leaving).tolist()]
        if exchanges and len(self._peers[layout.pending]) <= self._affordable:
            steps += [exchange.step() for exchange in self._exchanges(layout, self._peers[layout.pending])]
        return steps

    def _network(self, source: Layout, target: Layout) -> "_Network":
        """Exchanges anywhere on the way if they are affordable; else first or last; else only end to end."""
        if self._complete is None and self._pairs <= self._affordable:
            everywhere = [e for s in self.graph.layouts for e in self._exchanges(s, self._peers[s.pending])]
            self._complete = _Network(self.priced, everywhere)
        if self._complete is not None:
            return self._complete
        first, last = self._peers[source.pending], self._peers[target.pending]
        exchanges = []
        if len(first) + len(last) <= self._affordable:
            exchanges = self._exchanges(source, first)
            exchanges += [e for s in last if s != source for e in self._exchanges(s, [target])]
        elif self._affordable and source.pending == target.pending:
            exchanges = self._exchanges(source, [target])
        return _Network(self.priced, exchanges)

    def _exchanges(self, source: Layout, targets: Iterable[Layout]) -> list[PricedExchange]:
        """Where one named step does the job, an exchange would be the same messages under another name."""
        index, priced = self.graph.index, self.priced
        joined = self._joined[index[source]].tolist()
        others = [target for target in targets if not joined[index[target]]]
        return price_exchanges(priced.shape, priced.itemsize, priced.mesh, source, others)


class _Network:
    """The named steps and some exchanges as one list of edges, sorted by where they end."""

    def __init__(self, priced: PricedGraph, exchanges: list[PricedExchange]) -> None:
        self.priced, self.exchanges = priced, exchanges
        graph, index = priced.graph, priced.graph.index
        tie = TIE_BREAKS[STEP_KINDS.index("exchange")]
        extra = [(index[e.before], index[e.after], e.seconds, e.temporary_bytes, tie) for e in exchanges]
        named = [graph.before, graph.after, priced.seconds, priced.temporary_bytes, graph.ties]
        columns = np.concatenate([np.stack(named), np.array(extra).reshape(-1, 5).T], axis=1)
        self.origin = np.argsort(columns[1], kind="stable")
        before, after, self.seconds, self.temporary_bytes, self.ties = columns.take(self.origin, axis=1)
        self.before, self.after = before.astype(np.intp), after.astype(np.intp)
        self._searches: dict[float, ShortestPaths] = {}
        self._steps: dict[int, tuple[Step, Floats]] = {}

    def route(self, source: int, target: int, memory_limit: int | None) -> RoutedSteps:
        shard_bytes = self.priced.shard_bytes
        edges = self._edges(source, target, memory_limit, np.inf)
        if edges is None or (memory_limit is not None and shard_bytes[source] > memory_limit):
            raise self._no_fit(source, target, memory_limit or 0)
        ends = max(shard_bytes[source], shard_bytes[target])
        if any(shard_bytes[self.after[edge]] > ends for edge in edges):
            slim = self._edges(source, target, memory_limit, ends)
            if slim is not None and self.seconds[slim].sum() <= self.seconds[edges].sum() * (1 + TIE):
                edges = slim
        taken = [self._step(edge) for edge in edges]
        received = sum((elements for _, elements in taken), np.zeros(1)).max()
        return RoutedSteps(tuple(step for step, _ in taken), int(received) * self.priced.itemsize)

    def _edges(self, source: int, target: int, limit: float | None, largest_shard: float) -> list[int] | None:
        search = self._searches.get(largest_shard) if limit is None else None
        if search is None:
            allowed = self.priced.shard_bytes[self.after] <= largest_shard
            if limit is not None:
                allowed &= self._live_bytes(source) <= limit
            weights = np.where(allowed, self.seconds, np.inf)
            search = ShortestPaths(len(self.priced.shard_bytes), self.before, self.after, weights, self.ties)
            if limit is None:
                self._searches[largest_shard] = search
        return search.path(source, target, alone=True)

    def _live_bytes(self, source: int) -> Floats:
        """While each edge runs: the caller's tensor, the edge's input, its output and its buffers."""
        shard_bytes = self.priced.shard_bytes
        inputs = np.where(self.before == source, 0.0, shard_bytes[self.before])
        live: Floats = shard_bytes[source] + inputs + shard_bytes[self.after] + self.temporary_bytes
        return live

    def _no_fit(self, source: int, target: int, memory_limit: int) -> NoFitError:
        limits = np.unique(np.append(self._live_bytes(source), self.priced.shard_bytes[source]))
        first = bisect_left(
            limits[:-1], True, key=lambda limit: self._edges(source, target, limit, np.inf) is not None
        )
        layouts, least = self.priced.graph.layouts, int(limits[first])
        return NoFitError(
            f"No path from '{layouts[source]}' to '{layouts[target]}' stays within "
            f"{format_bytes(memory_limit)} a device, counting input, output and buffers. "
            f"The leanest needs {format_bytes(least)}: raise the limit to {least} bytes."
        )

    def _step(self, edge: int) -> tuple[Step, Floats]:
        if edge in self._steps:
            return self._steps[edge]
        priced, origin = self.priced, int(self.origin[edge])
        named = len(priced.seconds)
        step = priced.step(origin) if origin < named else self.exchanges[origin - named].step()
        before = priced.graph.layouts[self.before[edge]]
        found = step, received_elements(priced.shape, before, step, priced.mesh.shape)
        if self.exchanges:  # Without them the mesh may be huge, and so would be these arrays.
            self._steps[edge] = found
        return found
