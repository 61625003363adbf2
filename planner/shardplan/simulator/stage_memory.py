"""The most memory that a device of each stage holds: its chunks at rest, the passes in flight, and one at work."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.pricing.chunking import ChunkRoutes, shared_parameters
from shardplan.pricing.routes import Routes
from shardplan.sharding.pipeline import can_run
from shardplan.simulator.memory import (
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
from shardplan.step.schedules import order

Bytes = NDArray[np.int64]
"""By kind."""
RESTING, FORWARD, WAITING, BACKWARD = range(4)
ROUNDS_TO_REPEAT = 4
"""After so many rounds of passes a stage only holds again what it has held."""


class _Moment(NamedTuple):
    place: int
    """Of the chunk at work, among the stage's."""
    backward: bool
    flying: tuple[int, ...]
    """By chunk, the other passes in flight."""
    accumulated: tuple[bool, ...]
    """By chunk, whether earlier passes have left their gradients."""

    def is_within(self, other: "_Moment") -> bool:
        held = zip(self.flying + self.accumulated, other.flying + other.accumulated, strict=True)
        return self[:2] == other[:2] and all(own <= theirs for own, theirs in held)


def stage_peaks(routes: Routes, chunks: Sequence[ChunkRoutes]) -> list[Peak]:
    pipeline, passes = routes.config.pipeline, routes.config.passes
    assert pipeline is not None
    stages, interleave = pipeline.stages, pipeline.interleave
    states, reducing, peaks = cache(chunk_states), cache(reducing_bytes), []
    for stage in range(stages):
        own = {number: chunks[number] for number in pipeline.chunks_of(stage)}
        # Once it alternates, a stage is as full as it was before, and has gradients too.
        alternates = passes >= ROUNDS_TO_REPEAT * stages or (interleave == 1 and passes > stages - stage)
        held = []
        for place, backward, counts, sums in _moments(stages, interleave, passes, stage, alternates):
            each = [states(chunk, has) for chunk, has in zip(own.values(), sums, strict=True)]
            working = each[place]
            total = working[BACKWARD if backward else FORWARD] - working[RESTING]
            for count, state in zip(counts, each, strict=True):
                total = total + state[RESTING] + count * in_flight_bytes(state)
            held.append(total)
        resting = sum(states(chunk, True)[RESTING] for chunk in own.values())
        held += [resting + reducing(chunk) for chunk in own.values()]
        peak = max(held, key=np.sum) - counted_twice(routes, stage)
        peaks.append(Peak(named_kinds(peak)))
    return peaks


def _moments(stages: int, interleave: int, passes: int, stage: int, summed: bool = False) -> list[_Moment]:
    """The different states in which a stage takes a turn. With `summed`, it has gradients from the start."""
    passes = min(passes, ROUNDS_TO_REPEAT * stages)
    flying, accumulated, found = [0] * interleave, [summed] * interleave, []
    for backward, number, _ in order(stages, interleave, passes, stage):
        place = number // stages
        flying[place] -= backward
        found.append(_Moment(place, backward, tuple(flying), tuple(accumulated)))
        flying[place] += not backward
        accumulated[place] |= backward
    return list(dict.fromkeys(found))


def filling_passes(stages: int, interleave: int, passes: int, stage: int) -> int:
    """The fewest passes with which a stage gets as full as with all of them."""
    wanted = set(_moments(stages, interleave, passes, stage))
    for count in (count for count in range(1, passes) if can_run(stages, interleave, count)):
        reached = set(_moments(stages, interleave, count, stage))
        if all(any(moment.is_within(other) for other in reached) for moment in wanted - reached):
            return count
    return passes


def chunk_states(chunk: ChunkRoutes, accumulated: bool) -> Bytes:
    """A row for each of RESTING, FORWARD, WAITING and BACKWARD."""
    found = chunk_memory(chunk, accumulated=accumulated)
    return np.array([by_kind(held) for held in (found.resting, found.forward, found.waiting, found.backward)])


def in_flight_bytes(states: Bytes) -> Bytes:
    """Of one pass in flight. What it was sent, and what it sent on, count as activations."""
    saved: Bytes = states[WAITING] - states[RESTING]
    saved += saved[KINDS.index(TRANSIENTS)] * by_kind({ACTIVATIONS: 1, TRANSIENTS: -1})
    return saved


def by_kind(amounts: dict[str, int]) -> Bytes:
    return np.array([amounts.get(kind, 0) for kind in KINDS])


def named_kinds(held: Bytes) -> dict[str, int]:
    return dict(zip(KINDS, held.tolist(), strict=True))


def reducing_bytes(chunk: ChunkRoutes) -> Bytes:
    """What the largest once-a-step reduction adds: a bucket, and its results. The weights' copies are gone by then."""
    most = copies = 0
    for number, group in enumerate(chunk.structure.group_parameters):
        moves = [move for index in group if not (move := chunk.movement(index)).in_place]
        copies += sum(move.copy_bytes for move in moves if move.zero < 3)
        if chunk.outline.kinds[number] == number:
            most = max(
                most,
                sum(move.accumulator_bytes + move.master_gradient_bytes for move in moves if move.each_step),
            )
    return by_kind({TRANSIENTS: most, GATHERED: -copies})


def counted_twice(routes: Routes, stage: int) -> Bytes:
    """A weight that several chunks of one stage read is there only once."""
    pipeline, workload, extra = routes.config.pipeline, routes.config.workload, by_kind({})
    assert pipeline is not None
    for index, chunks in shared_parameters(routes.config).items():
        move, elements = (
            routes.movement(index),
            routes.prices.elements(index, routes.sharding.storage(index).layout),
        )
        once = {
            WEIGHTS: elements * workload.master_itemsize(index),
            OPTIMIZER: int(elements * workload.state_itemsize(index)),
            GRADIENTS: move.accumulator_bytes,
            GATHERED: move.copy_bytes * (move.zero < 3),
        }
        extra += by_kind(once) * max(sum(chunk % pipeline.stages == stage for chunk in chunks) - 1, 0)
    return extra
