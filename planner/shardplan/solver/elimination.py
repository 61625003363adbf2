"""Minimises a sum of pairwise terms by eliminating one node at a time.

A transformer block is close to series-parallel, so the tables stay small and the answer is exact. Where a
table would outgrow the budget, the node is eliminated in several parts, which gives a lower bound instead.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardplan.solver.problem import Choice, Floats

TABLE_BUDGET = 1 << 18

Scope = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Bucket:
    node: int
    scope: Scope
    axis: int
    terms: tuple[tuple[int, tuple[int, ...]], ...]
    """Each term that it adds up, and the shape in which that term broadcasts."""


class Elimination:
    """An order of elimination, made once and replayed for each set of prices."""

    def __init__(
        self, sizes: Sequence[int], pairs: Sequence[tuple[int, int]], budget: int = TABLE_BUDGET
    ) -> None:
        """The terms are one for each node, then one for each pair."""
        self._sizes = sizes
        self._scopes: list[Scope] = [(node,) for node in range(len(sizes))] + list(pairs)
        self._given = len(self._scopes)
        self._buckets: list[_Bucket] = []
        touching: list[set[int]] = [set() for _ in sizes]
        for term, scope in enumerate(self._scopes):
            for node in scope:
                touching[node].add(term)

        def urgency(node: int) -> tuple[int, int, int]:
            joined = self._joined(touching[node])
            return max(len(joined), 3), self._cells(joined), node

        queue = [urgency(node) for node in range(len(sizes))]
        heapq.heapify(queue)
        while queue:
            entry = heapq.heappop(queue)
            node = entry[-1]
            if not touching[node] or entry != urgency(node):
                continue
            neighbours = [other for other in self._joined(touching[node]) if other != node]
            for terms in self._parts(touching[node], budget):
                for term in terms:
                    for other in self._scopes[term]:
                        touching[other].discard(term)
                for other in self._add_bucket(node, terms):
                    touching[other].add(len(self._scopes) - 1)
            for other in neighbours:
                heapq.heappush(queue, urgency(other))

    def _joined(self, terms: Iterable[int]) -> Scope:
        return tuple(sorted({node for term in terms for node in self._scopes[term]}))

    def _cells(self, scope: Scope) -> int:
        return math.prod(self._sizes[node] for node in scope)

    def _parts(self, terms: set[int], budget: int) -> list[list[int]]:
        parts: list[list[int]] = []
        for term in sorted(terms, key=lambda term: (-len(self._scopes[term]), term)):
            for part in parts:
                if self._cells(self._joined([*part, term])) <= max(budget, self._cells(self._joined(part))):
                    part.append(term)
                    break
            else:
                parts.append([term])
        return parts

    def _add_bucket(self, node: int, terms: list[int]) -> Scope:
        scope = self._joined(terms)
        shapes = [tuple(self._sizes[n] if n in self._scopes[term] else 1 for n in scope) for term in terms]
        self._buckets.append(_Bucket(node, scope, scope.index(node), tuple(zip(terms, shapes, strict=True))))
        self._scopes.append(tuple(other for other in scope if other != node))
        return self._scopes[-1]

    def _forward(self, given: Sequence[Floats]) -> tuple[float, list[Floats], list[Floats]]:
        terms, tables = list(given), []
        least = 0.0
        for bucket in self._buckets:
            (term, shape), *others = bucket.terms
            table = terms[term].reshape(shape)
            for term, shape in others:
                table = table + terms[term].reshape(shape)
            tables.append(table)
            terms.append(np.minimum.reduce(table, bucket.axis))
            if len(bucket.scope) == 1:
                least += float(terms[-1])
        return least, tables, terms

    def minimise(self, terms: Sequence[Floats]) -> tuple[float, Choice]:
        """A lower bound on the sum, and a choice that reaches it unless a node was split."""
        least, tables, _ = self._forward(terms)
        choice: list[int | slice] = [slice(None)] * len(self._sizes)
        costs: Floats | None = None
        for number in reversed(range(len(tables))):
            bucket = self._buckets[number]
            row = tables[number][tuple(choice[node] for node in bucket.scope)]
            costs = row if costs is None else costs + row
            if number == 0 or self._buckets[number - 1].node != bucket.node:
                choice[bucket.node], costs = int(costs.argmin()), None
        return least, tuple(choice)  # type: ignore[arg-type]

    def regrets(self, given: Sequence[Floats]) -> list[Floats]:
        """For each entry of each term, at least how much more than the minimum a choice that uses it costs."""
        _, tables, terms = self._forward(given)
        regrets: dict[int, Floats] = {}
        for number in reversed(range(len(tables))):
            bucket, message = self._buckets[number], self._given + number
            with np.errstate(invalid="ignore"):
                outside = np.expand_dims(regrets.pop(message, 0.0) - terms[message], bucket.axis)
                belief = np.nan_to_num(tables[number] + outside, nan=np.inf, posinf=np.inf)
            for term, _ in bucket.terms:
                axes = tuple(axis for axis, node in enumerate(bucket.scope) if node not in self._scopes[term])
                regrets[term] = belief.min(axis=axes)
        return [regrets[term] for term in range(self._given)]
