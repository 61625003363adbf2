"""Minimises a sum of pairwise terms by eliminating one node at a time.

A transformer block is close to series-parallel, so the tables stay small and the answer is exact. Where a
table would outgrow the budget, the node is eliminated in several parts, which gives a lower bound instead.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from shardplan.solver.dual.ordering import Bucket, Ordering
from shardplan.solver.problem import Floats, Ints
from shardplan.solver.ragged import argmins, owners, ranges, starts_of

SMALL_TABLE = 1500
"""Tables up to this size are done many at a time, since a call to numpy costs more than they do."""
CHUNK = 1 << 16
"""The cells of a large table that are held at once."""


class Elimination:
    """An order of elimination, made once and replayed for each set of prices.

    Its *values* are the entries of all terms, given and made, and then one zero that pads short lists.
    """

    def __init__(self, ordering: Ordering) -> None:
        self.ordering = ordering
        self.given = ordering.starts[ordering.given]
        scopes = enumerate(ordering.scopes)
        self._constants = np.array([ordering.starts[term] for term, scope in scopes if not scope], int)
        by_level = sorted(ordering.buckets, key=lambda bucket: bucket.level)
        self._levels = [list(group) for _, group in itertools.groupby(by_level, lambda bucket: bucket.level)]
        self._steps: list[_Large | _Small] = []
        for buckets in self._levels:
            alike: dict[int, list[Bucket]] = {}
            for bucket in buckets:
                if bucket.cells > SMALL_TABLE:
                    self._steps.append(_Large(ordering, bucket))
                else:
                    alike.setdefault(max((len(bucket.terms) - 1).bit_length(), 2), []).append(bucket)
            self._steps += [_Small(ordering, group) for group in alike.values()]
        self.steps = len(self._steps) + 2 * len(self._levels)
        self.cells = sum(bucket.cells for bucket in ordering.buckets)

    def forward(self, given: Floats) -> Floats:
        """The values, given the entries of the nodes and pairs."""
        values = np.zeros(self.ordering.starts[-1] + 1)
        values[: self.given] = given
        for step in self._steps:
            step.forward(values)
        return values

    def least(self, values: Floats) -> float:
        """The sum of the terms that depend on no node: the minimum, if the ordering is exact."""
        return float(values[self._constants].sum())

    @cached_property
    def _choosers(self) -> list["_Chooser"]:
        return [_Chooser(self.ordering, buckets) for buckets in reversed(self._levels)]

    def choose(self, values: Floats) -> Ints:
        """The best choice if the ordering is exact."""
        choice = np.zeros(len(self.ordering.sizes), np.int64)
        for chooser in self._choosers:
            chooser.choose(values, choice)
        return choice

    def regrets(self, values: Floats) -> Floats:
        """For each given entry, at least how much more than the minimum a choice that uses it costs."""
        regrets = np.full(len(values), np.inf)
        regrets[self._constants] = 0
        with np.errstate(invalid="ignore"):  # NaN where a message is infinite
            for step in reversed(self._steps):
                step.backward(values, regrets)
        return regrets[: self.given]


class _Large:
    """One bucket, whose terms broadcast against each other."""

    def __init__(self, ordering: Ordering, bucket: Bucket) -> None:
        sizes = ordering.sizes
        scope = [bucket.node, *reversed(ordering.scopes[bucket.message])]
        self._shape = tuple(sizes[node] for node in scope)
        self._message = slice(*ordering.starts[bucket.message : bucket.message + 2])
        self._each = max(1, CHUNK // math.prod(self._shape[1:]))
        # A term within another's scope is added to that one first, which is cheaper than to the table.
        self._groups: list[list[tuple[tuple[int, ...], int, tuple[int, ...]]]] = []
        leaders: list[dict[int, int]] = []
        for term in sorted(bucket.terms, key=lambda term: -len(ordering.scopes[term])):
            strides = ordering.scopes[term]
            place = next((n for n, led in enumerate(leaders) if strides.keys() <= led.keys()), len(leaders))
            if place == len(leaders):
                leaders.append(strides)
                self._groups.append([])
            shape = tuple(sizes[node] if node in strides else 1 for node in scope)
            steps = tuple(8 * strides.get(node, 0) for node in scope)
            self._groups[place].append((shape, 8 * ordering.starts[term], steps))

    def _tables(self, values: Floats) -> Iterator[tuple[slice, Floats]]:
        sums = []
        for group in self._groups:
            first, *others = (_view(values, *term) for term in group)
            total = first.copy()
            for other in others:
                total += other
            sums.append(total)
        for start in range(0, self._shape[0], self._each):
            part = slice(start, start + self._each)
            table = sums[-1][part]
            for total in sums[-2::-1]:
                table = table + total[part]
            yield part, table

    def forward(self, values: Floats) -> None:
        message = values[self._message].reshape(self._shape[1:])
        message[...] = np.inf
        for _, table in self._tables(values):
            np.minimum(message, table[0] if len(table) == 1 else np.minimum.reduce(table), out=message)

    def backward(self, values: Floats, regrets: Floats) -> None:
        outside = regrets[self._message] - values[self._message]
        outside[~np.isfinite(outside)] = np.inf
        for part, table in self._tables(values):
            table += outside.reshape(self._shape[1:])
            for group in self._groups:
                belief = _least_onto(table, group[0][0])
                for term in group:
                    _view(regrets, *term)[part] = _least_onto(belief, term[0])


def _view(values: Floats, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Floats:
    return np.ndarray(shape, np.float64, values, offset, strides)


def _least_onto(table: Floats, shape: tuple[int, ...]) -> Floats:
    for axis in range(1, len(shape)):
        if shape[axis] < table.shape[axis]:
            table = np.minimum.reduce(table, axis, keepdims=True)
    return table


class _Small:
    """Buckets of one level. For each cell of their tables it lists the entries to add."""

    def __init__(self, ordering: Ordering, buckets: Sequence[Bucket]) -> None:
        scopes, starts, sizes = ordering.scopes, ordering.starts, ordering.sizes
        depth = max(len(bucket.terms) for bucket in buckets)
        width = 1 + max(len(scopes[bucket.message]) for bucket in buckets)
        firsts = np.full((depth, len(buckets)), starts[-1])
        strides = np.zeros((width, depth, len(buckets)), np.int64)
        shapes = np.ones((width, len(buckets)), np.int64)
        for number, bucket in enumerate(buckets):
            axes = {node: axis for axis, node in enumerate((bucket.node, *scopes[bucket.message]))}
            for node, axis in axes.items():
                shapes[axis, number] = sizes[node]
            for place, term in enumerate(bucket.terms):
                firsts[place, number] = starts[term]
                for node, stride in scopes[term].items():
                    strides[axes[node], place, number] = stride
        entries, counts = firsts, np.ones(len(buckets), np.int64)
        for axis in reversed(range(width)):
            self._lengths = shapes[axis].repeat(counts)
            counts = counts * shapes[axis]
            entries = entries.repeat(self._lengths, axis=1)
            entries += strides[axis].repeat(counts, axis=1) * ranges(0, self._lengths)
        self._entries, self._firsts = entries, starts_of(self._lengths)[:-1]
        self._messages = ranges(np.array([starts[bucket.message] for bucket in buckets]), counts // shapes[0])

    def forward(self, values: Floats) -> None:
        values[self._messages] = np.minimum.reduceat(np.add.reduce(values.take(self._entries)), self._firsts)

    def backward(self, values: Floats, regrets: Floats) -> None:
        belief = np.add.reduce(values.take(self._entries))
        belief += (regrets[self._messages] - values[self._messages]).repeat(self._lengths)
        belief[np.isnan(belief)] = np.inf
        for entries in self._entries:
            np.minimum.at(regrets, entries, belief)


class _Chooser:
    """Gives the nodes of one level their best options, once the higher levels have theirs."""

    def __init__(self, ordering: Ordering, buckets: Sequence[Bucket]) -> None:
        uses = [(bucket.node, term) for bucket in buckets for term in bucket.terms]
        self._nodes, place = np.unique([node for node, _ in uses], return_inverse=True)
        sizes = np.array([ordering.sizes[node] for node in self._nodes.tolist()])
        scopes = [ordering.scopes[term] for _, term in uses]
        self._members = np.array([node for scope in scopes for node in scope])
        self._strides = np.array([stride for scope in scopes for stride in scope.values()])
        self._scope_starts = starts_of(np.array([len(scope) for scope in scopes]))[:-1]
        self._starts = starts_of(sizes)
        self._use = owners(sizes[place])
        self._slots = ranges(self._starts[place], sizes[place])
        own = np.array([(ordering.starts[term], ordering.scopes[term][node]) for node, term in uses])
        self._entries = own[self._use, 0] + own[self._use, 1] * ranges(0, sizes[place])

    def choose(self, values: Floats, choice: Ints) -> None:
        offsets = np.add.reduceat(choice[self._members] * self._strides, self._scope_starts)
        costs = np.bincount(self._slots, values[offsets[self._use] + self._entries])
        choice[self._nodes] = argmins(costs, self._starts)
