"""A Problem as flat arrays, which remembers what its options stand for as presolve makes it smaller."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from shardplan.solver.problem import Floats, Ints, Mask, Problem, Timeline
from shardplan.solver.ragged import owners, ranges, starts_of


@dataclass(frozen=True)
class Origin:
    """What the caller's nodes do under each option of the nodes that now stand for them."""

    owner: Ints
    """For each of the caller's nodes, the node that decides it."""
    options: Ints
    """For each of the caller's nodes in turn, its option under each option of its owner."""
    firsts: Ints
    """For each of the caller's nodes, where its options start among all the caller's."""
    count: int
    """The number of the caller's options."""


@dataclass(frozen=True)
class Network:
    """The *terms* are the nodes and then the edges. Each has *entries*: options, or pairs of them.

    Prices and totals have a place for each row and then for each moment of the timeline.
    """

    problem: Problem
    sizes: Ints
    pairs: Ints
    amounts: Floats
    """By entry and row."""
    origin: Origin
    timeline: Timeline | None
    barred: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Options that count as forbidden. Barring them is quicker than building a network without them."""
    _usages: dict[int, Floats] = field(default_factory=dict, init=False)

    @staticmethod
    def of(problem: Problem) -> "Network":
        sizes = np.array([len(amounts) for amounts in problem.nodes], np.int64)
        pairs = np.array([(edge.first, edge.second) for edge in problem.edges], np.int64).reshape(-1, 2)
        rows = problem.nodes[0].shape[1]
        tables = [*problem.nodes, *(edge.costs.reshape(-1, rows) for edge in problem.edges)]
        origin = Origin(np.arange(len(sizes)), ranges(0, sizes), starts_of(sizes)[:-1], int(sizes.sum()))
        timeline = problem.timeline and problem.timeline.condensed()
        return Network(problem, sizes, pairs, np.concatenate(tables, dtype=np.float64), origin, timeline)

    @cached_property
    def starts(self) -> Ints:
        """The first entry of each term."""
        return starts_of(np.concatenate([self.sizes, self.sizes[self.pairs].prod(axis=1)]))

    @property
    def option_starts(self) -> Ints:
        return self.starts[: len(self.sizes) + 1]

    @property
    def edge_starts(self) -> Ints:
        return self.starts[len(self.sizes) : -1]

    @property
    def options(self) -> int:
        return int(self.starts[len(self.sizes)])

    @property
    def rows(self) -> int:
        return int(self.amounts.shape[1])

    @cached_property
    def allowed(self) -> Mask:
        return np.asarray(np.isfinite(self.amounts.dot(np.ones(self.rows))))

    @cached_property
    def limits(self) -> Floats:
        """For each row and moment; zero where there is none."""
        limits = np.zeros(self.rows + (self.timeline.intervals.max() if self.timeline else 0))
        limits[list(self.problem.limits)] = list(self.problem.limits.values())
        limits[self.rows :] = self.timeline.limit if self.timeline else 0
        return limits

    @cached_property
    def limited(self) -> Mask:
        limited = np.arange(len(self.limits)) >= self.rows
        limited[list(self.problem.limits)] = True
        return limited

    @cached_property
    def member_starts(self) -> Ints:
        """Where each of the caller's nodes starts in `origin.options`."""
        return starts_of(self.sizes[self.origin.owner])

    @cached_property
    def member_options(self) -> Ints:
        """For each element of `origin.options`, the option of this network that it belongs to."""
        return ranges(self.starts[self.origin.owner], self.sizes[self.origin.owner])

    @cached_property
    def member_originals(self) -> Ints:
        """For each element of `origin.options`, its place among all the caller's options."""
        return np.add(self.origin.firsts.repeat(self.sizes[self.origin.owner]), self.origin.options)

    @cached_property
    def member_usages(self) -> Ints:
        """For each element of `origin.options`, its usage."""
        assert self.timeline is not None
        return self.timeline.usages.take(self.member_originals)

    def original(self, choice: Ints) -> Ints:
        """The same choice in the caller's nodes and options."""
        return self.origin.options.take(self.member_starts[:-1] + choice[self.origin.owner])

    @cached_property
    def _local_options(self) -> Ints:
        """For each of the caller's options, the option of its owner that stands for it, or -1."""
        found = np.full(self.origin.count, -1)
        found[self.member_originals] = ranges(0, self.sizes[self.origin.owner])
        return found

    def local(self, original: Ints) -> Ints:
        """A choice of the caller's options in this network's, with -1 at each node that has no such option."""
        found, choice = self._local_options.take(self.origin.firsts + original), np.zeros_like(self.sizes)
        choice[self.origin.owner] = found
        choice[self.origin.owner[found != choice[self.origin.owner]]] = -1
        return choice

    def within(self, base: "Network") -> Mask:
        """Which options of a network that this one was made from are still open here."""
        if self.origin is base.origin:
            return self.open
        here = self.open[self.member_options]
        firsts = base.starts[base.origin.owner].repeat(self.sizes[self.origin.owner])
        found = np.zeros(base.options, bool)
        found[(firsts + base._local_options.take(self.member_originals))[here]] = True
        return found

    @property
    def open(self) -> Mask:
        """The options that are not barred."""
        kept = np.ones(self.options, bool)
        kept[self.barred] = False
        return kept

    def counts(self, kept: Mask) -> Ints:
        """How many of these options each node has."""
        return np.add.reduceat(kept, self.option_starts[:-1], dtype=np.int64)

    def entries_with(self, kept: Mask) -> int:
        """About how many entries the network would have with only these options."""
        sizes = self.counts(kept)
        sizes[sizes == 1] = 0
        return int(sizes.sum() + sizes[self.pairs].prod(axis=1).sum())

    def only(self, kept: Mask) -> "Network":
        """With the other options barred."""
        network = copy.copy(self)  # keeps what is cached, none of which depends on the bars
        object.__setattr__(network, "barred", np.flatnonzero(~kept))
        return network

    def entries(self, choice: Ints) -> Ints:
        """The entry of each term that a choice uses. Leading axes of `choice` carry through."""
        first, second = self.pairs.T
        cells = choice[..., first] * self.sizes[second] + choice[..., second]
        return np.concatenate([choice, cells], axis=-1) + self.starts[:-1]

    def totals(self, choice: Ints) -> Floats:
        totals: Floats = self.amounts.take(self.entries(choice), axis=0).sum(axis=0)
        return totals if self.timeline is None else np.concatenate([totals, self.profile(choice)])

    def profile(self, choice: Ints) -> Ints:
        assert self.timeline is not None
        return self.timeline.profile(self.timeline.usages[self.origin.firsts + self.original(choice)])

    def cost(self, choice: Ints) -> float:
        if self.timeline and (self.profile(choice) > self.timeline.limit).any():
            return math.inf
        return self.problem.cost_of(self.amounts.take(self.entries(choice), axis=0).sum(axis=0))

    def cost_of(self, totals: Floats) -> float:
        """Rounding may hide a slight excess here, which `cost` sees."""
        overfull = (totals[self.rows :] > self.limits[self.rows :]).any()
        return math.inf if overfull else self.problem.cost_of(totals[: self.rows])

    def usages_at(self, moment: int) -> Floats:
        """What each option holds at one moment. Few moments ever get a price, so these are kept."""
        if moment not in self._usages:
            assert self.timeline is not None
            low, high = self.timeline.intervals.T
            live = ((low <= moment) & (moment < high)).repeat(self.sizes[self.origin.owner])
            usages = np.bincount(self.member_options, self.member_usages * live, self.options)
            self._usages[moment] = usages.astype(np.float64)
        return self._usages[moment]

    def priced(self, prices: Floats, count: int | None = None) -> Floats:
        """What each entry, or each of the first `count`, costs at these prices."""
        amounts, forbidden = self.amounts[:count], self._forbidden
        with np.errstate(invalid="ignore"):
            values: Floats = amounts[:, 0] * prices[0] if self.rows == 1 else amounts.dot(prices[: self.rows])
        values[forbidden[: forbidden.searchsorted(len(amounts))]] = values[self.barred] = np.inf
        for moment in (prices[self.rows :] > 0).nonzero()[0].tolist():
            values[: self.options] += prices[self.rows + moment] * self.usages_at(moment)
        return values

    @cached_property
    def _forbidden(self) -> Ints:
        return np.flatnonzero(~self.allowed)

    def restricted(self, kept: Mask) -> "Network":
        """With only the kept options, of which every node needs one."""
        return self.mapped(np.arange(len(self.sizes)), self.counts(kept), ranges(0, self.sizes)[kept])

    def mapped(self, owner: Ints, lengths: Ints, options: Ints) -> "Network":
        """Nodes with one owner become one node. `options` lists, for each node in turn, the option that it
        takes under each of its owner's `lengths` options.

        Nodes without a choice become one as well, loops go into their nodes, and parallel edges merge.
        """
        names, owner = np.unique(np.where(lengths == 1, -1, owner), return_inverse=True)
        sizes = np.empty(len(names), np.int64)
        sizes[owner] = lengths
        places, firsts = starts_of(lengths), starts_of(sizes)

        # Each edge is read from its lower owner to its higher, so parallel edges line up.
        flipped = owner[self.pairs[:, 0]] > owner[self.pairs[:, 1]]
        first, second = np.where(flipped[:, None], self.pairs[:, ::-1], self.pairs).T
        width = self.sizes[self.pairs[:, 1]]
        down, across = np.where(flipped, 1, width), np.where(flipped, width, 1)
        inner = (owner[first] == owner[second]) | (lengths[first] == 1)

        def side(nodes: Ints, counts: Ints) -> Ints:
            return options[ranges(places[nodes], counts)]

        def cells(edges: Ints) -> Ints:
            heights = lengths[first[edges]]
            by_line = edges.repeat(heights)
            lines = self.edge_starts[by_line] + side(first[edges], heights) * down[by_line]
            widths = lengths[second[by_line]]
            found = side(second[by_line], widths)
            if flipped[edges].any():
                found *= across[by_line].repeat(widths)
            found += lines.repeat(widths)
            return found

        outer = np.flatnonzero(~inner)
        joined = owner[first[outer]] * len(sizes) + owner[second[outer]]
        keys, leaders, merged = np.unique(joined, return_index=True, return_inverse=True)
        pairs = np.stack(np.divmod(keys, len(sizes)), axis=1)
        areas = sizes[pairs].prod(axis=1)
        edge_starts = starts_of(areas) + firsts[-1]
        amounts = np.zeros((edge_starts[-1], self.rows))
        self.amounts.take(cells(outer[leaders]), axis=0, out=amounts[firsts[-1] :], mode="clip")

        def add(targets: Ints, sources: Ints) -> None:
            if self.rows > 1:  # numpy scatters quickly only in one dimension
                targets = (targets[:, None] * self.rows + np.arange(self.rows)).ravel()
            np.add.at(amounts.ravel(), targets, self.amounts.take(sources, axis=0).ravel())

        later = leaders[merged] != np.arange(len(outer))
        add(ranges(edge_starts[merged[later]], areas[merged[later]]), cells(outer[later]))
        add(ranges(firsts[owner], lengths), self.option_starts[:-1].repeat(lengths) + options)
        counts = lengths[second[inner]]
        loop = np.flatnonzero(inner)[owners(counts)]
        step = ranges(0, counts)
        line = options[places[first[loop]] + step * (lengths[first[loop]] > 1)] * down[loop]
        column = options[places[second[loop]] + step] * across[loop]
        add(firsts[owner[second[loop]]] + step, self.edge_starts[loop] + line + column)

        before = self.origin.owner
        chosen = self.member_starts[:-1].repeat(lengths[before]) + side(before, lengths[before])
        origin = replace(self.origin, owner=owner[before], options=self.origin.options[chosen])
        return Network(self.problem, sizes, pairs, amounts, origin, self.timeline)
