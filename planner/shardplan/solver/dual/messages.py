"""Message passing (Kolmogorov's TRW-S), for networks too entangled to eliminate exactly.

It moves cost between edges and their nodes without changing what any choice costs, so that the terms' minima
add up to a lower bound. Nodes of one colour share no edge, so each colour is a few large array operations.

An *end* is one of an edge's two nodes, and a *slot* is an option at an end. A *flow* says, for each slot, how
much cost has moved from the edge to the node. Any flow gives a true bound, so single precision does no harm.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardplan.solver.network import Network
from shardplan.solver.problem import Floats, Ints
from shardplan.solver.ragged import alike, argmins, owners, ranges, starts_of

Singles = NDArray[np.float32]
CHUNK = 1 << 16
PADDED = np.unique(np.round(2 ** np.arange(0, 31, 0.5)).astype(np.int64))
"""Tables are padded to these sizes, so that many share a shape."""


@dataclass(frozen=True, slots=True)
class _Batch:
    """Edges of about one shape. The axes are the sender's option, the receiver's, and the edge."""

    lines: Ints
    columns: Ints
    """An entry is a line plus a column."""
    tables: Singles
    senders: Ints
    receivers: Ints


class _Side:
    """The ends at one colour's nodes of the edges that lead to earlier colours, or to later ones."""

    def __init__(self, network: Network, ends: Ints, slots: Ints, places: Ints, shares: Singles) -> None:
        mine, self.others = network.pairs.ravel()[ends], network.pairs.ravel()[ends ^ 1]
        widths, heights = network.sizes[mine], network.sizes[self.others]
        firsts = network.edge_starts[ends // 2]
        self._down, across = np.where(ends % 2, widths, 1), np.where(ends % 2, 1, heights)
        self.slots, self.places = ranges(slots[ends], widths), ranges(places[mine], widths)
        self.shares = shares[mine].repeat(widths)
        self._end = owners(widths)
        self._entries = firsts[self._end] + ranges(0, widths) * across[self._end]
        self.batches = []
        padded = PADDED[PADDED.searchsorted([heights, widths])]
        for group in alike(*padded):
            height, width = padded[:, group[0]]
            for part in np.array_split(group, min(len(group), 1 + len(group) * height * width // CHUNK)):
                line = np.minimum(np.arange(height)[:, None], heights[part] - 1)
                column = np.minimum(np.arange(width)[:, None], widths[part] - 1)
                lines, columns = (firsts[part] + line * self._down[part])[:, None], column * across[part]
                senders, receivers = (slots[ends[part] ^ 1] + line)[:, None], slots[ends[part]] + column
                tables = np.empty((height, width, len(part)), np.float32)
                self.batches.append(_Batch(lines, columns, tables, senders, receivers))

    def facing(self, values: Floats, choice: Ints) -> Floats:
        """For each slot, the edge's cost with the other node's choice."""
        entries: Ints = self._entries + (choice[self.others] * self._down)[self._end]
        return values.take(entries)


class _Colour:
    def __init__(self, network: Network, nodes: Ints, ends: list[Ints], slots: Ints, shares: Singles) -> None:
        self.nodes, self.sizes = nodes, network.sizes[nodes]
        self.starts, self.options = starts_of(self.sizes), ranges(network.starts[nodes], self.sizes)
        places = np.zeros(len(network.sizes), np.int64)
        places[nodes] = self.starts[:-1]
        self.earlier, self.later = (_Side(network, side, slots, places, shares) for side in ends)

    def add(self, own: Floats, earlier: Floats | Singles, later: Floats | Singles) -> Floats:
        """For each option, its own cost and that of its slots on both sides."""
        total: Floats = own[self.options] + np.bincount(self.earlier.places, earlier, len(self.options))
        total += np.bincount(self.later.places, later, len(self.options))
        return total


class Messages:
    """`values` are the entries' costs and `own` those of the options alone. All must be finite."""

    def __init__(self, network: Network) -> None:
        self._network = network
        sizes, nodes = network.sizes, network.pairs.ravel()
        colours = _colours(len(sizes), network.pairs)
        self._slots = starts_of(sizes[nodes])
        self._option = ranges(network.starts[nodes], sizes[nodes])
        # A loop is on neither side, so nothing ever flows out of it.
        step = colours[network.pairs[:, ::-1].ravel()] - colours[nodes]
        degrees = [np.bincount(nodes[side], minlength=len(sizes)) for side in (step < 0, step > 0)]
        shares = (1 / np.maximum(np.maximum(*degrees), 1)).astype(np.float32)
        self._colours = []
        for members in alike(colours):
            here = colours[nodes] == colours[members[0]]
            ends = [np.flatnonzero(side & here) for side in (step < 0, step > 0)]
            self._colours.append(_Colour(network, members, ends, self._slots, shares))
        self.batches = [b for colour in self._colours for b in colour.earlier.batches + colour.later.batches]

    def no_flow(self) -> Singles:
        return np.zeros(self._slots[-1], np.float32)

    def load(self, values: Floats) -> None:
        singles = values.astype(np.float32)
        np.nextafter(singles, np.float32(-np.inf), out=singles, where=singles > values)  # bounds stay true
        for batch in self.batches:
            singles.take(batch.lines + batch.columns, out=batch.tables, mode="clip")

    def sweep(self, own: Floats, flow: Singles) -> None:
        """Through the colours and back. Each node takes in cost from behind, and passes it on ahead."""
        for forward in (True, False):
            for colour in self._colours if forward else reversed(self._colours):
                behind, ahead = (colour.earlier, colour.later) if forward else (colour.later, colour.earlier)
                for batch in behind.batches:
                    flow[batch.receivers] = np.minimum.reduce(batch.tables - flow.take(batch.senders))
                if len(ahead.slots):
                    earlier, later = flow.take(colour.earlier.slots), flow.take(colour.later.slots)
                    belief = colour.add(own, earlier, later)
                    belief -= np.minimum.reduceat(belief, colour.starts[:-1]).repeat(colour.sizes)
                    passed = ahead.shares * belief.astype(np.float32).take(ahead.places)
                    flow[ahead.slots] = (later if forward else earlier) - passed

    def _gains(self, flow: Singles) -> Floats:
        return np.bincount(self._option, flow, self._network.options).astype(np.float64)

    def _residues(self, batch: _Batch, flow: Floats) -> Floats:
        """For each receiving slot, the least that is left on the edge."""
        least: Floats = np.minimum.reduce(batch.tables - flow.take(batch.senders))
        return least - flow.take(batch.receivers)

    def least(self, own: Floats, flow: Singles) -> float:
        """A lower bound on the sum, if the network has no loops."""
        wide, starts = flow.astype(np.float64), self._network.option_starts[:-1]
        batches = (batch for colour in self._colours for batch in colour.earlier.batches)
        edges = sum(self._residues(batch, wide).min(axis=0).sum() for batch in batches)
        return float(np.minimum.reduceat(own + self._gains(flow), starts).sum() + edges)

    def regrets(self, own: Floats, flow: Singles) -> Floats:
        """For each option, at least how much more than `least` a choice with it costs."""
        network, wide, extra = self._network, flow.astype(np.float64), np.zeros(len(flow))
        for batch in self.batches:
            residues = self._residues(batch, wide)
            extra[batch.receivers] = residues - residues.min(axis=0)
        beliefs = own + self._gains(flow)
        beliefs -= np.minimum.reduceat(beliefs, network.option_starts[:-1]).repeat(network.sizes)
        return beliefs + np.bincount(self._option, extra, len(own))

    @cached_property
    def _entry_slots(self) -> tuple[Ints, Ints, Ints]:
        heights, widths = self._network.sizes[self._network.pairs].T
        by_line = widths.repeat(heights)
        columns = ranges(self._slots[1::2].repeat(heights), by_line)
        return ranges(self._slots[:-1:2], heights), by_line, columns

    def shift(self, flow: Singles) -> Floats:
        """What a flow adds to each entry. Over any choice this sums to nothing."""
        (lines, lengths, columns), lost = self._entry_slots, -flow.astype(np.float64)
        return np.concatenate([self._gains(flow), lost.take(lines).repeat(lengths) + lost.take(columns)])

    def choose(self, values: Floats, own: Floats, choice: Ints, flow: Singles | None = None) -> Ints:
        """Colour by colour, each node takes its best option given its neighbours' choices.

        With a `flow`, that stands in for the choices of the later colours.
        """
        choice = choice.copy()
        for colour in self._colours:
            later = colour.later.facing(values, choice) if flow is None else flow.take(colour.later.slots)
            costs = colour.add(own, colour.earlier.facing(values, choice), later)
            choice[colour.nodes] = argmins(costs, colour.starts)
        return choice


def _colours(count: int, pairs: Ints) -> Ints:
    """A greedy colouring, busiest node first. networkx's `greedy_color` takes 3 to 15 times as long."""
    around: list[list[int]] = [[] for _ in range(count)]
    for first, second in pairs.tolist():
        around[first].append(second)
        around[second].append(first)
    colours = [-1] * count
    for node in sorted(range(count), key=lambda node: -len(around[node])):
        taken = {colours[other] for other in around[node]}
        colours[node] = next(itertools.filterfalse(taken.__contains__, itertools.count()))
    return np.array(colours)
