"""What experts add to a family's floor. Either their rows travel in each pass, or their weights once a step.

For each way to run the commonest kind of layer, its own cost is known, and so is the least time in which its
gradients can be summed. Beside the floor of everything else, the best of those ways is a floor again.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from shardplan.cluster import Mesh
from shardplan.costs.collective_time import collective_seconds
from shardplan.graph.ops.experts_op import UP
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.search.bounds.chunk_loads import path_weights
from shardplan.search.bounds.lower_bounds import experts_at_best
from shardplan.search.candidates.families import Family, pass_sizes
from shardplan.search.objective.space import node_strategies
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.strategy import Strategy
from shardplan.sharding.workload import Workload
from shardplan.solver.problem import Floats

_EXPOSED = 2 / 3, 1
"""A free plan of one pass may instead sum a fused weight's pieces in half precision, while compute waits."""


@dataclass(frozen=True, slots=True)
class _Ways:
    """For one layer, by strategy. A pass is one of `micro_batch`, and a smaller one costs at least its share."""

    micro_batch: int
    extra_seconds: Floats
    """Forward and backward: beyond what the floor has already."""
    talk_seconds: Floats
    """Forward and backward: the part of that in collectives."""
    weight_seconds: Floats


def with_experts(family: Family, row: int, chains: Floats, toll: float) -> Floats:
    """`chains` is the floor by column and stage. The result is by column."""
    ways, (micro_batch, passes) = _ways(family), family.rows[row]
    pipeline = family.pipeline or Pipeline(1, (), family.blocks)
    runs, stages = _runs(family, pipeline), pipeline.stages
    weights = (
        path_weights(stages, pipeline.interleave, passes).T if family.pipeline else np.full((1, 1), passes)
    )
    counts = runs @ weights * (micro_batch / ways.micro_batch)
    chains, talk = (
        chains + np.tensordot(ways.extra_seconds, counts, 1),
        np.tensordot(ways.talk_seconds, counts, 1),
    )
    least = np.maximum(chains.max(axis=2), chains.mean(axis=2) + toll)
    moving = ways.weight_seconds[:, None] * runs[1, 0, ::stages].sum()  # those of the first stage
    if family.pipeline and family.recipe and family.recipe.zero == 1:
        least += moving
    else:  # only one pass's compute can hide them
        first = chains[..., 0] + toll * (stages == 1)
        own = passes - (stages - 1) * (pipeline.interleave == 1 and passes > stages)
        exposed = (
            np.maximum(moving - (first - talk[..., 0]) / own, 0) * _EXPOSED[bool(family.recipe) or passes > 1]
        )
        least = np.maximum(least, first + exposed)
    found: Floats = least.min(axis=0)
    return found


def _layers(workload: Workload) -> list[int]:
    """The nodes of the decision node of experts that has most copies."""

    def commonest() -> list[int]:
        structure, rows = workload.structure, workload.analysis.rows
        decisions = [decision for decision, index in enumerate(structure.decisions) if rows[index].is_routed]
        most = max(decisions, key=structure.copies.__getitem__)
        return [index for index, decision in enumerate(structure.decision_of) if decision == most]

    return workload.once("commonest experts", commonest)


def _runs(family: Family, pipeline: Pipeline) -> Floats:
    """How often those layers run in a pass: forward and backward, by column and chunk."""
    workload, columns = family.workload, family.columns
    kept: dict[Pipeline, Floats] = workload.memo("runs of experts")
    if pipeline not in kept:
        block_of, again = workload.structure.block_of, workload.replays(Recompute(pipeline.blocks)).replayed
        layers, replays = np.zeros((2, pipeline.blocks + 1))
        for index in _layers(workload):
            if index in block_of:
                layers[block_of[index] + 1] += 1
                replays[block_of[index] + 1] += index in again
        layers, replays, starts = layers.cumsum(), replays.cumsum(), np.array([0, *pipeline.cuts])
        each = [
            staged.recomputes if (staged := family.pipeline_at(n)) else [column]
            for n, column in enumerate(columns)
        ]
        recomputed = np.array([[one.blocks * (not one.selective) for one in chunks] for chunks in each])
        once = np.broadcast_to(layers[[*pipeline.cuts, -1]] - layers[starts], recomputed.shape)
        kept[pipeline] = np.array([once + replays[starts + recomputed] - replays[starts], once])
    return kept[pipeline]


def _ways(family: Family) -> _Ways:
    workload = family.workload
    kept: dict[Hashable, _Ways] = workload.memo("ways of experts")
    if (key := (family.mesh, family.roles, family.busy)) not in kept:
        micro_batch, passes = pass_sizes(workload, family.data_ranks)[0]
        config = replace(family.config(0, 0), micro_batch=micro_batch, passes=passes)
        prices, index = Prices(config, Tables(family.mesh)), _layers(workload)[0]
        strategies = node_strategies(prices, index)
        costs = [prices.operator(index, strategy) for strategy in strategies]
        work = np.array([(cost.forward_seconds, cost.backward_seconds) for cost in costs])
        talk = np.array(
            [
                [
                    sum(c.seconds for c in some)
                    for some in (cost.forward_collectives, cost.backward_collectives)
                ]
                for cost in costs
            ]
        )
        extra = np.maximum(work - np.array(experts_at_best(prices, index)) / family.mesh.devices, 0)
        moving = [_weight_seconds(prices, index, strategy) for strategy in strategies]
        kept[key] = _Ways(micro_batch, extra + talk, talk, np.array(moving))
    return kept[key]


def _weight_seconds(prices: Prices, index: int, strategy: Strategy) -> float:
    analysis, seconds = prices.analysis, 0.0
    for slot, source in analysis.edges(index):
        if (
            slot >= UP
            and analysis.facts[source].needs_gradient
            and analysis.is_parameter(root := analysis.roots[source])
        ):
            layout = strategy.input_gradient(slot)
            rate = _summing_rate(
                prices.config.mesh, layout.summed, min(prices.reduce_itemsizes(root)), prices.itemsize(root)
            )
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
            rest = _summing_rate(
                mesh, tuple(axis for axis in axes if axis not in group), gradient_size, weight_size
            )
            halves = gradient_size * rate("reduce_scatter", group) + weight_size * rate("all_gather", group)
            least = min(
                least, min(halves, gradient_size * rate("all_reduce", group)) + rest / mesh.size(group)
            )
    return least
