"""The most memory that a device of each stage holds: its chunks at rest, the passes in flight, and one at work."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardplan.plans.chunking import ChunkRoutes, shared_parameters
from shardplan.plans.memory import (
    ACTIVATIONS,
    GATHERED,
    GRADIENTS,
    KINDS,
    OPTIMIZER,
    TRANSIENTS,
    WEIGHTS,
    Peak,
    chunk_memory,
)
from shardplan.plans.routes import Routes
from shardplan.plans.schedules import order

Bytes = NDArray[np.int64]
"""By kind."""
RESTING, FORWARD, WAITING, BACKWARD = range(4)
ROUNDS_TO_REPEAT = 4
"""After so many rounds of passes a stage only holds again what it has held."""


def stage_peaks(routes: Routes, chunks: Sequence[ChunkRoutes]) -> list[Peak]:
    pipeline, passes = routes.setting.pipeline, routes.setting.passes
    assert pipeline is not None
    stages, interleave = pipeline.stages, pipeline.interleave

    @cache
    def states(chunk: ChunkRoutes, accumulated: bool) -> Bytes:
        found = chunk_memory(chunk, accumulated=accumulated)
        moments = found.resting, found.forward, found.waiting, found.backward
        return np.array([[held[kind] for kind in KINDS] for held in moments])

    reducing, peaks = cache(_reducing), []
    for stage in range(stages):
        own = {number: chunks[number] for number in pipeline.chunks_of(stage)}
        turns = order(stages, interleave, min(passes, ROUNDS_TO_REPEAT * stages), stage)
        # Once it alternates, a stage is as full as it was before, and has gradients too.
        alternates = passes >= ROUNDS_TO_REPEAT * stages or (interleave == 1 and passes > stages - stage)
        accumulated, flying = dict.fromkeys(own, alternates), dict.fromkeys(own, 0)
        moments: dict[tuple[int, bool, tuple[int, ...], tuple[bool, ...]], None] = {}
        for backward, number, _ in turns:
            flying[number] -= backward
            moments[number, backward, tuple(flying.values()), tuple(accumulated.values())] = None
            flying[number] += not backward
            accumulated[number] |= backward
        held = []
        for number, backward, counts, sums in moments:
            each = [states(chunk, has) for chunk, has in zip(own.values(), sums, strict=True)]
            working = each[number // stages]
            total = working[BACKWARD if backward else FORWARD] - working[RESTING]
            for count, state in zip(counts, each, strict=True):
                total = total + state[RESTING] + count * _saved(state)
            held.append(total)
        resting = sum(states(chunk, True)[RESTING] for chunk in own.values())
        held += [resting + reducing(chunk) for chunk in own.values()]
        peak = max(held, key=np.sum) - _counted_twice(routes, stage)
        peaks.append(Peak(dict(zip(KINDS, peak.tolist(), strict=True))))
    return peaks


def _saved(states: Bytes) -> Bytes:
    """Of one pass in flight. What it was sent, and what it sent on, count as activations."""
    saved: Bytes = states[WAITING] - states[RESTING]
    saved += saved[KINDS.index(TRANSIENTS)] * _by_kind({ACTIVATIONS: 1, TRANSIENTS: -1})
    return saved


def _by_kind(amounts: dict[str, int]) -> Bytes:
    return np.array([amounts.get(kind, 0) for kind in KINDS])


def _reducing(chunk: ChunkRoutes) -> Bytes:
    """What the largest once-a-step reduction adds: a bucket, and its results. The weights' copies are gone by then."""
    most = copies = 0
    for number, unit in enumerate(chunk.structure.unit_parameters):
        moves = [move for index in unit if not (move := chunk.movement(index)).in_place]
        copies += sum(move.copy_bytes for move in moves if move.zero < 3)
        if chunk.outline.kinds[number] == number:
            most = max(
                most,
                sum(move.accumulator_bytes + move.master_gradient_bytes for move in moves if move.each_step),
            )
    return _by_kind({TRANSIENTS: most, GATHERED: -copies})


def _counted_twice(routes: Routes, stage: int) -> Bytes:
    """A weight that several chunks of one stage read is there only once."""
    pipeline, workload, extra = routes.setting.pipeline, routes.setting.workload, _by_kind({})
    assert pipeline is not None
    for index, chunks in shared_parameters(routes.setting).items():
        move, elements = (
            routes.movement(index),
            routes.prices.elements(index, routes.assignment.storage(index).layout),
        )
        once = {
            WEIGHTS: elements * workload.master_itemsize(index),
            OPTIMIZER: int(elements * workload.state_itemsize(index)),
            GRADIENTS: move.accumulator_bytes,
            GATHERED: move.copy_bytes * (move.zero < 3),
        }
        extra += _by_kind(once) * max(sum(chunk % pipeline.stages == stage for chunk in chunks) - 1, 0)
    return extra
