"""A local search that moves a pipeline's cuts by one block, and lets the simulator judge.

The first cuts even out the work of forward and backward. The optimizer's step, the schedule's bubble and the bytes
that cross can make their neighbours faster.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np

from shardplan.search.candidates.cuts import stage_work
from shardplan.search.outcomes import Finding
from shardplan.search.searcher import GAP, Found, Searcher
from shardplan.sharding.config import Sharding
from shardplan.sharding.pipeline import Pipeline
from shardplan.simulator.simulation import simulate

MOST_SIMULATIONS = 8
MOST_FAILURES = 4
"""In a row."""
BUSIER_BY = 0.03
"""A move is not tried if it would add more than this to the busiest stage's time."""


def with_moved_cuts(searcher: Searcher, best: Found) -> Found:
    if best.family.pipeline is None:
        return best
    seen, waiting = {best.family.pipeline.cuts}, _moves(best)[:MOST_FAILURES]
    while waiting and len(seen) <= MOST_SIMULATIONS and not searcher.is_late():
        seen.add((pipeline := waiting.pop(0)).cuts)
        moved = recut(best, pipeline)
        if moved and moved.step_seconds < best.step_seconds * (1 - GAP):
            best, waiting = moved, [each for each in _moves(moved) if each.cuts not in seen][:MOST_FAILURES]
    return best


def recut(found: Found, pipeline: Pipeline) -> Found | None:
    """The same sharding, micro-batch and recompute with other cuts, if that can run and fits."""
    old, searcher, row = found.finding, found.searcher, found.finding.row
    family = replace(found.family, pipeline=pipeline)
    is_all = 0 < found.family.recompute_options[old.column].blocks == found.family.blocks
    from_end = len(family.recompute_options) - len(found.family.recompute_options)
    column = old.column + from_end if is_all else min(old.column, family.blocks)
    if not family.allowed(row)[column]:
        return None
    config = family.config(row, column)
    run = simulate(searcher.prices(config), Sharding(config, old.choices))
    if run.charged_bytes > searcher.budget(family):
        return None
    return Found(family, Finding.of(run, row, column, old.solver_seconds, old.multipliers), searcher, run)


def _moves(found: Found) -> list[Pipeline]:
    """The neighbours that leave the stages most even, if a stage's time grows as its work does."""
    family, pipeline, run = found.family, found.family.pipeline, found.simulation
    assert pipeline is not None
    busy = np.array([timing.step_seconds - timing.bubble_seconds for timing in run.timings])
    rates = busy / stage_work(family.workload, family.mesh, pipeline)
    ranks = {}
    for moved in _neighbours(pipeline, int(busy.argmax())):
        if not (moved.cuts[0] or family.workload.seams.has_embedding):
            continue
        times = rates * stage_work(family.workload, family.mesh, moved) / busy.max()
        if times.max() < min(1 + BUSIER_BY, run.step_seconds / busy.max()):
            ranks[moved] = round(times.max(), 6), round((times**2).sum(), 6)
    return sorted(ranks, key=ranks.__getitem__)


def _neighbours(pipeline: Pipeline, busiest: int) -> Iterator[Pipeline]:
    """One chunk gives a block to the next or the one before, or a chunk of the busiest stage to any."""
    for giver, taker in permutations(range(pipeline.chunk_count), 2):
        if abs(giver - taker) == 1 or pipeline.stage_of(giver) == busiest:
            cuts = tuple(
                cut + (taker <= n < giver) - (giver <= n < taker) for n, cut in enumerate(pipeline.cuts)
            )
            moved = replace(pipeline, cuts=cuts)
            if all(moved.spans[1:-1]) and cuts[0] >= 0 and cuts[-1] <= pipeline.blocks:
                yield moved
