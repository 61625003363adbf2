"""A pipeline's step turn by turn: when each stage runs what, and what it holds meanwhile."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from shardplan.pricing.chunking import ChunkRoutes
from shardplan.pricing.routes import Routes
from shardplan.simulator.memory import Sample, chunk_memory
from shardplan.simulator.stage_memory import (
    BACKWARD,
    FORWARD,
    RESTING,
    ROUNDS_TO_REPEAT,
    Bytes,
    by_kind,
    chunk_states,
    counted_twice,
    in_flight_bytes,
    named_kinds,
    reducing_bytes,
)
from shardplan.simulator.stage_time import TIED, StageTimes
from shardplan.step.schedules import Turn, order, run_turns, timed_passes

MAX_RUNS = 20_000
MIN_ROUNDS = 3
"""Of a pass for each stage: enough to fill the pipeline, alternate and drain it."""


class Run(NamedTuple):
    phase: str
    chunk: int
    number: int
    """Of the pass; 0 for what runs once a step."""
    start: float


class _Moment(NamedTuple):
    nbytes: int
    backward: bool
    chunk: int
    accumulated: bool
    beside: Bytes
    """The stage's other chunks, and the other passes in flight."""


def stage_runs(
    times: StageTimes, passes: int, seconds: dict[tuple[str, int], float]
) -> tuple[list[list[Run]], int]:
    """Each stage's runs, and how many passes they cover. `seconds` has each chunk's phases that take time."""
    stages, chunks = len(times.timings), len(times.turns)
    timed = timed_passes(stages, chunks, passes, MAX_RUNS, MIN_ROUNDS)
    runs: list[list[Run]] = [[] for _ in range(stages)]

    def once(phase: str, stage: int, clock: float) -> float:
        for chunk in range(stage, chunks, stages):
            if (phase, chunk) in seconds:
                runs[stage].append(Run(phase, chunk, 0, clock))
                clock += seconds[phase, chunk]
        return clock

    starts: list[tuple[Turn, float]] = []
    ends = run_turns(timed, times.turns, [once("gather", stage, 0) for stage in range(stages)], starts)
    for (backward, chunk, number), start in starts:
        runs[chunk % stages].append(Run("backward" if backward else "forward", chunk, number, start))
    ends = [once("reduction", stage, end) for stage, end in enumerate(ends)]
    together = max((end for end, shared in zip(ends, times.shared, strict=True) if shared.calls), default=0.0)
    for stage, end in enumerate(ends):
        once("optimizer", stage, once(TIED, stage, together) if times.shared[stage].calls else end)
    return runs, timed


def fullest_turns(
    routes: Routes, priced: Sequence[ChunkRoutes], chunks: Sequence[ChunkRoutes]
) -> Iterator[list[tuple[int, Sample]]]:
    """For each stage its fullest forward, backward and reduction, operator by operator, each with its chunk."""
    pipeline = routes.config.pipeline
    assert pipeline is not None
    passes = min(routes.config.passes, ROUNDS_TO_REPEAT * pipeline.stages)

    states = cache(chunk_states)

    def moments(stage: int) -> Iterator[_Moment]:
        own = pipeline.chunks_of(stage)
        accumulated, flying = dict.fromkeys(own, False), dict.fromkeys(own, 0)
        held = {chunk: states(priced[chunk], False)[RESTING] for chunk in own}
        total = sum(held.values()) - counted_twice(routes, stage)
        for backward, chunk, _ in order(pipeline.stages, pipeline.interleave, passes, stage):
            others, state = total - held[chunk], states(priced[chunk], accumulated[chunk])
            beside = others + (flying[chunk] - backward) * in_flight_bytes(state)
            nbytes = int((beside + state[BACKWARD if backward else FORWARD]).sum())
            yield _Moment(nbytes, backward, chunk, accumulated[chunk], beside)
            flying[chunk] += -1 if backward else 1
            accumulated[chunk] |= backward
            state = states(priced[chunk], accumulated[chunk])
            held[chunk] = state[RESTING] + flying[chunk] * in_flight_bytes(state)
            total = others + held[chunk]

    @cache
    def samples(chunk: int, accumulated: bool) -> list[Sample]:
        found: list[Sample] = []
        chunk_memory(chunks[chunk], accumulated=accumulated, samples=found)
        return found

    for stage in range(pipeline.stages):
        turns, found = list(moments(stage)), []
        for backward, name in enumerate(("forward", "backward")):
            turn = max((each for each in turns if each.backward == backward), key=lambda each: each.nbytes)
            found += [
                (turn.chunk, (phase, index, named_kinds(turn.beside + by_kind(held))))
                for phase, index, held in samples(turn.chunk, turn.accumulated)
                if phase == name
            ]
        own = [priced[chunk] for chunk in pipeline.chunks_of(stage)]
        resting = sum(states(chunk, True)[RESTING] for chunk in own) - counted_twice(routes, stage)
        reducing = max((resting + reducing_bytes(chunk) for chunk in own), key=np.sum)
        yield [*found, (stage, ("reduction", -1, named_kinds(reducing)))]
