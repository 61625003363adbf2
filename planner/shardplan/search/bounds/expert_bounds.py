"""Lower bound on what experts add to a step: either tokens travel for each micro-batch, or weights once a step.

For each strategy of the commonest layer of experts, its own cost is known, and so is the least time in which its
gradients can be summed. Added to the bound of everything else, the best of those strategies is a bound again.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from shardplan.cluster import Mesh
from shardplan.costs.collective_time import collective_seconds
from shardplan.graph.ops.experts_op import UP
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.search.candidates.families import Family, micro_batch_sizes
from shardplan.search.objective.loads import by_chunk, experts_at_best, path_weights
from shardplan.search.objective.space import node_strategies
from shardplan.sharding.caching import cached, cached_by
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.strategy import Strategy
from shardplan.sharding.workload import Workload
from shardplan.solver.problem import Floats

HALF_PRECISION_SHARE = 2 / 3
"""With no recipe and one micro-batch, a plan may sum a fused weight's pieces in half precision, while compute waits."""


@dataclass(frozen=True, slots=True)
class _LayerCosts:
    """Of one layer of experts, by strategy. A micro-batch smaller than `micro_batch` costs at least its share."""

    micro_batch: int
    extra_seconds: Floats
    """Forward and backward: beyond what the compute bound has already."""
    comm_seconds: Floats
    """Forward and backward: the part of that in which compute waits for collectives."""
    weight_seconds: Floats


def with_experts(family: Family, row: int, paths: Floats, axis_seconds: float) -> Floats:
    """The bound by recompute option, from the compute bound's seconds and the communication bound."""
    layer, (micro_batch, passes) = _layer_costs(family), family.micro_batches[row]
    pipeline = family.pipeline or Pipeline(1, (), family.blocks)
    runs, stages = _runs(family, pipeline), pipeline.stages
    counts = runs @ path_weights(pipeline, passes)[0].T * (micro_batch / layer.micro_batch)
    paths = paths + np.tensordot(layer.extra_seconds, counts, 1)
    least = np.maximum(paths.max(axis=2), paths.mean(axis=2) + axis_seconds)
    overlaps = family.workload.profile.overlaps_stages
    moving = layer.weight_seconds[:, None] * runs[1, 0, [0] if overlaps else pipeline.chunks_of(0)].sum()
    is_exposed = not (overlaps or pipeline.schedule.splits_backward)
    if family.pipeline and family.recipe and family.recipe.zero == 1 and is_exposed:
        least += moving
    else:  # only one micro-batch's compute can hide them
        first = paths[..., 0] + (axis_seconds if stages == 1 else 0)
        own = passes - (stages - 1 if pipeline.interleave == 1 and passes > stages else 0)
        hiding = (first - np.tensordot(layer.comm_seconds, counts, 1)[..., 0]) / own
        share = 1 if family.recipe or passes > 1 else HALF_PRECISION_SHARE
        least = np.maximum(least, first + np.maximum(moving - hiding, 0) * share)
    found: Floats = least.min(axis=0)
    return found


@cached
def _layers(workload: Workload) -> list[int]:
    """The nodes of the decision node of experts that has most copies."""
    structure, rows = workload.structure, workload.analysis.rows
    decisions = [decision for decision, index in enumerate(structure.decisions) if rows[index].is_routed]
    most = max(decisions, key=structure.copies.__getitem__)
    return [index for index, decision in enumerate(structure.decision_of) if decision == most]


@cached_by(lambda family, pipeline: (family.workload, pipeline))
def _runs(family: Family, pipeline: Pipeline) -> Floats:
    """How often those layers run for a micro-batch: forward and backward, by recompute option and chunk."""
    workload = family.workload
    block_of, again = workload.structure.block_of, workload.replays(Recompute(pipeline.blocks)).replayed
    layers, replays = np.zeros((2, pipeline.blocks + 1))
    for index in _layers(workload):
        if index in block_of:
            layers[block_of[index] + 1] += 1
            replays[block_of[index] + 1] += index in again
    layers, replays, starts = layers.cumsum(), replays.cumsum(), np.array([0, *pipeline.cuts])
    each = [
        staged.recomputes if (staged := family.pipeline_at(column)) else [recompute]
        for column, recompute in enumerate(family.recompute_options)
    ]
    recomputed = np.array([[0 if one.selective else one.blocks for one in chunks] for chunks in each])
    once = np.broadcast_to(by_chunk(layers, pipeline), recomputed.shape)
    return np.array([once + replays[starts + recomputed] - replays[starts], once])


@cached_by(lambda family: (family.workload, family.mesh, family.roles, family.busy))
def _layer_costs(family: Family) -> _LayerCosts:
    micro_batch, passes = micro_batch_sizes(family.workload, family.data_ranks)[0]
    config = replace(family.config(0, 0), micro_batch=micro_batch, passes=passes)
    prices, index = Prices(config, Tables(family.mesh)), _layers(family.workload)[0]
    # Whether halves pay depends on the micro-batch, so each way counts as a strategy of its own.
    in_halves = family.workload.profile.overlaps_dispatch
    costs, moving = [], []
    for strategy in node_strategies(prices, index):
        costs += (ways := prices.ways_of_experts(index, strategy, in_halves=in_halves))
        moving += [_weight_seconds(prices, index, strategy)] * len(ways)
    work = np.array([(cost.forward_seconds, cost.backward_seconds) for cost in costs])
    comm = np.array([cost.comm_seconds for cost in costs])
    extra = np.maximum(work - np.array(experts_at_best(prices, index)) / family.mesh.devices, 0)
    return _LayerCosts(micro_batch, extra + comm, comm, np.array(moving))


def _weight_seconds(prices: Prices, index: int, strategy: Strategy) -> float:
    analysis, seconds = prices.analysis, 0.0
    for slot, source in analysis.edges(index):
        root = analysis.roots[source]
        if slot >= UP and analysis.facts[source].needs_gradient and analysis.is_parameter(root):
            layout, gradient_size = strategy.input_gradient(slot), min(prices.reduce_itemsizes(root))
            rate = _summing_rate(prices.config.mesh, layout.summed, gradient_size, prices.itemsize(root))
            seconds += rate * prices.elements(source, layout)
    return seconds


@lru_cache(maxsize=4096)
def _summing_rate(mesh: Mesh, axes: tuple[int, ...], gradient_size: int, weight_size: int) -> float:
    """The least seconds for each element to sum a gradient over these axes, and to have the new weight on them."""
    if mesh.size(axes) == 1:
        return 0.0

    def rate(kind: str, group: tuple[int, ...]) -> float:
        return collective_seconds(mesh, kind, group, 1.0, latency=False)

    least = math.inf
    for count in range(1, len(axes) + 1):
        for group in itertools.combinations(axes, count):
            others = tuple(axis for axis in axes if axis not in group)
            rest = _summing_rate(mesh, others, gradient_size, weight_size) / mesh.size(group)
            halves = gradient_size * rate("reduce_scatter", group) + weight_size * rate("all_gather", group)
            least = min(least, halves + rest, gradient_size * rate("all_reduce", group) + rest)
    return least
