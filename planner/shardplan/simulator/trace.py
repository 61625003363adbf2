"""A step in full, for the dashboard and Perfetto: every span, when each action runs, and memory over time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.pricing.routes import Routes
from shardplan.simulator.memory import Bytes, MemorySweep
from shardplan.simulator.simulation import time_program
from shardplan.simulator.time import Lane, Span, Streams
from shardplan.simulator.timeline import Durations, run_actions, timed_micro_batches
from shardplan.step.ir import Receive
from shardplan.step.lower import StageProgram, StepProgram, lower
from shardplan.step.schedules import BACKWARDS, FORWARDS, GATHERS, REDUCTIONS, Action, Phase, Timetable

MAX_RUNS = 20_000
MIN_ROUNDS = 3
"""Of a micro-batch for each stage: enough to fill the pipeline, alternate and drain it."""
_STARTED_BY = {end: start for start, end in (GATHERS, REDUCTIONS)}


class PhaseTrace(NamedTuple):
    phase: Phase
    chunk: int
    repeats: int
    routes: Routes
    """Those of the chunk, whose nodes the spans name."""
    seconds: float
    """How long the device is busy. Spans in the background may end later."""
    spans: list[Span]
    received_bytes: int


class MemoryPoint(NamedTuple):
    phase: str
    routes: Routes
    node: int
    held: Bytes
    """At the fullest instant since the point before."""


class Interval(NamedTuple):
    action: Action
    start: float
    end: float


class StageTrace(NamedTuple):
    runs: list[Interval]
    transfers: list[Interval]
    """What arrives from other stages in the background, by the action that needs it."""
    collectives: list[Interval]
    """The gathers and reductions of once a step that run in the background, by the action that needs them."""
    waits: list[Interval]
    """The time that is lost to those."""


@dataclass(frozen=True)
class Trace:
    step_seconds: float
    table: Timetable
    phases: list[PhaseTrace]
    memory: list[list[MemoryPoint]]
    """By stage: its fullest forward and backward, operator by operator, and the fullest of its other actions."""
    micro_batches: int
    """Those that `stages` covers: the plan's, or fewer if they are very many."""
    stages: list[StageTrace]
    """Of a pipeline."""


def trace(routes: Routes) -> Trace:
    program, stages = lower(routes, folded=False), []
    timings, durations = time_program(program)
    table, timed = program.stages[0].table, program.micro_batches
    phases = [each for stage in program.stages for each in _phases(stage, timed, durations)]
    memory = [_memory(stage, timed) for stage in program.stages]
    if table.stages > 1:
        timed = timed_micro_batches(table, timed, MAX_RUNS, MIN_ROUNDS)
        stages = _stages(table, timed, durations)
    if program.counting:
        counting, seconds = _counting(program.counting)
        phases += counting
        stages = [_after(first, seconds, stage) for first, stage in zip(counting, stages, strict=False)]
    return Trace(timings[0].step_seconds, table, phases, memory, timed, stages)


def _counting(program: StepProgram) -> tuple[list[PhaseTrace], float]:
    """Each stage's counting forwards as one phase, with a span for each lane; and when all stages have ended them."""
    timings, phases = time_program(program)[0], []
    for stage, timing in zip(program.stages, timings, strict=True):
        clock, spans, chunk = 0.0, [], min(stage.chunks)
        for lane in (Lane.COMPUTE, Lane.BLOCKING, Lane.EXPOSED, Lane.HOST):
            if seconds := getattr(timing, f"{lane}_seconds"):
                spans.append(Span(lane, clock, seconds, -1, "counting"))
                clock += seconds
        phases.append(PhaseTrace(Phase.COUNTING, chunk, 1, stage.chunks[chunk].routes, clock, spans, 0))
    return phases, timings[0].step_seconds


def _after(counting: PhaseTrace, seconds: float, stage: StageTrace) -> StageTrace:
    runs, *others = (
        [Interval(each, start + seconds, end + seconds) for each, start, end in kind] for kind in stage
    )
    return StageTrace([Interval(Action(Phase.COUNTING, counting.chunk), 0, counting.seconds), *runs], *others)


def _phases(stage: StageProgram, micro_batches: int, durations: Durations) -> Iterator[PhaseTrace]:
    """Those in which anything happens."""
    for (phase, chunk), repeats in stage.phase_counts(micro_batches).items():
        routes, body, spans = stage.chunks[chunk].routes, stage.body(Action(phase, chunk)), list[Span]()
        Streams(routes).time(body, spans)
        received = sum(call.nbytes for each in body if isinstance(each, Receive) for call in each.calls)
        if spans or durations.background[phase][chunk]:
            yield PhaseTrace(phase, chunk, repeats, routes, durations.busy[phase][chunk], spans, received)


def _stages(table: Timetable, micro_batches: int, durations: Durations) -> list[StageTrace]:
    starts, arrivals = list[tuple[Action, float]](), dict[Action, float]()
    run_actions(table, micro_batches, durations, starts, arrivals)
    stages, ends = [StageTrace([], [], [], []) for _ in range(table.stages)], dict[Action, float]()
    for action, start in starts:
        phase, chunk, _ = action
        runs, transfers, collectives, waits = stages[table.stage_of(chunk)]
        if (arrival := arrivals.get(action)) and phase in _STARTED_BY:
            collectives.append(Interval(action, ends[Action(_STARTED_BY[phase], chunk)], arrival))
            waits += [Interval(action, runs[-1].end, start)] if start > runs[-1].end else []
        elif arrival:
            transfers.append(Interval(action, arrival - durations.background[phase][chunk], arrival))
        ends[action] = start + durations.busy[phase][chunk]
        runs.append(Interval(action, start, ends[action]))
    return [stage._replace(collectives=list(_queued(stage.collectives))) for stage in stages]


def _queued(collectives: list[Interval]) -> Iterator[Interval]:
    """Each has the network once those before it have ended."""
    free = 0.0
    for each in sorted(collectives, key=lambda each: each.end):
        yield each._replace(start=max(each.start, free))
        free = each.end


def _memory(stage: StageProgram, micro_batches: int) -> list[MemoryPoint]:
    sweep, points = MemorySweep(), []
    others = [phase for phase in Phase if phase not in FORWARDS + BACKWARDS]
    for name, phases in ((Phase.FORWARD, FORWARDS), (Phase.BACKWARD, BACKWARDS), (None, others)):
        action, held = sweep.fullest(stage, micro_batches, phases)
        routes, curve = stage.chunks[action.chunk].routes, sweep.curve(stage.body(action), held)
        points += [MemoryPoint(name or action.phase, routes, *point) for point in curve]
    return points
