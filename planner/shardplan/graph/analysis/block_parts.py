"""A structure whose blocks are parts of the model's, so that a pipeline can be cut inside a block.

Saved plans number these parts, so how they are found must not change.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.chunks import Seams
from shardplan.graph.analysis.fanout import FAN_OUT, RESULT
from shardplan.graph.analysis.structure import Structure, grouped, trimmed
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.graph.sizes import bind_shape

SYMBOL_SIZE = 1024
"""Tensors are compared at this batch and length, so that the parts are the same for all sizes."""


def in_parts(analysis: AnalyzedGraph, whole: Structure) -> Structure:
    """Splits blocks, and the layers around them, between products where least crosses. The last layer is the head."""
    if not whole.blocks:
        return whole
    seams, end = Seams(analysis, whole), len(analysis.nodes)
    crossing = _crossing(seams)
    edges = [analysis.operators[0], *(edge for block in whole.blocks for edge in (block.start, block.stop))]
    parts: list[range] = []
    for start, stop in pairwise([*edges, end]):
        own = [
            i for i in range(start, stop) if analysis.nodes[i].op != FAN_OUT and not seams.is_made_anywhere(i)
        ]
        products = [i for i in own if _is_weighted_product(analysis, i)]
        is_block = start in whole.block_of and start < stop
        if products or is_block:
            first = start if is_block else own[0]
            usual = max(crossing[first][0], crossing[stop][0], 1)
            starts = [first, *_splits(analysis, own, products, crossing, usual)]
            stops = starts[1:] if stop == end else [*starts[1:], stop]
            parts += [trimmed(analysis, range(*span)) for span in zip(starts, stops, strict=False)]
    return replace(grouped(analysis, whole.decision_of, parts), whole_blocks=whole.blocks)


def _is_weighted_product(analysis: AnalyzedGraph, index: int) -> bool:
    facts = analysis.facts[index]
    return analysis.rows[index].kernel == "matmul" and any(facts.weight_operands) and not facts.is_adapter


def _crossing(seams: Seams) -> list[tuple[int, int]]:
    """Before each node: the activations that are still to be read, and their elements."""
    analysis = seams.analysis
    sizes = dict.fromkeys(analysis.graph.symbols, SYMBOL_SIZE)
    changes = np.zeros((len(analysis.nodes) + 1, 2), np.int64)
    for index in analysis.operators:
        readers = [reader for reader, _ in analysis.readers[index] if reader not in seams.updates]
        if readers and not seams.is_made_anywhere(index):
            node = analysis.nodes[index]
            count = len(analysis.nodes) if node.op == OPAQUE else 1  # it is no tensor, and cannot be sent
            amounts = count, math.prod(bind_shape(node.shape, sizes))
            changes[index + 1] += amounts
            changes[readers[-1] + 1] -= amounts
    return [(count, elements) for count, elements in changes.cumsum(axis=0).tolist()]


def _splits(
    analysis: AnalyzedGraph, own: list[int], products: list[int], crossing: list[tuple[int, int]], usual: int
) -> list[int]:
    """Where no more than the `usual` tensors cross, as after attention; failing that, one place with one more."""
    places = [i for i in own if analysis.nodes[i].op not in (RESULT, OPAQUE_RESULT)]
    narrowest = [
        min((i for i in places if before < i <= after), key=crossing.__getitem__)
        for before, after in pairwise(products)
    ]
    if clean := [i for i in narrowest if crossing[i][0] <= usual]:
        return clean
    return sorted((i for i in narrowest if crossing[i][0] == usual + 1), key=crossing.__getitem__)[:1]
