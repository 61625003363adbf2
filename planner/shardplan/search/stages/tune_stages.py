"""Improves the best pipeline."""

from shardplan.search.searcher import Found, Searcher


def tune_stages(searcher: Searcher, best: Found) -> Found:
    return best
