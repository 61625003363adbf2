"""The structure of a graph: its repeated blocks, its FSDP groups and its decision nodes."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby

import numpy as np

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.fanout import FAN_OUT, RESULT
from shardplan.graph.analysis.folding import find_folds
from shardplan.graph.analysis.slot_dims import slot_symbols
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.ops.opaque_op import OPAQUE
from shardplan.graph.sizes import bind_shape

BUCKET_ELEMENTS = 4 << 20
LEAST_GROUPS = 8
LEAST_BLOCK_NODES = 3
MANY_OPERATORS = 1000
"""Where folding leaves more, layers that are unlike share the strategies of their equal modules."""


@dataclass(frozen=True)
class Structure:
    decision_of: list[int]
    """Copies of a repeated block have the same decision nodes, and so the same strategies."""
    decisions: list[int]
    """For each decision node, the first graph node that it stands for."""
    blocks: list[range]
    """The layers of the model: what `recompute` runs again."""
    block_of: dict[int, int]
    groups: list[range]
    """Runs of operators whose parameters are gathered together, and whose gradients are reduced together."""
    group_of: dict[int, int]
    """Also of each parameter that is used: the group of its first reader."""
    group_parameters: list[list[int]]
    whole_blocks: list[range] | None = None
    """The model's layers, if `blocks` are parts of them: see block_parts.py."""

    def whole_before(self, block: int) -> int:
        """How many of the model's layers begin before one of `blocks`, or before the head."""
        if self.whole_blocks is None:
            return block
        start = self.blocks[block].start if block < len(self.blocks) else self.blocks[-1].stop
        return sum(whole.start < start for whole in self.whole_blocks)

    def is_inside(self, cut: int) -> bool:
        """Whether a cut before one of `blocks`, or before the head, is one that whole layers do not allow."""
        if self.whole_blocks is None:
            return False
        if cut == len(self.blocks):
            return self.blocks[-1].stop != self.whole_blocks[-1].stop
        return all(whole.start != self.blocks[cut].start for whole in self.whole_blocks[1:])

    @cached_property
    def copies(self) -> list[int]:
        """How many nodes each decision node stands for."""
        return list(np.bincount(self.decision_of).tolist())


@seldom_collected()
def structure(
    analysis: AnalyzedGraph, labels: Mapping[str, Hashable] | None = None, *, fold: bool = True
) -> Structure:
    """Nodes with different `labels` never share a decision node."""
    copies = _equal_layers(analysis) or _copies(analysis)
    spans = _module_blocks(analysis) or [range(copy[0], copy[-1] + 1) for run in copies for copy in run]
    blocks = [block for block in (trimmed(analysis, span) for span in spans) if _is_layer(analysis, block)]
    operators = sum(analysis.nodes[index].op != FAN_OUT for index in analysis.operators)
    if operators - sum(len(copy) for run in copies for copy in run[1:]) > MANY_OPERATORS:
        copies += _equal_modules(analysis)
    return grouped(analysis, _decisions(analysis, copies if fold else [], labels or {}), blocks)


def _is_layer(analysis: AnalyzedGraph, nodes: Sequence[int]) -> bool:
    return len(nodes) >= LEAST_BLOCK_NODES or any(analysis.nodes[index].op == OPAQUE for index in nodes)


def grouped(analysis: AnalyzedGraph, decision_of: list[int], blocks: list[range]) -> Structure:
    decisions = np.unique(decision_of, return_index=True)[1].tolist()
    groups = _groups(analysis, blocks)
    group_of = {index: number for number, group in enumerate(groups) for index in group}
    group_parameters: list[list[int]] = [[] for _ in groups]
    for index in analysis.parameters:
        if analysis.readers[index]:
            group_of[index] = group_of[analysis.readers[index][0][0]]
            group_parameters[group_of[index]].append(index)
    block_of = {index: number for number, block in enumerate(blocks) for index in block}
    return Structure(decision_of, decisions, blocks, block_of, groups, group_of, group_parameters)


def _equal_layers(analysis: AnalyzedGraph) -> list[list[list[int]]]:
    """For each kind of layer in a hybrid or beside a tower, the nodes of each. Their order need not have a period."""
    if not any(row.scan for row in analysis.rows) and not slot_symbols(analysis.graph):
        return []
    kinds: dict[Hashable, list[list[int]]] = {}
    for block in _module_blocks(analysis):
        nodes = [index for index in block if analysis.nodes[index].op != FAN_OUT]
        kinds.setdefault(tuple(id(analysis.facts[index]) for index in nodes), []).append(nodes)
    return [layers for layers in kinds.values() if len(layers) > 1]


