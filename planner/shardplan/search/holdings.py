"""Memory as sums that the solver can limit: what each site and edge holds at a few moments of backward.

The simulator follows every tensor and has the last word. These sums leave out only short-lived buffers.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from shardplan.plans.prices import Prices
from shardplan.plans.weights import backward_units
from shardplan.solver.problem import Floats
from shardplan.strategies.fanout import FAN_OUT

# What a site holds
OUTPUT, STASH, AT_WORK = "output", "stash", "at work"
# What an edge holds. A reader that shares a tensor which is counted already adds only its own resharded copy.
OPERAND, OWN_COPY = "operand", "own copy"
# What the edge from a parameter holds
KEPT_COPY, COPY, GRADIENT, REDUCING, ACCUMULATOR = "kept copy", "copy", "gradient", "reducing", "accumulator"

EdgeKey = tuple[int, int, int]
"""The source's site, the reader's site and the slot."""


@dataclass(frozen=True)
class Holdings:
    moments: int
    counts: dict[tuple[int | EdgeKey, str], Floats]
    """How many of a site's or an edge's copies hold this, at each moment."""


def holdings(prices: Prices) -> Holdings:
    program, setting, structure = prices.program, prices.setting, prices.workload.structure
    working, reducing = _moments(prices)
    # A unit's reduction starts when all its operators are done, as if at a position just before them.
    positions = np.array([*working, *(structure.units[unit].start - 0.5 for unit in reducing)])
    units = np.array([*(structure.unit_of[index] for index in working), *reducing])
    is_working = np.arange(len(positions)) < len(working)
    counts: dict[tuple[int | EdgeKey, str], Floats] = defaultdict(lambda: np.zeros(len(positions)))
    site_of = structure.site_of

    def edge(index: int, slot: int) -> EdgeKey:
        source = program.operands[index][slot]
        assert source is not None
        return site_of[source], site_of[index], slot

    def count(key: int | EdgeKey, what: str, start: int, end: float = math.inf) -> None:
        counts[key, what] += (start <= positions) & (positions < end)

    counted = {index for index, node in enumerate(program.nodes) if node.is_source}
    for index in program.operators:
        facts, block = program.facts[index], setting.recomputed.get(index)
        end = math.inf if block is None else block.stop - 0.5
        if index in setting.replayed and block is not None:
            for _, source in program.edges(index):
                if (
                    source not in block
                    and program.roots[source] not in counted
                    and not _is_broadcast(prices, source)
                ):
                    counted.add(program.roots[source])
                    count(site_of[source], OUTPUT, block.start)
        if index in setting.replays.spared:
            counts[site_of[index], STASH] += positions >= end
            counts[site_of[index], OUTPUT] += (positions >= end) * (index in setting.replays.held)
        if not facts.needs_gradient:
            continue
        count(site_of[index], STASH, index, end)
        if facts.saves_output:
            counted.add(index)
            count(site_of[index], OUTPUT, index, end)
        for slot, source in program.edges(index):
            if slot not in facts.saved or program.is_parameter(source):
                continue
            first = program.roots[source] not in counted and not _is_broadcast(prices, source)
            if (
                program.nodes[source].op == FAN_OUT
                and source not in counted
                and not program.facts[source].is_weight
            ):
                if setting.recomputed.get(source) == block:
                    count(edge(source, 0), OPERAND if first else OWN_COPY, index, end)
                first = False
            count(edge(index, slot), OPERAND if first else OWN_COPY, index, end)
            counted |= {source, program.roots[source]}
    for moment, index in enumerate(working):
        counts[site_of[index], AT_WORK][moment] += 1

    needed = backward_units(setting)
    for index in program.parameters:
        if not program.readers[index]:
            continue
        reader, slot = program.readers[index][0]
        key, unit = edge(reader, slot), structure.unit_of[index]
        counts[key, KEPT_COPY] += 1
        if index in needed:
            counts[key, COPY] += (units - 1 <= needed[index]) & (units >= unit + ~is_working)
        if program.facts[index].needs_gradient:
            counts[key, GRADIENT] += (units == unit) & (positions < reader)
            counts[key, REDUCING] += units == unit - is_working
            counts[key, ACCUMULATOR] += 1 if setting.passes > 1 else units < unit
    return Holdings(len(positions), dict(counts))


def _is_broadcast(prices: Prices, index: int) -> bool:
    return math.prod(prices.call(index).shape) > math.prod(prices.call(prices.program.roots[index]).shape)


def _moments(prices: Prices) -> tuple[list[int], list[int]]:
    """Where the peak can be: at the largest operator after the blocks or in the last, or at a large reduction."""
    program, structure = prices.program, prices.workload.structure

    def size(index: int) -> int:
        call, row = prices.call(index), program.rows[index]
        return (
            (row.moved_bytes(call) + row.workspace_bytes(call, program.facts[index].operand_gradients))
            * (row.kernel != "view")
            * program.facts[index].needs_gradient
        )

    last = structure.blocks[-1] if structure.blocks else range(program.operators[0], program.operators[0])
    working = [max(reversed(span), key=size) for span in (range(last.stop, len(program.nodes)), last) if span]
    weights = [
        sum(math.prod(prices.call(index).shape) for index in unit) for unit in structure.unit_parameters
    ]
    order = range(len(weights))
    return working, sorted(
        {max(order, key=weights.__getitem__), max(reversed(order), key=weights.__getitem__)}
    )
