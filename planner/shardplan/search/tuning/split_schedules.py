"""Tries zero-bubble and DualPipeV on the pipelines that, under 1F1B, promise most."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardplan.search.bounds.lower_bounds import family_bound, rounded
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.pipelines import staged
from shardplan.search.candidates.recipes import expressible
from shardplan.search.outcomes import SearchLimits
from shardplan.search.searcher import Found, Searcher
from shardplan.sharding.pipeline import Schedule

MESHES_TRIED = 3
BUBBLE_LEFT = 1 / 3
"""Of 1F1B's, if forward and the two halves of backward take equally long."""
MOST_CHUNKS = 4
"""In a stage, unless more are asked for."""


def with_split_schedules(
    searcher: Searcher,
    families: Sequence[Family],
    best: Found | None,
    *,
    counts: bool = True,
    limits: SearchLimits | None = None,
) -> Found | None:
    """`families` have been searched. The others' schedules are not tried, and are in no bound."""
    workload = families[0].workload
    schedules = [each for each in Schedule if each.splits_backward and each in workload.profile.schedules]
    if workload.options.schedule != "auto" or not schedules:
        return best
    promises: dict[Family, float] = {}
    for family in filter(lambda family: family.pipeline, families):
        bare = replace(family, pipeline=None)
        promises[bare] = min(promises.get(bare, math.inf), rounded(_promise(searcher, family)))
    cutoff = best.step_seconds if best else math.inf
    hopeful = sorted((each for each in promises if promises[each] < cutoff), key=promises.__getitem__)
    leading = [replace(best.family, pipeline=None)] if best and best.family.pipeline else []
    tried = [
        each
        for bare in list(dict.fromkeys(leading + hopeful))[:MESHES_TRIED]
        for schedule in schedules
        for each in staged(bare, schedule=schedule)
        if each.pipeline and each.pipeline.interleave <= (workload.options.interleave or MOST_CHUNKS)
    ]
    tried = [each for each in expressible(tried) if not (counts and each in searcher.outcomes)]
    if counts:
        searcher.expect(tried)
    return searcher.fastest(tried, "Filling the pipeline's bubbles", best, counts=counts, limits=limits)


def _promise(searcher: Searcher, family: Family) -> float:
    """The family's lower bound, less the bubble that a split backward would fill."""
    pipeline, outcome = family.pipeline, searcher.outcomes.get(family)
    assert pipeline is not None
    bounds = (
        outcome.bounds if outcome else [family_bound(family, searcher.deadline)] * len(family.micro_batches)
    )
    bubble = (pipeline.stages - 1) / pipeline.interleave
    pairs = zip(bounds, family.micro_batches, strict=True)
    return min(bound * (count + BUBBLE_LEFT * bubble) / (count + bubble) for bound, (_, count) in pairs)