def _equal_modules(analysis: AnalyzedGraph) -> list[list[list[int]]]:
    """For each kind of module directly in a layer, such as an attention, the nodes of each."""

    def child(index: int) -> str:
        path = analysis.nodes[index].module
        return path.removeprefix(f"{layer_of(path)}").removeprefix(".").partition(".")[0]

    kinds: dict[Hashable, list[list[int]]] = {}
    for block in _module_blocks(analysis):
        children: dict[str, list[int]] = {}
        for index in block:
            if analysis.nodes[index].op != FAN_OUT:
                children.setdefault(child(index), []).append(index)
        for name, nodes in children.items():
            kinds.setdefault((name, *(id(analysis.facts[index]) for index in nodes)), []).append(nodes)
    return [modules for modules in kinds.values() if len(modules) > 1]


def _copies(analysis: AnalyzedGraph) -> list[list[list[int]]]:
    """For each repeated block, the nodes of each of its copies. Fan-outs follow their readers instead."""
    order = [index for index in analysis.operators if analysis.nodes[index].op != FAN_OUT]
    position = dict(zip(order, range(len(order)), strict=True))
    changes = [0] * (len(order) + 1)
    for index in order:
        readers = [reader for reader, _ in analysis.readers[index]]
        if readers and analysis.nodes[readers[0]].op == FAN_OUT:
            readers = [reader for reader, _ in analysis.readers[readers[0]]]
        if readers and not analysis.facts[index].is_table:
            changes[position[index] + 1] += 1
            changes[position.get(readers[-1], len(order) - 1) + 1] -= 1
    weighted = [any(analysis.facts[index].weight_operands) for index in order]
    folds = find_folds([id(analysis.facts[index]) for index in order], weighted, list(accumulate(changes)))
    return [[order[start : start + fold.step] for start in fold] for fold in folds]


def _decisions(
    analysis: AnalyzedGraph, copies: list[list[list[int]]], labels: Mapping[str, Hashable]
) -> list[int]:
    leader = {
        index: first for run in copies for copy in run for index, first in zip(copy, run[0], strict=True)
    }
    keys: dict[Hashable, int] = {}
    decision_of = [0] * len(analysis.nodes)
    for index in reversed(range(len(analysis.nodes))):
        node = analysis.nodes[index]
        key: Hashable = leader.get(index, index), labels.get(node.name)
        if node.op in (FAN_OUT, "parameter", "buffer"):
            readers = tuple((decision_of[reader], slot) for reader, slot in analysis.readers[index])
            key = (id(analysis.facts[index]), readers, labels.get(node.name))
        decision_of[index] = keys.setdefault(key, len(keys))
    return decision_of


@lru_cache(maxsize=256)
def layer_of(module: str) -> str | None:
    """The outermost numbered module on a path: `model.layers.3` for `model.layers.3.mlp`."""
    match = re.match(r"(.*?\.)??\d+(?=\.|$)", module)
    return match[0] if match else None


def _module_blocks(analysis: AnalyzedGraph) -> list[range]:
    """The layers that read a weight."""
    layers = groupby(analysis.operators, lambda index: layer_of(analysis.nodes[index].module))
    runs = [list(run) for name, run in layers if name]
    weighted = [run for run in runs if any(any(analysis.facts[index].weight_operands) for index in run)]
    return [range(run[0], run[-1] + 1) for run in weighted if _is_layer(analysis, run)]


def trimmed(analysis: AnalyzedGraph, span: range) -> range:
    """A fan-out of a block's result prepares the next block's input, so it is kept and not run again."""
    while span and analysis.nodes[span[-1]].op in (FAN_OUT, RESULT):
        span = span[:-1]
    return span


def _groups(analysis: AnalyzedGraph, blocks: list[range]) -> list[range]:
    """A group ends at a block's edge, or outside blocks before a weight, once it holds a bucket of weights."""
    sizes = {index: math.prod(bind_shape(analysis.nodes[index].shape, {})) for index in analysis.parameters}
    least = min(BUCKET_ELEMENTS, sum(sizes.values()) // LEAST_GROUPS)
    starts, inside = {block.start for block in blocks}, {index for block in blocks for index in block}
    cuts = [analysis.operators[0]]
    held = 0
    for index in analysis.operators:
        elements = sum([sizes.get(source, 0) for source in analysis.sources[index]])
        may_cut = index in starts or (index not in inside and (elements > 0 or index - 1 in inside))
        if may_cut and held >= max(least, 1) and analysis.nodes[index].op != RESULT:
            cuts.append(index)
            held = 0
        held += elements
    return [range(start, end) for start, end in zip(cuts, [*cuts[1:], len(analysis.nodes)], strict=True)]
