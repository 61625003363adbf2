"""Warns if one pool of a mixed cluster would be faster alone."""

from collections.abc import Iterator

from shardplan.cluster import Cluster
from shardplan.inputs.units import format_seconds
from shardplan.search.bounds.lower_bounds import family_bound
from shardplan.search.candidates import recipes
from shardplan.search.outcomes import SearchLimits
from shardplan.search.progress import silent
from shardplan.search.search_family import ROUGH_GAP
from shardplan.search.searcher import Found, Searcher
from shardplan.sharding.headroom import usual_headroom
from shardplan.sharding.workload import Workload


def pool_warnings(searcher: Searcher, best: Found) -> Iterator[str]:
    """Only a plan that was searched freely is compared, since what is asked for may not suit a pool."""
    workload, options = best.family.workload, best.family.workload.options
    if options.recipe is not None or options.mesh or workload.pins or (options.stages or 1) > 1:
        return
    if options.chunks_a_stage > 1 or options.splits_backward:
        return
    # With the blocks and decision nodes that the search began with.
    workload = next(iter(searcher.outcomes), best.family).workload
    pools = dict.fromkeys(best.family.cluster.pools)
    alone = [
        (found.step_seconds, pool.name) for pool in pools if (found := _alone(searcher, workload, pool, best))
    ]
    if alone:
        seconds, name = min(alone)
        yield f"{name} alone would be faster: {format_seconds(seconds)} a step, or less. Plan for that pool."


def _alone(earlier: Searcher, workload: Workload, pool: Cluster, best: Found) -> Found | None:
    """The fastest of the usual recipes on the pool, if it beats `best`."""
    headroom = usual_headroom(workload, pool.device) if workload.options.memory_limit is None else 0
    searcher = Searcher(0, silent, headroom)
    searcher.deadline = earlier.deadline
    families = [
        family
        for tuned in recipes.baseline_recipes(workload, pool, None).values()
        for recipe in tuned
        for family in recipes.recipe_families(workload, pool, recipe, None)
        if family_bound(family, 0) < best.step_seconds
    ]
    limits = SearchLimits(best.step_seconds * (1 - ROUGH_GAP), ROUGH_GAP, searcher.deadline)
    return searcher.fastest(recipes.expressible(families), "", counts=False, limits=limits)
