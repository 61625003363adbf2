"""Where a pipeline is cut, so that its busiest stage has as little work as it can."""

import numpy as np
from numpy.typing import NDArray

from shardplan.cluster import Device, Mesh
from shardplan.search.objective.loads import DEVICE, by_chunk, by_stage, loads_alone
from shardplan.sharding.caching import cached
from shardplan.sharding.pipeline import Pipeline, Schedule
from shardplan.sharding.workload import Workload
from shardplan.solver.problem import Floats

LEAST_PASSES = 2


@cached
def balanced_pipeline(
    workload: Workload, device: Device, stages: int, interleave: int, schedule: Schedule
) -> Pipeline:
    cuts = balanced_cuts(_work_sums(workload, device), stages, interleave, schedule)
    return Pipeline(stages, cuts, len(workload.structure.blocks), schedule=schedule)


def stage_work(workload: Workload, mesh: Mesh, pipeline: Pipeline) -> Floats:
    """By stage, the seconds of forward and backward that `balanced_pipeline` evens out."""
    return by_stage(by_chunk(_work_sums(workload, mesh.cluster.device), pipeline), pipeline)


def _work_sums(workload: Workload, device: Device) -> Floats:
    # For a large micro-batch, whichever is used, so that a plan that is asked for again has the same cuts.
    return loads_alone(workload, device, max(workload.batch // LEAST_PASSES, 1)).seconds[:, DEVICE]


def even_cuts(blocks: int, chunks: int) -> tuple[int, ...]:
    """The last chunk is the first to get a block fewer, then the first, and then those before the last."""
    lengths = np.full(chunks, -(-blocks // chunks))
    lengths[[chunks - 1, 0, *range(chunks - 2, 0, -1)][: lengths.sum() - blocks]] -= 1
    return tuple(lengths.cumsum()[:-1].tolist())


def balanced_cuts(
    sums: Floats, stages: int, interleave: int, schedule: Schedule = Schedule.ONE_F_ONE_B
) -> tuple[int, ...]:
    """Entry `n` of `sums` is the work before block `n`, and the last is all work.

    The heaviest chunk is made as light as it can be. If stages have several, blocks then move between stages.
    """
    cuts = _lightest_chunks(np.concatenate([[0], sums[1:]]) / sums[-1], stages * interleave)
    chunks_of = np.array([schedule.chunks_of(stages, interleave, stage) for stage in range(stages)])
    return tuple((_evened(cuts, sums / sums[-1], chunks_of) if interleave > 1 else cuts).tolist())


def _lightest_chunks(sums: Floats, chunks: int) -> Floats:
    """Of the ways with the lightest heaviest chunk, the most even. Early chunks hold most, so they get less."""
    work = sums - sums[:, None]
    work[np.tril_indices(len(sums))] = np.inf
    heaviest = work[0]
    for _ in range(chunks - 1):
        heaviest = np.maximum(heaviest[:, None], work).min(axis=0)
    squares = np.where(work <= heaviest[-1] * (1 + 1e-9), work**2, np.inf)
    totals, choices = squares[0], []
    for _ in range(chunks - 1):
        options = totals[:, None] + squares
        totals = options.min(axis=0) + 1e-12 * np.arange(len(sums))
        choices.append(options.argmin(axis=0))
    cuts = [len(sums) - 1]
    for choice in reversed(choices):
        cuts.append(choice[cuts[-1]])
    return np.array(cuts[:0:-1])


def _evened(cuts: Floats, sums: Floats, chunks_of: NDArray[np.intp]) -> Floats:
    """Moves a block from a chunk of the busiest stage to another chunk for as long as that evens the stages."""
    chunks, last = len(cuts) + 1, len(sums) - 1
    place, taker = np.arange(chunks - 1), np.arange(chunks)[:, None]
    while True:
        loads = np.diff(sums[[*cuts, last]], prepend=0)[chunks_of].sum(axis=1)
        givers = chunks_of[loads.argmax(), :, None, None]
        moves = ((taker <= place) & (place < givers)).astype(int) - ((givers <= place) & (place < taker))
        tried = np.vstack([cuts, (cuts + moves).reshape(-1, chunks - 1)])
        tried = np.pad(tried, [(0, 0), (0, 1)], constant_values=last)
        tried = tried[(np.diff(tried, prepend=0) > 0).all(axis=1)]
        work = np.diff(sums[tried], prepend=0)
        staged = work[:, chunks_of].sum(axis=2)
        measures = [(work**2).sum(axis=1), (staged**2).sum(axis=1), staged.max(axis=1)]
        if not (best := np.lexsort(np.round(measures, 10))[0]):
            return cuts
        cuts = tried[best, :-1]
