"""The order in which nodes are eliminated, and the terms that each one adds up.

networkx's treewidth heuristics go by degree or fill-in. This order needs the tables' sizes, and splits large ones.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

Strides = dict[int, int]
"""For each node that a term depends on, how far apart its entries for successive options lie."""

WIDEST = 24
"""Nodes with more neighbours than this are not told apart."""


@dataclass(frozen=True, slots=True)
class Bucket:
    """Adds up some terms and minimises over a node, which gives a new term: its message."""

    node: int
    terms: list[int]
    message: int
    cells: int
    level: int
    """It needs only messages from lower levels."""


class Ordering:
    """The terms are one for each node, one for each pair, and then the messages, end to end in one array.

    A node whose table would have more cells than `budget`, or than `triple_budget` if it is over only three
    nodes, is *split* into several buckets. After more than `max_splits` of those the ordering is left unfinished.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        pairs: Iterable[Sequence[int]],
        budget: int,
        triple_budget: int = 0,
        max_splits: float = math.inf,
    ) -> None:
        self._budgets = budget, max(budget, triple_budget)
        self.sizes = sizes
        self.scopes: list[Strides] = []
        self.starts = [0]
        self.buckets: list[Bucket] = []
        self._touching: list[set[int]] = [set() for _ in sizes]
        self.splits = 0
        self._around: list[dict[int, int]] = [{} for _ in sizes]
        for node in range(len(sizes)):
            self._add_term((node,))
        for pair in pairs:
            self._add_term(pair)
        self.given = len(self.scopes)
        self._levels = [0] * len(sizes)

        latest: list[tuple[int, ...] | None] = [self._urgency(node) for node in range(len(sizes))]
        queue = [entry for entry in latest if entry and sizes[entry[-1]] > 1]
        heapq.heapify(queue)
        while queue and self.splits <= max_splits:
            entry = heapq.heappop(queue)
            node = entry[-1]
            if entry is not latest[node]:
                continue
            latest[node] = None
            neighbours = [other for other in self._around[node] if other != node]
            parts = self._parts(node) if entry[0] else [sorted(self._touching[node])]
            self.splits += len(parts) - 1
            for terms in parts:
                self._add_bucket(node, terms)
            for other in neighbours:
                self._levels[other] = max(self._levels[other], self._levels[node] + 1)
                latest[other] = entry = self._urgency(other)
                heapq.heappush(queue, entry)

    def _urgency(self, node: int) -> tuple[int, ...]:
        """Small tables first. Among those of about one size, low levels first, which keeps levels few."""
        around = self._around[node]
        if len(around) > WIDEST:
            return 1, 3, 1000, 0, node
        cells = self._cells(around)
        size = max(cells.bit_length(), 8 if len(around) <= 3 else 0)
        return not self._fits(around), min(max(len(around), 3), 4), size, self._levels[node], node

    def _fits(self, scope: Collection[int]) -> bool:
        return self._cells(scope) <= self._budgets[len(scope) <= 3]

    def _cells(self, scope: Iterable[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, scope))

    def _add_term(self, nodes: Sequence[int]) -> None:
        scope: Strides = {}
        step, term = 1, len(self.scopes)
        for node in reversed(nodes):
            if self.sizes[node] > 1:
                scope[node] = scope.get(node, 0) + step
                step *= self.sizes[node]
        for node in scope:
            self._touching[node].add(term)
            around = self._around[node]
            for other in scope:
                around[other] = around.get(other, 0) + 1
        self.scopes.append(scope)
        self.starts.append(self.starts[-1] + step)

    def _parts(self, node: int) -> list[list[int]]:
        parts: list[tuple[set[int], list[int]]] = []
        for term in sorted(self._touching[node], key=lambda term: (-len(self.scopes[term]), term)):
            scope = self.scopes[term].keys()
            for joined, terms in parts[-WIDEST:]:
                if scope <= joined or self._fits(scope | joined):
                    joined.update(scope)
                    terms.append(term)
                    break
            else:
                parts.append((set(scope), [term]))
        return [terms for _, terms in parts]

    def _add_bucket(self, node: int, terms: list[int]) -> None:
        joined: set[int] = set()
        for term in terms:
            scope = self.scopes[term]
            joined.update(scope)
            for member in scope:
                self._touching[member].remove(term)
                around = self._around[member]
                for other in scope:
                    if around[other] == 1:
                        del around[other]
                    else:
                        around[other] -= 1
        self.buckets.append(Bucket(node, terms, len(self.scopes), self._cells(joined), self._levels[node]))
        joined.remove(node)
        self._add_term(sorted(sorted(joined), key=self.sizes.__getitem__))  # numpy likes a long last axis
