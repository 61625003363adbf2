"""Solves the best pipeline again with decision nodes of their own for the stages that differ."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace

from shardplan.graph.analysis.structure import grouped, structure
from shardplan.search.candidates.families import Family
from shardplan.search.outcomes import SearchLimits
from shardplan.search.search_family import ROUGH_GAP
from shardplan.search.searcher import Found, Searcher
from shardplan.sharding.roles import DATA_ROLES, AxisRole

OWN_MARGIN = 0.02
"""Only shardplan's runtime runs such a plan, so it must be faster by this."""


def with_own_shardings(searcher: Searcher, best: Found) -> Found:
    """The stage that is short of memory then pays for a lean sharding alone."""
    family, options = best.family, best.family.workload.options
    if options.launcher or options.recipe is not None or len(family.model_axes) > 1:
        return best
    limits = SearchLimits(best.ranking_seconds * (1 - OWN_MARGIN), ROUGH_GAP / 2, searcher.deadline)
    return (
        searcher.fastest([by_stage_kind(family)], "Sharding each stage", best, counts=False, limits=limits)
        or best
    )


def by_stage_kind(family: Family) -> Family:
    """A free family in which the first stage, the last, and the others of each device share no decision node."""
    workload, pipeline = family.workload, family.pipeline
    assert pipeline is not None
    analysis, shared, devices = workload.analysis, workload.structure, family.mesh.stage_devices
    kinds = [(stage == 0, stage == pipeline.stages - 1, devices[stage]) for stage in pipeline.places]
    numbers = list(map(kinds.index, kinds))
    labels: dict[str, Hashable] = dict(zip(analysis.index, shared.decision_of, strict=True))
    for index in analysis.operators:
        chunk = bisect_left(pipeline.cuts, workload.seams.segment(index))
        labels[analysis.nodes[index].name] = shared.decision_of[index], numbers[chunk]
    apart = grouped(analysis, structure(analysis, labels).decision_of, shared.blocks)
    free = [AxisRole.DATA if role in DATA_ROLES else AxisRole.MODEL for role in family.roles[1:]]
    return replace(
        family,
        workload=replace(workload, structure=replace(apart, whole_blocks=shared.whole_blocks)),
        roles=(AxisRole.PP, *free),
        recipe=None,
    )
