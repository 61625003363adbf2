"""The ways in which one block can hold what its backward needs, from keeping all to running all again.

At a given price of memory, the cheapest set of tensors to keep is a minimum cut between the block's operands and the
tensors that backward reads. Varying the price gives every corner of the curve of time against memory.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from shardplan.pricing.remaking import can_compute_again, can_gather_again
from shardplan.pricing.routes import Route, Routes
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.saved_tensors import is_written, possible_fates

RESULT = -1
Key = tuple[int, int]
"""A node, and the slot of an operand that it reshards or else RESULT."""


@dataclass(frozen=True, slots=True)
class Policy:
    """For one micro-batch. Nodes count from the block's start, so that it holds for every block of its kind."""

    seconds: float
    """What it adds to backward."""
    kept: Mapping[int, int]
    """By node, the bytes that stay on the device."""
    remade: tuple[int, ...] = ()
    offloaded: tuple[int, ...] = ()
    offloaded_bytes: int = 0
    is_whole: bool = False
    """The whole block runs again."""

    @property
    def nbytes(self) -> int:
        return sum(self.kept.values())


@dataclass(frozen=True, slots=True)
class _Tensor:
    nbytes: int
    seconds: float | None = None
    """To make it again, if that can be done."""
    operands: tuple[Key, ...] = ()
    may_keep: bool = True


class BlockTensors:
    """With `holds_inputs`, a stage has received the block's inputs and keeps them whatever the block does."""

    def __init__(self, routes: Routes, block: range, *, holds_inputs: bool) -> None:
        self._routes, self._block, self._holds_inputs = routes, block, holds_inputs
        self._may = possible_fates(routes.config.workload)
        self._tensors: dict[Key, _Tensor] = {}
        self._stashes = Counter[int]()
        saved: list[Key | None] = []
        for index in block:
            facts = routes.analysis.facts[index]
            saved += (
                self._operand(index, route) for route in routes.into(index) if route.slot in facts.saved
            )
            saved += [self._value(index)] * facts.saves_output
            self._stashes[index - block.start] = routes.cost(index).stash_bytes * facts.needs_gradient
        self._saved = [key for key in dict.fromkeys(saved) if key]

    def keeping_all(self) -> Policy:
        return self._policy({key for key, tensor in self._tensors.items() if not tensor.may_keep})

    def whole(self) -> Policy:
        routes, block, workload = self._routes, self._block, self._routes.config.workload
        replayed = workload.replays(Recompute(len(routes.structure.blocks))).replayed.intersection(block)
        sources = {route.source for index in replayed for route in routes.into(index)}
        inputs = {key for source in sources if source not in block and (key := self._value(source))}
        while regathered := {key for key in inputs if not self._tensors[key].may_keep}:
            inputs = inputs - regathered | {
                each for key in regathered for each in self._tensors[key].operands
            }
        seconds = sum(forward_seconds(routes, index) for index in sorted(replayed))
        return Policy(seconds, self._by_node(sorted(inputs)), is_whole=True)

    def corners(self) -> list[Policy]:
        """Each is the fastest that keeps so little, from keeping all to the leanest."""
        fastest = self.keeping_all()
        total = sum(tensor.seconds or 0.0 for tensor in self._tensors.values())
        if not (total and self._saved and fastest.nbytes):
            return [fastest]
        cut = _MinimumCut(self._tensors, self._saved, total)

        def between(fast: Policy, lean: Policy) -> Iterator[Policy]:
            if lean.nbytes >= fast.nbytes:
                return
            price = (lean.seconds - fast.seconds) / (fast.nbytes - lean.nbytes)
            middle = self._policy(cut.remade(price))
            gain = fast.seconds - middle.seconds + price * (fast.nbytes - middle.nbytes)
            if gain > 1e-4 * total and lean.nbytes < middle.nbytes < fast.nbytes:
                yield from between(fast, middle)
                yield from between(middle, lean)
            else:
                yield lean

        return [fastest, *between(fastest, self._policy(cut.remade(100 * total / fastest.nbytes)))]

    def offloading(self, policy: Policy, most_bytes: float) -> Policy:
        """As much of what the policy keeps as is within `most_bytes`, large tensors first."""
        sizes = {
            node: n for node, n in policy.kept.items() if self._block.start + node in self._may.offloaded
        }
        ordered = sorted((node for node in sizes if sizes[node]), key=lambda node: -sizes[node])
        best: tuple[int, list[int]] = 0, []
        for first in range(len(ordered)):
            total, taken = 0, list[int]()
            for node in ordered[first:]:
                if total + sizes[node] <= most_bytes and sizes[node] > most_bytes / 100:
                    total, taken = total + sizes[node], [*taken, node]
            best = max(best, (total, taken), key=lambda each: each[0])
        kept = {node: nbytes for node, nbytes in policy.kept.items() if node not in best[1]}
        return replace(policy, kept=kept, offloaded=tuple(best[1]), offloaded_bytes=best[0])

    def _policy(self, remade: set[Key]) -> Policy:
        needed, waiting = set[Key](), list(self._saved)
        while waiting:
            if (key := waiting.pop()) not in needed:
                needed.add(key)
                waiting += self._tensors[key].operands if key in remade else ()
        again = sorted(needed & remade)
        named = (node for node, slot in again if slot == RESULT or self._tensors[node, slot].may_keep)
        return Policy(
            sum(self._tensors[key].seconds or 0.0 for key in again),
            self._by_node(sorted(needed - remade)) + self._stashes,
            tuple(node - self._block.start for node in named),
        )

    def _by_node(self, keys: list[Key]) -> Counter[int]:
        found = Counter[int]()
        for key in keys:
            found[key[0] - self._block.start] += self._tensors[key].nbytes
        return found

    def _operand(self, index: int, route: Route) -> Key | None:
        if not route.forward:
            return self._value(route.source)
        if (key := (index, route.slot)) not in self._tensors:
            tensor = _Tensor(route.forward[-1].output_bytes)
            if route.regathered or (self._may_remake(index) and can_gather_again(self._routes, index, route)):
                seconds, source = sum(step.seconds for step in route.forward), self._value(route.source)
                tensor = _Tensor(tensor.nbytes, seconds, (source,) if source else (), not route.regathered)
            self._tensors[key] = tensor
        return key

    def _value(self, index: int) -> Key | None:
        """None for what is in memory whatever this block does, such as a weight or another block's operand."""
        routes, analysis, block = self._routes, self._routes.analysis, self._block
        facts, row = analysis.facts[index], analysis.rows[index]
        is_held = index not in block and (self._holds_inputs or analysis.readers[index][-1][0] >= block.stop)
        if analysis.nodes[index].is_source or facts.is_table or facts.is_weight or is_held:
            return None
        if row.kernel == "view":
            return self._operand(index, routes.into(index)[0])
        if (key := (index, RESULT)) not in self._tensors:
            cost = routes.cost(index)
            tensor = _Tensor(cost.output_bytes)
            if self._may_remake(index) and can_compute_again(routes, index):
                operands = tuple(filter(None, (self._operand(index, route) for route in routes.into(index))))
                seconds = max(cost.forward_seconds, cost.forward_host_seconds)
                tensor = _Tensor(
                    cost.output_bytes, seconds, operands, is_written(routes.config.workload, index)
                )
            self._tensors[key] = tensor
        return key

    def _may_remake(self, index: int) -> bool:
        return index in self._block and index in self._may.remade


