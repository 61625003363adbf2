"""One setting as a Problem for the solver.

A step has four phases: the first forward pass, the other forward passes, the other backward passes and the
last. Each is a clock with two rows, since it lasts at least as long as its compute with the collectives that
block it, and at least as long as all its network traffic. The simulator never comes out faster.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from shardplan.plans.prices import Prices
from shardplan.plans.routes import may_regather
from shardplan.plans.setting import Assignment
from shardplan.plans.weights import backward_units
from shardplan.resharding import Layout
from shardplan.search import holdings as held
from shardplan.search.holdings import EdgeKey
from shardplan.search.space import Options, site_options
from shardplan.solver import Edge, Problem
from shardplan.solver.problem import Floats
from shardplan.strategies.storage import Storage
from shardplan.strategies.strategy import Strategy

CLOCKS = ((0, 1), (2, 3), (4, 5), (6, 7), (8,))
TIME_ROWS = 9
TIE_BREAK = 1e-3
"""The weight of network time beside the step time: of two equal plans the quieter wins."""


@dataclass(frozen=True)
class Formulation:
    prices: Prices
    options: list[Options]
    problem: Problem

    def assignment(self, choice: Sequence[int]) -> Assignment:
        return Assignment(
            self.prices.setting, [options[i] for options, i in zip(self.options, choice, strict=True)]
        )


def formulate(prices: Prices) -> Formulation:
    builder = _Builder(prices)
    sites = range(len(builder.options))
    nodes = [
        builder.parameter(s) if prices.program.is_parameter(builder.sites[s]) else builder.operator(s)
        for s in sites
    ]
    edges = [Edge(key[0], key[1], builder.edge(key, readers)) for key, readers in builder.edges().items()]
    limits = dict.fromkeys(range(TIME_ROWS, builder.rows), float(prices.setting.tensor_limit_bytes))
    return Formulation(prices, builder.options, Problem(nodes, edges, CLOCKS, limits))


class _Builder:
    def __init__(self, prices: Prices) -> None:
        self.prices, self.program, self.setting = prices, prices.program, prices.setting
        self.structure = prices.workload.structure
        self.sites, self.site_of = self.structure.sites, self.structure.site_of
        self.options = site_options(prices)
        self.held = held.holdings(prices)
        self.rows = TIME_ROWS + self.held.moments
        self.copies = Counter(self.site_of)
        self.replays = Counter(self.site_of[i] for i in self.setting.replayed - self.setting.replays.spared)
        self.needed = backward_units(self.setting)
        others = self.setting.passes - 1
        # How often something happens in each of the four phases
        self.forward, self.backward = np.array([1, others, 0, 0]), np.array([0, 0, others, 1])
        self.first, self.last = np.array([1, 0, 0, 0]), np.array([0, 0, 0, 1])

    def _time(self, phases: Any, *, compute: bool = False, network: bool = False) -> Floats:
        """What one second adds to each row."""
        row = np.zeros(self.rows)
        row[0:8:2], row[1:8:2] = phases * compute, phases * network
        row[8] = TIE_BREAK * phases.sum() * network
        return row

    def _memory(self, key: int | EdgeKey, what: str) -> Floats:
        """What one byte adds to each row."""
        row = np.zeros(self.rows)
        row[TIME_ROWS:] = self.held.counts.get((key, what), 0)
        return row

    def _amounts(self, shape: tuple[int, ...], parts: list[tuple[Any, Floats]]) -> Floats:
        quantities = np.empty((*shape, len(parts)))
        for number, (quantity, _) in enumerate(parts):
            quantities[..., number] = quantity
        amounts: Floats = quantities @ np.array([row for _, row in parts])
        return amounts

    def _always(self) -> Floats:
        return (np.arange(self.rows) >= TIME_ROWS).astype(np.float64)

    def operator(self, site: int) -> Floats:
        index = self.sites[site]
        costs = [
            self.prices.operator(index, strategy) for strategy in cast(list[Strategy], self.options[site])
        ]
        forward = self.copies[site] * self.forward + self.replays[site] * self.backward
        backward = self.copies[site] * self.backward
        outputs = (
            self._always() * self.copies[site]
            if self.program.nodes[index].is_source
            else self._memory(site, held.OUTPUT)
        )
        at_work = [
            cost.output_bytes + cost.workspace_bytes + sum(filter(None, cost.gradient_bytes))
            for cost in costs
        ]
        return self._amounts(
            (len(costs),),
            [
                ([cost.forward_seconds for cost in costs], self._time(forward, compute=True)),
                ([cost.backward_seconds for cost in costs], self._time(backward, compute=True)),
                (
                    [sum(c.seconds for c in cost.forward_collectives) for cost in costs],
                    self._time(forward, compute=True, network=True),
                ),
                (
                    [sum(c.seconds for c in cost.backward_collectives) for cost in costs],
                    self._time(backward, compute=True, network=True),
                ),
                ([cost.output_bytes for cost in costs], outputs),
                ([cost.stash_bytes for cost in costs], self._memory(site, held.STASH)),
                (at_work, self._memory(site, held.AT_WORK)),
            ],
        )

    def parameter(self, site: int) -> Floats:
        index, prices = self.sites[site], self.prices
        shards = self._elements(
            index, [storage.layout for storage in cast(list[Storage], self.options[site])]
        )
        itemsize = prices.workload.master_itemsize(index) + prices.workload.state_itemsize(index)
        row = itemsize * self._always()
        row[8] = prices.streaming_seconds(1e9 * prices.update_bytes(index)) / 1e9
        return np.outer(shards * self.copies[site], row)

    def edges(self) -> dict[EdgeKey, list[int]]:
        """The readers on each edge between sites."""
        found: dict[EdgeKey, list[int]] = defaultdict(list)
        for index in self.program.operators:
            for slot, source in self.program.edges(index):
                found[self.site_of[source], self.site_of[index], slot].append(index)
        return found

    def edge(self, key: EdgeKey, readers: list[int]) -> Floats:
        from_parameter = self.program.is_parameter(self.sites[key[0]])
        return self._weight_edge(key, readers) if from_parameter else self._activation_edge(key, readers)

    def _elements(self, index: int, layouts: Sequence[Layout]) -> Floats:
        return np.array(self.prices.tables.elements(self.prices.call(index).shape, layouts), dtype=np.float64)

    def _activation_edge(self, key: EdgeKey, readers: list[int]) -> Floats:
        source, slot = self.sites[key[0]], key[2]
        makers, takers = (
            cast(list[Strategy], self.options[key[0]]),
            cast(list[Strategy], self.options[key[1]]),
        )
        made, taken = [maker.output for maker in makers], [taker.input(slot) for taker in takers]
        differ, paths = _differ(made, taken), self.prices.paths
        there = paths(source).seconds(made, taken) if differ.any() else 0.0
        back: Any = 0.0
        if self.program.facts[readers[0]].operand_gradients[slot]:
            given, wanted = (
                [taker.input_gradient(slot) for taker in takers],
                [maker.output_gradient for maker in makers],
            )
            back = paths(source).seconds(given, wanted).T if len({*given, *wanted}) > 1 else 0.0
        replays = sum(reader in self.setting.replayed for reader in readers)
        regathers = (
            sum(may_regather(self.setting, reader, slot) for reader in readers) if takers[-1].regather else 0
        )
        again = differ & [taker.regather and regathers > 0 for taker in takers]
        itemsize = self.prices.itemsize(source)
        before, after = (
            self._elements(source, made)[:, None] * itemsize,
            self._elements(source, taken) * itemsize,
        )
        return self._amounts(
            differ.shape,
            [
                (
                    there,
                    self._time(
                        len(readers) * self.forward + replays * self.backward, compute=True, network=True
                    ),
                ),
                (back, self._time(len(readers) * self.backward, compute=True, network=True)),
                (there * again, self._time(regathers * self.backward, compute=True, network=True)),
                (np.where(again, before, after), self._memory(key, held.OPERAND)),
                (after * (differ & ~again), self._memory(key, held.OWN_COPY)),
            ],
        )

    def _weight_edge(self, key: EdgeKey, readers: list[int]) -> Floats:
        prices, index, slot = self.prices, self.sites[key[0]], key[2]
        storages, takers = (
            cast(list[Storage], self.options[key[0]]),
            cast(list[Strategy], self.options[key[1]]),
        )
        members = [cast(int, self.program.operands[reader][slot]) for reader in readers]
        stored, taken = [storage.layout for storage in storages], [taker.input(slot) for taker in takers]
        each_use = np.array([storage.zero == 3 for storage in storages])[:, None]
        unit_of, last_unit = self.structure.unit_of, len(self.structure.units) - 1
        # Nothing runs before the first unit's gather, nor after its reduction, so those cannot hide.
        count, in_first = len(members), sum(unit_of[member] == 0 for member in members)
        again = sum(member in self.needed for member in members)
        again_first = sum(self.needed.get(member) == last_unit for member in members)

        def background(phases: Any, total: int, exposed: int) -> Floats:
            return self._time(phases * (total - exposed), network=True) + self._time(
                phases * exposed, compute=True, network=True
            )

        itemsize, master = prices.itemsize(index), prices.workload.master_itemsize(index)
        share = min(self._bucket_share(member) for member in members)
        gather = self._bucketed(index, itemsize, share, stored, taken)
        second = prices.streaming_seconds(1e9) / 1e9
        casting = self._elements(index, stored)[:, None] * prices.cast_bytes(index) * second
        copy = self._elements(index, taken) * itemsize * (_differ(stored, taken) | (master != itemsize))
        parts = [
            (
                gather * each_use,
                background(self.forward, count, in_first) + background(self.backward, again, again_first),
            ),
            (gather * ~each_use, background(self.first, count, in_first)),
            (casting * each_use, self._time(count * self.forward + again * self.backward, compute=True)),
            (casting * ~each_use, self._time(count * self.first, compute=True)),
            (copy * each_use, self._memory(key, held.COPY)),
            (copy * ~each_use, self._memory(key, held.KEPT_COPY)),
        ]
        if self.program.facts[index].needs_gradient:
            gradients = [taker.input_gradient(slot) for taker in takers]
            each_pass, each_step, adding = self._reductions(index, share, storages, gradients)
            arising = self._elements(index, gradients)
            moved = arising * prices.cast_bytes(index) + 3 * master * adding * (1 - 1 / self.setting.passes)
            parts += [
                (each_pass, background(self.backward, count, in_first)),
                (each_step, background(self.last, count, in_first)),
                (moved * second, self._time(count * self.backward, compute=True)),
                (arising * itemsize, self._memory(key, held.GRADIENT)),
                (arising * master, self._memory(key, held.REDUCING)),
                (adding * master, self._memory(key, held.ACCUMULATOR)),
            ]
        amounts = self._amounts((len(storages), len(takers)), parts)
        if (
            self.setting.recipe is not None and len(storages) > 1
        ):  # tensor parallelism stores what it computes with
            parallel = {axis for axis, role in enumerate(self.setting.roles) if role == "tp"}
            amounts[_differ(_only(stored, parallel), _only(taken, parallel))] = np.inf
        return amounts

    def _bucket_share(self, index: int) -> float:
        """A unit's parameters share each collective, and so its latency."""
        unit = self.structure.unit_parameters[self.structure.unit_of[index]]
        sizes = {member: math.prod(self.prices.call(member).shape) for member in unit}
        return sizes[index] / max(sum(sizes.values()), 1)

    def _bucketed(
        self, index: int, itemsize: int, share: float, sources: list[Layout], targets: list[Layout]
    ) -> Floats:
        shape, paths = self.prices.call(index).shape, self.prices.tables.paths
        alone = paths(shape, itemsize).seconds(sources, targets)
        return share * alone + (1 - share) * paths(shape, itemsize, latency=False).seconds(sources, targets)

    def _reductions(
        self, index: int, share: float, storages: list[Storage], gradients: list[Layout]
    ) -> tuple[Floats, Floats, Floats]:
        """By storage and gradient: the seconds each pass, the seconds each step, and the accumulator's elements."""
        known: dict[Layout, int] = {}
        distinct = {gradient: number for number, gradient in enumerate(dict.fromkeys(gradients))}
        middle = np.array(
            [[known.setdefault(s.accumulator(g), len(known)) for g in distinct] for s in storages]
        )
        middle = middle[:, [distinct[gradient] for gradient in gradients]]
        master, between = self.prices.workload.master_itemsize(index), list(known)
        each_pass = self._bucketed(index, master, share, gradients, between)[
            np.arange(len(gradients)), middle
        ]
        each_step = self._bucketed(index, master, share, between, [s.layout for s in storages])
        return (
            each_pass,
            each_step[middle, np.arange(len(storages))[:, None]],
            self._elements(index, between)[middle],
        )


def _differ(first: Sequence[Layout], second: Sequence[Layout]) -> Any:
    codes: dict[Layout, int] = {}
    rows, columns = ([codes.setdefault(layout, len(codes)) for layout in side] for side in (first, second))
    return np.not_equal.outer(rows, columns)


def _only(layouts: Sequence[Layout], axes: set[int]) -> list[Layout]:
    return [
        Layout(tuple(tuple(axis for axis in dim if axis in axes) for dim in layout.dims))
        for layout in layouts
    ]
