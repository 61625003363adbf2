"""Searches the most promising pipelines again, with cuts that may fall inside a block."""

import math
from dataclasses import replace

from shardplan.cluster import Mesh
from shardplan.graph.analysis.block_parts import in_parts
from shardplan.search.bounds.lower_bounds import family_bound, rounded
from shardplan.search.candidates.cuts import balanced_pipeline, stage_work
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.pipelines import staged
from shardplan.search.outcomes import SearchLimits
from shardplan.search.searcher import GAP, Found, Searcher
from shardplan.sharding.caching import cached
from shardplan.sharding.pipeline import Schedule
from shardplan.sharding.recompute import WORDS
from shardplan.sharding.workload import Workload

PARTS_MARGIN = 0.02
"""Only shardplan's runtime runs such a plan, so it must be faster by this."""
MESHES_TRIED = 2
FEW_BLOCKS = 16
"""For a deeper model a search takes longer, and only one pipeline is searched again."""
FAMILIES_TRIED, MOST_FAMILIES = 3, 8
PROMISING = 0.1
"""Beyond the first few, a family is searched only if its bound is this far below the best step."""
MOST_CHUNKS = 4
"""In a stage, unless more are asked for."""


def with_finer_cuts(searcher: Searcher, best: Found) -> Found:
    """`best` need not be a pipeline: one that lost for want of balance may now win."""
    workload, options = best.family.workload, best.family.workload.options
    # A compiled block is one unit, and a number to recompute counts whole blocks.
    if options.launcher or options.compile or options.recipe is not None or options.recompute not in WORDS:
        return best
    cutoff = best.ranking_seconds * (1 - PARTS_MARGIN)
    if not (promises := _promises(searcher, best)) or (finer := parted(workload)).seams.obstacle:
        return best
    hopeful = sorted(promises, key=lambda family: (family != best.family, promises[family]))
    if len(workload.structure.blocks) <= FEW_BLOCKS:
        families = _every_schedule(finer, hopeful)
    else:
        families = [_recut(finer, hopeful[0])]
    families = list(filter(_is_new, families))
    bounds = {family: rounded(family_bound(family, searcher.deadline)) for family in families}
    count = max(FAMILIES_TRIED, sum(bound < cutoff * (1 - PROMISING) for bound in bounds.values()))
    tried = sorted(bounds, key=bounds.__getitem__)[: min(count, MOST_FAMILIES)]
    limits = SearchLimits(cutoff, GAP, searcher.deadline)
    label = "Cutting inside blocks"
    return searcher.fastest(tried, label, best, counts=False, limits=limits) or best


@cached
def parted(workload: Workload) -> Workload:
    """With the same decision nodes, so that any sharding of the one is a sharding of the other."""
    return replace(workload, structure=in_parts(workload.analysis, workload.structure))


def _promises(searcher: Searcher, best: Found) -> dict[Family, float]:
    """The searched pipelines that would win if their stages had equal work, each with the step that it would take."""
    least = {family: min(outcome.bounds) for family, outcome in searcher.outcomes.items()}
    promises = {}
    for family, seconds in (least | {best.family: best.step_seconds}).items():
        if family.pipeline and seconds < math.inf:
            work = stage_work(family.workload, family.mesh, family.pipeline)
            evenness = float(work.mean() / work.max())
            if evenness < 1 - PARTS_MARGIN and seconds * evenness < best.step_seconds * (1 - PARTS_MARGIN):
                promises[family] = rounded(seconds * evenness)
    return promises


def _every_schedule(finer: Workload, hopeful: list[Family]) -> list[Family]:
    """On the meshes of the first few."""
    by_mesh: dict[Mesh, Family] = {}
    for family in hopeful:
        by_mesh.setdefault(family.mesh, replace(family, workload=finer, pipeline=None))
    asked = [Schedule(finer.options.schedule)] if finer.options.schedule != "auto" else []
    schedules = asked or [each for each in Schedule if each in finer.profile.schedules]
    bare = list(by_mesh.values())[:MESHES_TRIED]
    return [family for each in bare for schedule in schedules for family in staged(each, schedule=schedule)]


def _recut(finer: Workload, family: Family) -> Family:
    pipeline = family.pipeline
    assert pipeline is not None
    cut = balanced_pipeline(finer, family.mesh.stage_devices, pipeline.interleave, pipeline.schedule)
    return replace(family, workload=finer, pipeline=cut)


def _is_new(family: Family) -> bool:
    pipeline, workload = family.pipeline, family.workload
    assert pipeline is not None
    is_usual = pipeline.interleave <= (workload.options.interleave or MOST_CHUNKS)
    return is_usual and any(map(workload.structure.is_inside, pipeline.cuts))
