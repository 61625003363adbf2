"""The order in which a pipeline's stages run their passes, as in `torch.distributed.pipelining`, and when."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from shardplan.sharding.pipeline import can_run, most_in_flight

LEAST_ROUNDS = 8
MAX_TURNS = 20_000
"""A step with more is timed for fewer passes, and the steady state's pace is carried on."""


class Turn(NamedTuple):
    """One pass through one chunk."""

    backward: bool
    chunk: int
    number: int


def schedule_name(interleave: int) -> Literal["1f1b", "interleaved-1f1b"]:
    return "interleaved-1f1b" if interleave > 1 else "1f1b"


def order(stages: int, interleave: int, passes: int, stage: int) -> list[Turn]:
    """Forward turns until the pipeline is full, then one forward and one backward in turn."""
    assert can_run(stages, interleave, passes)

    def turns(backward: bool) -> list[Turn]:
        chunks = range(stage, stages * interleave, stages)
        return [
            Turn(backward, chunk, number)
            for first in range(0, passes, stages)
            for chunk in (chunks[::-1] if backward else chunks)
            for number in range(first, min(first + stages, passes))
        ]

    forwards, backwards = turns(False), turns(True)
    ahead = min(most_in_flight(stages, interleave, stage) - 1, len(forwards))
    steady = [turn for pair in zip(forwards[ahead:], backwards, strict=False) for turn in pair]
    return [*forwards[:ahead], *steady, *backwards[len(forwards) - ahead :]]


def held_at_first_backward(stages: int, interleave: int, passes: int, stage: int) -> list[int]:
    """The passes in flight in each of a stage's chunks."""
    counts, left = [0] * interleave, most_in_flight(stages, interleave, stage)
    for first in range(0, min(passes, left), stages):
        for chunk in range(interleave):
            taken = min(stages, passes - first, left)
            counts[chunk], left = counts[chunk] + taken, left - taken
    return counts


@lru_cache(maxsize=64)
def _sequence(stages: int, interleave: int, passes: int) -> list[Turn]:
    """All stages' turns, each after those that it waits for."""
    waiting = [order(stages, interleave, passes, stage)[::-1] for stage in range(stages)]
    done: dict[Turn, None] = {}
    last = stages * interleave - 1
    while any(waiting):
        before = len(done)
        for turns in waiting:
            while turns:
                backward, chunk, number = turns[-1]
                if chunk != last * backward and (backward, chunk + 2 * backward - 1, number) not in done:
                    break
                done[turns.pop()] = None
        assert len(done) > before, "the stages wait for each other"
    return list(done)


def run_turns(
    passes: int,
    seconds: Sequence[tuple[float, float]],
    ready: Sequence[float],
    starts: list[tuple[Turn, float]] | None = None,
) -> list[float]:
    """When each stage ends its last turn, from when it is `ready` and each chunk's forward and backward `seconds`."""
    stages, clocks = len(ready), list(ready)
    passed = [0.0] * passes  # when each pass left the chunk before
    for turn in _sequence(stages, len(seconds) // stages, passes):
        backward, chunk, number = turn
        stage = chunk % stages
        start = clocks[stage] if clocks[stage] > passed[number] else passed[number]
        clocks[stage] = passed[number] = start + seconds[chunk][backward]
        if starts is not None:
            starts.append((turn, start))
    return clocks


def timed_passes(stages: int, chunks: int, passes: int, most_turns: int, least_rounds: int) -> int:
    """As many as can be timed one by one, and whole rounds fewer than `passes`."""
    rounds = max(most_turns // (2 * chunks * stages), least_rounds)
    return min(passes, rounds * stages + passes % stages)


def ends(passes: int, seconds: Sequence[tuple[float, float]], ready: Sequence[float]) -> list[float]:
    """As `run_turns`, for any number of passes."""
    stages = len(ready)
    timed = timed_passes(stages, len(seconds), passes, MAX_TURNS, LEAST_ROUNDS)
    found = run_turns(timed, seconds, ready)
    if timed == passes:
        return found
    # Unequal chunks make stages wait for each other in every round, so the pace may be slower than any stage's.
    more = timed // stages // 2 * stages
    pace = (max(found) - max(run_turns(timed - more, seconds, ready))) / more
    pace = max(pace, *(sum(map(sum, seconds[stage::stages])) for stage in range(stages)))
    return [end + (passes - timed) * pace for end in found]
