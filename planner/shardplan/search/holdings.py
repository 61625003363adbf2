"""Memory as sums that the solver can limit: what each site and edge holds at a few moments of a pass.

The simulator follows every tensor and has the last word. These sums leave out only short-lived buffers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.plans.prices import Prices
from shardplan.plans.weights import backward_units
from shardplan.strategies.chunks import Chunk
from shardplan.strategies.fanout import FAN_OUT

# What a site holds
OUTPUT, STASH, AT_WORK = SITE_HOLDINGS = range(3)
# What an edge holds. A reader that shares a tensor which is counted already adds only its own resharded copy.
# The last five are on the edge from a parameter.
OPERAND, OWN_COPY, KEPT_COPY, COPY, GRADIENT, REDUCING, ACCUMULATOR = EDGE_HOLDINGS = range(7)


class Hold(NamedTuple):
    """Something alive at the positions from `start` up to `end`. Backward passes them from high to low."""

    node: int
    slot: int | None
    """The operand of that node, if it is an edge that holds this."""
    what: int
    start: float
    end: float = math.inf


@dataclass(frozen=True)
class Moments:
    """Where the peak can be: at the largest operator after the blocks or in the last, or at a large reduction."""

    working: list[int]
    reducing: list[int]
    positions: list[float]
    """A unit's reduction starts when all its operators are done, as if at a position just before them."""


def moments(prices: Prices) -> Moments:
    program, structure = prices.program, prices.workload.structure
    inference = prices.workload.options.inference

    def size(index: int) -> int:
        call, row, facts = prices.call(index), program.rows[index], program.facts[index]
        counts = row.kernel != "view" and (facts.needs_gradient or inference)
        return counts * (row.moved_bytes(call) + row.workspace_bytes(call, facts.operand_gradients))

    last = structure.blocks[-1] if structure.blocks else range(program.operators[0], program.operators[0])
    working = [max(reversed(span), key=size) for span in (range(last.stop, len(program.nodes)), last) if span]
    if isinstance(program, Chunk):  # the second position has what a pass in flight holds
        busiest = working[:1] if program.is_last else working[-1:]
        return Moments(busiest, [], [*busiest, len(program.nodes) - 0.25])
    weights = [sum(map(prices.workload.elements, unit)) for unit in structure.unit_parameters]
    order = range(len(weights))
    largest = {max(order, key=weights.__getitem__), max(reversed(order), key=weights.__getitem__)}
    reducing = [] if inference else sorted(largest)
    return Moments(working, reducing, [*working, *(structure.units[unit].start - 0.5 for unit in reducing)])


def activation_holds(prices: Prices, when: Moments) -> Iterator[Hold]:
    program, setting = prices.program, prices.setting
    counted = {index for index, node in enumerate(program.nodes) if node.is_source}

    def is_first(source: int) -> bool:
        root = program.roots[source]
        return root not in counted and (
            root == source or math.prod(prices.call(source).shape) <= math.prod(prices.call(root).shape)
        )

    for index in program.operators:
        facts, block = program.facts[index], setting.recomputed.get(index)
        end = math.inf if block is None else block.stop - 0.5
        if index in setting.replayed and block is not None:
            for _, source in program.edges(index):
                if source not in block and is_first(source):
                    counted.add(program.roots[source])
                    yield Hold(source, None, OUTPUT, end)
        if index in setting.replays.spared:
            yield Hold(index, None, STASH, end)
            if index in setting.replays.held:
                yield Hold(index, None, OUTPUT, end)
        if not facts.needs_gradient:
            continue
        yield Hold(index, None, STASH, index, end)
        if facts.saves_output:
            counted.add(index)
            yield Hold(index, None, OUTPUT, index, end)
        for slot in facts.saved:
            saved = program.operands[index][slot]
            if saved is None or program.is_parameter(saved):
                continue
            first = is_first(saved)
            if (
                program.nodes[saved].op == FAN_OUT
                and saved not in counted
                and not program.facts[saved].is_weight
            ):
                if setting.recomputed.get(saved) == block:
                    yield Hold(saved, 0, OPERAND if first else OWN_COPY, index, end)
                first = False
            yield Hold(index, slot, OPERAND if first else OWN_COPY, index, end)
            counted.update((saved, program.roots[saved]))
    for index in when.working:
        yield Hold(index, None, AT_WORK, index, index + 0.5)
        if prices.workload.options.inference:
            for slot, source in program.edges(index):
                if not program.is_parameter(source) and is_first(source):
                    counted.add(program.roots[source])
                    yield Hold(index, slot, OPERAND, index, index + 0.5)


def parameter_holds(prices: Prices) -> Iterator[Hold]:
    """As in a step of one pass. With more, every accumulator is always there."""
    program, structure = prices.program, prices.workload.structure
    needed, units = backward_units(prices.setting), structure.units

    def start(unit: int) -> float:
        return units[max(unit, 0)].start if unit < len(units) else math.inf

    for index in program.parameters:
        if not program.readers[index]:
            continue
        (reader, slot), unit = program.readers[index][0], structure.unit_of[index]
        yield Hold(reader, slot, KEPT_COPY, -math.inf)
        if index in needed:  # gathered one unit ahead, and kept until its own unit's operators are done
            yield Hold(reader, slot, COPY, start(unit), start(needed[index] + 2) - 0.5)
        elif prices.workload.options.inference:
            yield Hold(reader, slot, COPY, start(unit - 1), reader + 0.5)
        if program.facts[index].needs_gradient:
            yield Hold(reader, slot, GRADIENT, start(unit) - 0.5, reader)
            if unit:  # its reduction runs beside the next unit's operators
                yield Hold(reader, slot, REDUCING, start(unit - 1), start(unit))
            else:
                yield Hold(reader, slot, REDUCING, start(unit) - 0.5, start(unit))
            yield Hold(reader, slot, ACCUMULATOR, -math.inf, start(unit) - 0.5)
