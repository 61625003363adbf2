"""Improves the best pipeline."""

from dataclasses import replace

from shardplan.search.candidates.memory_cuts import fitting_pipeline
from shardplan.search.candidates.recipes import expressible
from shardplan.search.objective.formulation import TIME_ROWS
from shardplan.search.searcher import Found, Searcher
from shardplan.search.stages.finer_cuts import with_finer_cuts
from shardplan.search.stages.move_cuts import with_moved_cuts
from shardplan.search.stages.own_shardings import with_own_shardings

NEARLY_FULL = 0.9


def tune_stages(searcher: Searcher, best: Found) -> Found:
    if searcher.is_late():
        return best
    if _is_short_of_memory(searcher, best):
        best = searcher.credit("cuts that weigh memory", with_fitting_cuts(searcher, best))
    best = searcher.credit("moved cuts", with_moved_cuts(searcher, best))
    if (finer := with_finer_cuts(searcher, best)) is not best:
        best = searcher.credit("cuts inside blocks", with_moved_cuts(searcher, finer))
    if _is_short_of_memory(searcher, best):
        best = searcher.credit("a sharding for each stage", with_own_shardings(searcher, best))
    return best


def with_fitting_cuts(searcher: Searcher, best: Found) -> Found:
    """Searches the best pipeline's family again, cut so that its stages recompute less."""
    pipeline = fitting_pipeline(best.family, best.finding.row, best.simulation, searcher.budget(best.family))
    family = replace(best.family, pipeline=pipeline)
    fresh = [] if family == best.family or family in searcher.outcomes else expressible([family])
    return searcher.fastest(fresh, "Cutting by memory", best, counts=False) or best


def _is_short_of_memory(searcher: Searcher, best: Found) -> bool:
    """Whether it is a pipeline that the limit has slowed down, or may have."""
    pipeline, multipliers = best.config.pipeline, best.finding.multipliers
    if pipeline is None:
        return False
    recomputes = pipeline.recompute.blocks > 0 and best.config.workload.options.recompute == "auto"
    is_binding = multipliers is not None and bool(multipliers[TIME_ROWS:].any())
    return (
        recomputes or is_binding or best.simulation.charged_bytes > NEARLY_FULL * searcher.budget(best.family)
    )
