"""How often each site and edge occurs in a pass, and how many of its copies hold memory at each moment.

None of that depends on the mesh. It is counted block by block, with and without recompute, so that the
counts for any number of recomputed blocks are a sum of two entries.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardplan.plans.prices import Prices
from shardplan.plans.recompute import Recompute
from shardplan.plans.routes import may_regather
from shardplan.plans.weights import backward_units
from shardplan.search import holdings as held
from shardplan.solver.problem import Floats

EdgeKey = tuple[int, int, int]
"""The source's site, the reader's site and the slot."""

# The times that an edge's tensor moves again in backward: for a replay, as a regathered activation, as a
# weight, and as a weight that backward needs first of all.
REPLAYS, REGATHERS, AGAIN, AGAIN_AT_ONCE = _EDGE_COUNTS = range(4)


@dataclass(frozen=True, slots=True)
class Counts:
    replays: Floats
    """By site: the copies that compute twice."""
    edge_repeats: Floats
    """By edge and reason."""
    site_held: Floats
    edge_held: Floats
    """By site or edge, holding, and moment."""


class Census:
    def __init__(self, prices: Prices) -> None:
        """Any prices of the workload will do."""
        workload = prices.workload
        self._program, self._structure = program, structure = workload.program, workload.structure
        example = tuple(workload.sizes(program.example_batch).items())
        self._prices = Prices(replace(prices.setting, symbols=example), prices.tables)
        self._moments = held.moments(self._prices)
        self.moments = len(self._moments.positions)
        self.copies: Floats = np.array(structure.copies, np.float64)
        self.readers: dict[EdgeKey, list[int]] = {}
        for index in program.operators:
            for slot, source in program.edges(index):
                key = structure.site_of[source], structure.site_of[index], slot
                self.readers.setdefault(key, []).append(index)
        self.edges = list(self.readers)
        self.numbers = {key: number for number, key in enumerate(self.edges)}
        self.edge_copies = np.array([len(readers) for readers in self.readers.values()], np.float64)
        first = [self._edge(*program.readers[index][0]) for index in structure.unit_parameters[0]]
        self.in_first_unit = np.bincount(np.array(first, np.intp), minlength=len(self.edges)).astype(
            np.float64
        )
        self._sums: dict[Recompute, list[Floats]] = {}

    def counts(self, recompute: Recompute) -> Counts:
        total, blocks = len(self._structure.blocks), recompute.blocks
        if blocks in (0, total):
            return Counts(*(sums[-1] for sums in self._running_sums(recompute)))
        pairs = zip(self._running_sums(Recompute(total)), self._running_sums(Recompute()), strict=True)
        return Counts(*(full[blocks - 1] + none[-1] - none[blocks - 1] for full, none in pairs))

    def held_by_site(self, site_held: Floats, edge_held: Floats) -> Floats:
        """A kept operand counts as its maker's result."""
        found = site_held.copy()
        np.add.at(found[:, held.OUTPUT], [maker for maker, _, _ in self.edges], edge_held[:, held.OPERAND])
        return found

    def by_blocks(self, recompute: Recompute) -> list[Counts]:
        """Over the first block, the first two, and so on. `recompute` is for all blocks or for none."""
        return [Counts(*sums) for sums in zip(*self._running_sums(recompute), strict=True)][:-1]

    def _edge(self, index: int, slot: int) -> int:
        source, site_of = self._program.operands[index][slot], self._structure.site_of
        assert source is not None
        return self.numbers[site_of[source], site_of[index], slot]

    def _running_sums(self, recompute: Recompute) -> list[Floats]:
        """Each of the counts over the first block, the first two, and so on; and last over the whole model."""
        if recompute not in self._sums:
            prices = Prices(replace(self._prices.setting, recompute=recompute), self._prices.tables)
            self._sums[recompute] = [*self._repeats(prices), *self._holds(prices)]
        return self._sums[recompute]

    def _repeats(self, prices: Prices) -> tuple[Floats, Floats]:
        program, structure, setting = self._program, self._structure, prices.setting
        twice = [(i, structure.site_of[i]) for i in setting.replayed - setting.replays.spared]
        moves = [(i, self._edge(i, slot), REPLAYS) for i in setting.replayed for slot, _ in program.edges(i)]
        for number, ((_, _, slot), readers) in enumerate(self.readers.items()):
            if may_regather(setting, readers[0], slot) or may_regather(setting, readers[-1], slot):
                moves += [(i, number, REGATHERS) for i in readers if may_regather(setting, i, slot)]
        for index, unit in backward_units(setting).items():
            reader, slot = program.readers[index][0]
            reasons = (AGAIN, AGAIN_AT_ONCE) if unit == len(structure.units) - 1 else (AGAIN,)
            moves += [(reader, self._edge(reader, slot), reason) for reason in reasons]
        return (
            self._summed(twice, (len(structure.sites),), 1.0),
            self._summed(moves, (len(self.edges), len(_EDGE_COUNTS)), 1.0),
        )

    def _holds(self, prices: Prices) -> tuple[Floats, Floats]:
        site_of = self._structure.site_of
        owned = [(int(hold.start), hold) for hold in held.activation_holds(prices, self._moments)]
        owned += [(hold.node, hold) for hold in held.parameter_holds(prices)]
        at_sites = [(owner, hold) for owner, hold in owned if hold.slot is None]
        at_edges = [(owner, hold) for owner, hold in owned if hold.slot is not None]
        return (
            self._summed(
                [(owner, site_of[hold.node], hold.what) for owner, hold in at_sites],
                (len(self._structure.sites), len(held.SITE_HOLDINGS), self.moments),
                self._alive(hold for _, hold in at_sites),
            ),
            self._summed(
                [(owner, self._edge(hold.node, hold.slot or 0), hold.what) for owner, hold in at_edges],
                (len(self.edges), len(held.EDGE_HOLDINGS), self.moments),
                self._alive(hold for _, hold in at_edges),
            ),
        )

    def _alive(self, holds: Iterable[held.Hold]) -> Floats:
        spans = np.array([(hold.start, hold.end) for hold in holds], np.float64).reshape(-1, 2)
        positions = np.array(self._moments.positions)
        return ((spans[:, :1] <= positions) & (positions < spans[:, 1:])).astype(np.float64)

    def _summed(self, entries: Sequence[tuple[int, ...]], shape: tuple[int, ...], amounts: Any) -> Floats:
        """An entry is the node whose block it counts for, and then its place."""
        block_of, outside = self._structure.block_of, len(self._structure.blocks)
        sums = np.zeros((outside + 1, *shape))
        if entries:
            owners, *places = zip(*entries, strict=True)
            blocks = [block_of.get(owner, outside) for owner in owners]
            np.add.at(sums, (np.array(blocks), *map(np.array, places)), amounts)
        return np.cumsum(sums, axis=0, out=sums)


def census_of(prices: Prices) -> Census:
    return prices.workload.once("census", lambda: Census(prices))
