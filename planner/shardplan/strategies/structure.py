"""How a program's nodes group: into sites that share a decision, blocks that recompute, and prefetch units."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby

from shardplan.graph.folding import find_folds
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.opaque import OPAQUE
from shardplan.graph.sizes import bind_shape
from shardplan.strategies.fanout import FAN_OUT, RESULT
from shardplan.strategies.program import Program

BUCKET_ELEMENTS = 4 << 20
LEAST_UNITS = 8
LEAST_BLOCK_NODES = 3


@dataclass(frozen=True)
class Structure:
    site_of: list[int]
    """Copies of a repeated block have the same sites, and so the same strategies."""
    sites: list[int]
    """The first node of each site."""
    blocks: list[range]
    """The layers of the model: what `recompute` runs again."""
    block_of: dict[int, int]
    units: list[range]
    """Runs of operators whose parameters are gathered together, and whose gradients are reduced together."""
    unit_of: dict[int, int]
    """Also of each parameter that is used: the unit of its first reader."""
    unit_parameters: list[list[int]]

    @cached_property
    def copies(self) -> list[int]:
        """How many nodes each site stands for."""
        counts = Counter(self.site_of)
        return [counts[site] for site in range(len(self.sites))]


@seldom_collected()
def structure(
    program: Program, labels: Mapping[str, Hashable] | None = None, *, fold: bool = True
) -> Structure:
    """Parameters with different `labels` never share a site."""
    copies = _copies(program)
    spans = _module_blocks(program) or [range(copy[0], copy[-1] + 1) for run in copies for copy in run]
    blocks = [block for block in (_trimmed(program, span) for span in spans) if _is_layer(program, block)]
    return grouped(program, _sites(program, copies if fold else [], labels or {}), blocks)


def _is_layer(program: Program, nodes: Sequence[int]) -> bool:
    return len(nodes) >= LEAST_BLOCK_NODES or any(program.nodes[index].op == OPAQUE for index in nodes)


def grouped(program: Program, site_of: list[int], blocks: list[range]) -> Structure:
    sites: dict[int, int] = {}
    for index, site in enumerate(site_of):
        sites.setdefault(site, index)
    units = _units(program, blocks)
    unit_of = {index: number for number, unit in enumerate(units) for index in unit}
    unit_parameters: list[list[int]] = [[] for _ in units]
    for index in program.parameters:
        if program.readers[index]:
            unit_of[index] = unit_of[program.readers[index][0][0]]
            unit_parameters[unit_of[index]].append(index)
    block_of = {index: number for number, block in enumerate(blocks) for index in block}
    return Structure(
        site_of,
        [sites[site] for site in range(len(sites))],
        blocks,
        block_of,
        units,
        unit_of,
        unit_parameters,
    )


def _copies(program: Program) -> list[list[list[int]]]:
    """For each repeated block, the nodes of each of its copies. Fan-outs follow their readers instead."""
    order = [index for index in program.operators if program.nodes[index].op != FAN_OUT]
    position = dict(zip(order, range(len(order)), strict=True))
    changes = [0] * (len(order) + 1)
    for index in order:
        readers = [reader for reader, _ in program.readers[index]]
        if readers and program.nodes[readers[0]].op == FAN_OUT:
            readers = [reader for reader, _ in program.readers[readers[0]]]
        if readers and not program.facts[index].is_table:
            changes[position[index] + 1] += 1
            changes[position.get(readers[-1], len(order) - 1) + 1] -= 1
    weighted = [any(program.facts[index].weight_operands) for index in order]
    folds = find_folds([id(program.facts[index]) for index in order], weighted, list(accumulate(changes)))
    return [
        [
            order[start : start + fold.period]
            for start in range(fold.start, fold.start + fold.count * fold.period, fold.period)
        ]
        for fold in folds
    ]


def _sites(program: Program, copies: list[list[list[int]]], labels: Mapping[str, Hashable]) -> list[int]:
    leader = {
        index: first for run in copies for copy in run for index, first in zip(copy, run[0], strict=True)
    }
    keys: dict[Hashable, int] = {}
    site_of = [0] * len(program.nodes)
    for index in reversed(range(len(program.nodes))):
        node = program.nodes[index]
        key: Hashable = leader.get(index, index)
        if node.op in (FAN_OUT, "parameter", "buffer"):
            readers = tuple((site_of[reader], slot) for reader, slot in program.readers[index])
            key = (id(program.facts[index]), readers, labels.get(node.name))
        site_of[index] = keys.setdefault(key, len(keys))
    return site_of


@lru_cache(maxsize=256)
def layer_of(module: str) -> str | None:
    """The outermost numbered module on a path: `model.layers.3` for `model.layers.3.mlp`."""
    match = re.match(r"(.*?\.)??\d+(?=\.|$)", module)
    return match[0] if match else None


def _module_blocks(program: Program) -> list[range]:
    """The layers that read a weight."""
    layers = groupby(program.operators, lambda index: layer_of(program.nodes[index].module))
    runs = [list(run) for name, run in layers if name]
    return [
        range(run[0], run[-1] + 1)
        for run in runs
        if _is_layer(program, run) and any(any(program.facts[index].weight_operands) for index in run)
    ]


def _trimmed(program: Program, span: range) -> range:
    """A fan-out of a block's result prepares the next block's input, so it is kept and not run again."""
    while span and program.nodes[span[-1]].op in (FAN_OUT, RESULT):
        span = span[:-1]
    return span


def _units(program: Program, blocks: list[range]) -> list[range]:
    """A unit ends at a block's edge, or outside blocks before a weight, once it holds a bucket of weights."""
    sizes = {index: math.prod(bind_shape(program.nodes[index].shape, {})) for index in program.parameters}
    least = min(BUCKET_ELEMENTS, sum(sizes.values()) // LEAST_UNITS)
    starts, inside = {block.start for block in blocks}, {index for block in blocks for index in block}
    cuts = [program.operators[0]]
    held = 0
    for index in program.operators:
        elements = sum([sizes.get(source, 0) for source in program.sources[index]])
        may_cut = index in starts or (index not in inside and (elements > 0 or index - 1 in inside))
        if may_cut and held >= max(least, 1) and program.nodes[index].op != RESULT:
            cuts.append(index)
            held = 0
        held += elements
    return [range(start, end) for start, end in zip(cuts, [*cuts[1:], len(program.nodes)], strict=True)]
