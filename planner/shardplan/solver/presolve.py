"""Rules that make a network smaller and keep its optimum."""

import time
from dataclasses import replace

import numpy as np

from shardplan.solver.dominance import undominated
from shardplan.solver.network import Network
from shardplan.solver.problem import Ints, Mask, Timeline
from shardplan.solver.ragged import owners, ranges, starts_of

WORTHWHILE = 0.9
"""Another round follows only if this one left at most this share of the entries."""


def presolve(network: Network, deadline: float) -> Network | None:
    """None if no choice is allowed."""
    while True:
        before = len(network.amounts)
        links = Links(network)
        kept = links.supported(fitting(network))
        if not network.counts(kept).all() or (contracted := links.contracted(kept)) is None:
            return None
        network = binding(contracted)
        if len(network.amounts) > before / 2 and time.monotonic() < deadline:
            kept = undominated(network, deadline)
            network = network if kept.all() else network.restricted(kept)
        if len(network.amounts) > WORTHWHILE * before or time.monotonic() > deadline:
            return network


def fitting(network: Network) -> Mask:
    """The allowed options that leave enough on the timeline for the least that the others need."""
    kept, timeline = network.allowed[: network.options].copy(), network.timeline
    if timeline is None:
        return kept
    usages, starts = network.member_usages, network.member_starts
    least = np.minimum.reduceat(usages, starts[:-1])
    slack = np.append(timeline.limit - timeline.profile(least), 0)
    live = timeline.intervals[:, 0] < timeline.intervals[:, 1]
    spare = np.where(live, least_between(slack, timeline.intervals), np.iinfo(np.int64).max)
    lengths = np.diff(starts)
    kept[network.member_options[usages - least.repeat(lengths) > spare.repeat(lengths)]] = False
    return kept


def least_between(values: Ints, intervals: Ints) -> Ints:
    """The least value in each interval that is not empty, from the minima over spans of 1, 2, 4, ..."""
    found = np.zeros(len(intervals), values.dtype)
    (low, high), span = intervals.T, 1
    while len(values):
        these = (span <= high - low) & (high - low < 2 * span)
        found[these] = np.minimum(values[low[these]], values[high[these] - span])
        values, span = np.minimum(values[:-span], values[span:]), 2 * span
    return found


def binding(network: Network) -> Network:
    """Without the moments at which even the largest usages fit."""
    timeline = network.timeline
    if timeline is None:
        return network
    most = np.maximum.reduceat(network.member_usages, network.member_starts[:-1])
    moments = np.flatnonzero(timeline.profile(most) > timeline.limit)
    rest = Timeline(np.searchsorted(moments, timeline.intervals), timeline.usages, timeline.limit)
    return replace(network, timeline=rest.condensed() if len(moments) else None)


class Links:
    """The allowed pairs of the edges that forbid some. A *slot* is an option at one end of such an edge."""

    def __init__(self, network: Network) -> None:
        self._network = network
        allowed, starts = network.allowed, network.edge_starts
        edges = np.flatnonzero(~np.logical_and.reduceat(allowed, starts)) if len(starts) else starts
        self._ends = ends = network.pairs[edges].ravel()
        self._slots = slots = starts_of(network.sizes[ends])
        self._option = ranges(network.starts[ends], network.sizes[ends])
        strict = np.zeros(len(network.starts) - 1, bool)
        strict[len(network.sizes) + edges] = True
        cells = np.flatnonzero(allowed & strict.repeat(np.diff(network.starts)))
        edge = owners(np.diff(cells.searchsorted(starts[edges]), append=len(cells)))
        down, across = np.divmod(cells - starts[edges][edge], network.sizes[ends[1::2]][edge])
        self._first, self._second = slots[:-1:2][edge] + down, slots[1::2][edge] + across

    def _partners(self, kept: Mask) -> Ints:
        """Forgets the pairs of options that are gone, and counts those left for each slot."""
        alive = kept[self._option]
        both = alive[self._first] & alive[self._second]
        self._first, self._second = self._first[both], self._second[both]
        count = len(alive)
        return np.bincount(self._first, minlength=count) + np.bincount(self._second, minlength=count)

    def supported(self, kept: Mask, rounds: int = 8) -> Mask:
        """Drops the options that have no partner on some edge. Contraction takes over on long chains."""
        kept = kept.copy()
        for _ in range(rounds):
            lonely = self._option[self._partners(kept) == 0]
            if not kept[lonely].any():
                break
            kept[lonely] = False
        return kept

    def contracted(self, kept: Mask) -> Network | None:
        """Joins the nodes of each edge that allows at most one partner for each kept option."""
        network, partners = self._network, self._partners(kept)
        if not len(partners):
            return network.restricted(kept)
        tight = np.flatnonzero(np.maximum.reduceat(partners, self._slots[:-1:2]) <= 1)
        partner = np.full(len(partners), -1)
        partner[self._first], partner[self._second] = self._option[self._second], self._option[self._first]

        # `follows` gives each node's option under each option of its `parent`, or -1 if there is none.
        count, sizes, firsts = len(network.sizes), network.sizes, network.option_starts[:-1]
        parent, end = _forest(count, self._ends, tight)
        child = end >= 0
        follows, widths = ranges(0, sizes[parent]), sizes[parent[child]]
        found = partner[ranges(self._slots[end[child]], widths)]
        follows[child.repeat(sizes[parent])] = np.maximum(found - firsts[child].repeat(widths), -1)
        while (parent[parent] != parent).any():
            places, lengths = starts_of(sizes[parent])[:-1], sizes[parent[parent]]
            middle = follows[ranges(places[parent], lengths)]
            follows = np.where(middle < 0, -1, follows[places.repeat(lengths) + middle])
            parent = parent[parent]

        lengths = sizes[parent]
        leading = ranges(firsts[parent], lengths)
        good = np.ones(network.options, bool)
        good[leading[(follows < 0) | ~kept[firsts.repeat(lengths) + follows]]] = False
        counts = network.counts(good)[parent]
        if not counts.all():
            return None
        return network.mapped(parent, counts, follows[good[leading]])


def _forest(count: int, ends: Ints, edges: Ints) -> tuple[Ints, Ints]:
    """A spanning forest of the edges: each node's parent, and the parent's end of the edge between them.

    networkx's breadth-first search gives the same forest in 1.7 to 3.5 times as long, in every round of presolve.
    """
    nodes = ends.tolist()
    around: dict[int, list[int]] = {}
    for edge in edges.tolist():
        around.setdefault(nodes[2 * edge], []).append(2 * edge)
        around.setdefault(nodes[2 * edge + 1], []).append(2 * edge + 1)
    parent, via, seen = list(range(count)), [-1] * count, set()
    for root in around:
        queue = [] if root in seen else [root]
        seen.add(root)
        for node in queue:
            for end in around[node]:
                if (other := nodes[end ^ 1]) not in seen:
                    seen.add(other)
                    parent[other], via[other] = node, end
                    queue.append(other)
    return np.array(parent), np.array(via)
