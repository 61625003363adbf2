"""When each stage takes each action of its table: the event loop over a pipeline's stages."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from shardplan.step.schedules import Action, Phase, schedule

LEAST_ROUNDS = 8
MAX_ACTIONS = 20_000
"""A step with more is timed for fewer micro-batches, and the steady state's pace is carried on."""

Seconds = Mapping[Phase, Sequence[float]]
"""How long an action takes, by phase and chunk."""


def run_actions(
    stages: int, micro_batches: int, seconds: Seconds, starts: list[tuple[Action, float]] | None = None
) -> float:
    """When the last stage ends. An action starts once its stage is free and its micro-batch has left the chunk before.

    Stages that share a weight sum its gradient when all of them are ready.
    """
    forward, backward, tied = Phase.FORWARD, Phase.BACKWARD, Phase.TIED
    clocks, left, together = [0.0] * stages, [0.0] * micro_batches, None
    for action in _in_order(stages, len(seconds[forward]) // stages, micro_batches):
        phase, chunk, number = action
        start, length = clocks[chunk % stages], seconds[phase][chunk]
        if phase is forward or phase is backward:
            start = start if start > left[number] else left[number]
            left[number] = start + length
        elif phase is tied and length:
            start = together = together or max(c for c, s in zip(clocks, seconds[tied], strict=False) if s)
        clocks[chunk % stages] = start + length
        if starts is not None:
            starts.append((action, start))
    return max(clocks)


def timed_micro_batches(
    stages: int, chunks: int, micro_batches: int, most_actions: int, least_rounds: int
) -> int:
    """As many as can be timed one by one, and whole rounds fewer than `micro_batches`."""
    rounds = max(most_actions // (2 * chunks * stages), least_rounds)
    return min(micro_batches, rounds * stages + micro_batches % stages)


def pipeline_seconds(stages: int, micro_batches: int, seconds: Seconds) -> float:
    """As `run_actions`, for any number of micro-batches."""
    forward, backward = seconds[Phase.FORWARD], seconds[Phase.BACKWARD]
    timed = timed_micro_batches(stages, len(forward), micro_batches, MAX_ACTIONS, LEAST_ROUNDS)
    end = run_actions(stages, timed, seconds)
    if timed == micro_batches:
        return end
    # Unequal chunks make stages wait for each other in every round, so the pace may be slower than any stage's.
    more = timed // stages // 2 * stages
    pace = (end - run_actions(stages, timed - more, seconds)) / more
    pace = max(pace, *(sum(forward[stage::stages]) + sum(backward[stage::stages]) for stage in range(stages)))
    return end + (micro_batches - timed) * pace


@lru_cache(maxsize=64)
def _in_order(stages: int, interleave: int, micro_batches: int) -> list[Action]:
    """All stages' actions, each after those that it waits for."""
    tables = [list(schedule(stages, interleave, micro_batches, stage))[::-1] for stage in range(stages)]
    done: dict[Action, None] = {}

    def is_ready(action: Action) -> bool:
        phase, chunk, number = action
        if phase is Phase.FORWARD:
            return chunk == 0 or (phase, chunk - 1, number) in done
        if phase is Phase.BACKWARD:
            return chunk == stages * interleave - 1 or (phase, chunk + 1, number) in done
        return phase is not Phase.TIED or all((Phase.REDUCTION, stage, 0) in done for stage in range(stages))

    while any(tables):
        before = len(done)
        for table in tables:
            while table and is_ready(table[-1]):
                done[table.pop()] = None
        assert len(done) > before, "the stages wait for each other"
    return list(done)
