"""When each stage takes each action of its table: the event loop over a pipeline's stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from shardplan.step.schedules import (
    BACKWARDS,
    FORWARDS,
    MICRO_BATCH_PHASES,
    Action,
    Phase,
    Timetable,
    in_order,
    sender,
)

LEAST_ROUNDS = 8
MAX_ACTIONS = 20_000
"""A step with more is timed for fewer micro-batches, and the steady state's pace is carried on."""

Seconds = Mapping[Phase, Sequence[float]]
"""By phase and chunk."""
_STARTS = {Phase.GATHER: Phase.START_GATHER, Phase.REDUCTION: Phase.START_REDUCTION}


class Durations(NamedTuple):
    busy: Seconds
    """How long an action takes."""
    background: Seconds
    """Traffic that outlasts its action: the transfer that a forward or backward waits for, or what a start queues."""
    own_traffic: Seconds
    """An action's other collectives, for which the traffic that was queued before pauses."""
    slowdown: float
    """The compute that a stage loses to each second of traffic in the background."""


class Ending(NamedTuple):
    seconds: float
    exposed: list[float]
    """By stage: the time lost to the gathers and reductions that began in earlier actions."""


@lru_cache(maxsize=64)
def _events(table: Timetable, micro_batches: int) -> list[tuple[Action, int, int, bool]]:
    """Each action with its stage, the link over which it receives or else -1, and whether that begins early."""
    events = []
    for action, earlier in in_order(table, micro_batches).items():
        stage, flows = table.stage_of(action.chunk), action.phase in FORWARDS + BACKWARDS
        link = sender(table, action) * table.stages + stage if flows else -1
        events.append((action, stage, link, earlier is not None))
    return events


def run_actions(
    table: Timetable,
    micro_batches: int,
    durations: Durations,
    starts: list[tuple[Action, float]] | None = None,
    arrivals: dict[Action, float] | None = None,
) -> Ending:
    """An action starts once its stage is free, and its micro-batch has arrived from the chunk before.

    A transfer needs both its sender and its receiver to have begun it, and its link to be free. Stages that share a
    weight sum its gradient when all of them are ready. `arrivals` gets the end of the background traffic that each
    action needs.
    """
    (busy, background, own_traffic, slowdown), stages = durations, table.stages
    clocks, began, networks, exposed = ([0.0] * stages for _ in range(4))
    left, links, together = [0.0] * micro_batches, defaultdict[int, float](float), None
    ends: list[dict[tuple[Phase, int], float]] = [{} for _ in clocks]
    for action, stage, link, is_early in _events(table, micro_batches):
        phase, chunk, number = action
        start, length, traffic = clocks[stage], busy[phase][chunk], background[phase][chunk]
        if link >= 0:
            arrival = left[number]
            if traffic:
                arrival = links[link] = (
                    max(arrival, links[link], began[stage] if is_early else start) + traffic
                )
                if arrivals is not None:
                    arrivals[action] = arrival
            began[stage], start = start, start + slowdown * traffic
            start = start if start > arrival else arrival
            left[number] = start + length
        elif phase is Phase.WEIGHT:
            began[stage] = start
        elif traffic:
            ends[stage][phase, chunk] = networks[stage] = max(networks[stage], start + length) + traffic
        elif (started := _STARTS.get(phase)) and (started, chunk) in ends[stage]:
            if arrivals is not None:
                arrivals[action] = ends[stage][started, chunk]
            start = max(start + slowdown * background[started][chunk], ends[stage].pop((started, chunk)))
            exposed[stage] += start - clocks[stage]
        elif phase is Phase.TIED and length:
            start = together = together or max(c for c, s in zip(clocks, busy[phase], strict=False) if s)
        if networks[stage] > start and (pause := own_traffic[phase][chunk]):
            networks[stage] += pause
            ends[stage] = {key: end + pause * (end > start) for key, end in ends[stage].items()}
        clocks[stage] = start + length
        if starts is not None:
            starts.append((action, start))
    return Ending(max(clocks), exposed)


def timed_micro_batches(table: Timetable, micro_batches: int, most_actions: int, least_rounds: int) -> int:
    """As many as can be timed one by one, and whole rounds fewer than `micro_batches`."""
    rounds = max(most_actions // (2 * table.chunk_count * table.stages), least_rounds)
    return min(micro_batches, rounds * table.stages + micro_batches % table.stages)


def run_pipeline(table: Timetable, micro_batches: int, durations: Durations) -> Ending:
    """As `run_actions`, for any number of micro-batches."""
    timed = timed_micro_batches(table, micro_batches, MAX_ACTIONS, LEAST_ROUNDS)
    end = run_actions(table, timed, durations)
    if timed == micro_batches:
        return end
    # Unequal chunks make stages wait for each other in every round, so the pace may be slower than any stage's.
    more = timed // table.stages // 2 * table.stages
    pace = (end.seconds - run_actions(table, timed - more, durations).seconds) / more
    steady = [
        durations.busy[p] for p in MICRO_BATCH_PHASES if p not in (Phase.FIRST_FORWARD, Phase.LAST_BACKWARD)
    ]
    for stage in range(table.stages):
        pace = max(pace, sum(seconds[chunk] for seconds in steady for chunk in table.chunks_of(stage)))
    return end._replace(seconds=end.seconds + (micro_batches - timed) * pace)