def forward_seconds(routes: Routes, index: int) -> float:
    """One operator with the collectives for which it waits."""
    cost, total = routes.cost(index), 0.0
    for route in routes.into(index):
        if pieces := route.pieces:
            total += pieces.number * (pieces.seconds - pieces.hidden_seconds)
        else:
            total += sum(step.seconds for step in route.forward)
    return total + cost.forward_seconds + sum(c.seconds - c.hidden_seconds for c in cost.forward_collectives)


class _MinimumCut:
    """As a linear program, whose corners are whole numbers. A tensor has a column for keeping and one for remaking."""

    def __init__(self, tensors: Mapping[Key, _Tensor], saved: list[Key], unit_seconds: float) -> None:
        import highspy  # slow to import, and most searches have memory to spare

        self._keys, self._unit_seconds = list(tensors), unit_seconds
        self._amounts = np.array([(each.nbytes, each.seconds or 0.0) for each in tensors.values()], float)
        self._highs = highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        allowed = np.array([(each.may_keep, each.seconds is not None) for each in tensors.values()], float)
        highs.addVars(allowed.size, np.zeros(allowed.size), allowed.ravel())
        column = {key: 2 * number for number, key in enumerate(tensors)}
        for key in saved:
            highs.addRow(1, math.inf, 2, np.array([column[key], column[key] + 1]), np.ones(2))
        for key, tensor in tensors.items():
            for operand in dict.fromkeys(tensor.operands):
                columns = np.array([column[operand], column[operand] + 1, column[key] + 1])
                highs.addRow(0, math.inf, 3, columns, np.array([1.0, 1.0, -1.0]))

    def remade(self, seconds_per_byte: float) -> set[Key]:
        costs = (self._amounts * [seconds_per_byte, 1]).ravel() / self._unit_seconds
        self._highs.changeColsCost(len(costs), np.arange(len(costs)), costs)
        self._highs.run()
        keeps, remakes = (np.reshape(self._highs.getSolution().col_value, (-1, 2)) > 0.5).T
        return {self._keys[number] for number in np.flatnonzero(remakes & ~keeps)}
