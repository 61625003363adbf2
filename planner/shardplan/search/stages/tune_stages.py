"""Improves the best pipeline."""

from shardplan.search.searcher import Found, Searcher
from shardplan.search.stages.finer_cuts import with_finer_cuts
from shardplan.search.stages.move_cuts import with_moved_cuts


def tune_stages(searcher: Searcher, best: Found) -> Found:
    if searcher.is_late():
        return best
    best = searcher.credit("moved cuts", with_moved_cuts(searcher, best))
    if (finer := with_finer_cuts(searcher, best)) is not best:
        best = searcher.credit("cuts inside blocks", with_moved_cuts(searcher, finer))
    return best
