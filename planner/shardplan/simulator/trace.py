"""A step in full, for the dashboard and Perfetto: every span, when each action runs, and memory over time."""

from dataclasses import dataclass
from typing import NamedTuple

from shardplan.pricing.routes import Routes
from shardplan.simulator.memory import Bytes, MemorySweep
from shardplan.simulator.simulation import time_program
from shardplan.simulator.time import Span, Streams
from shardplan.simulator.timeline import run_actions, timed_micro_batches
from shardplan.step.lower import StageProgram, lower
from shardplan.step.schedules import BACKWARDS, FORWARDS, Action, Phase

MAX_RUNS = 20_000
MIN_ROUNDS = 3
"""Of a micro-batch for each stage: enough to fill the pipeline, alternate and drain it."""


class PhaseTrace(NamedTuple):
    phase: Phase
    chunk: int
    repeats: int
    routes: Routes
    """Those of the chunk, whose nodes the spans name."""
    spans: list[Span]


class MemoryPoint(NamedTuple):
    phase: str
    routes: Routes
    node: int
    held: Bytes
    """At the fullest instant since the point before."""


@dataclass(frozen=True)
class Trace:
    step_seconds: float
    phases: list[PhaseTrace]
    memory: list[list[MemoryPoint]]
    """By stage: its fullest forward and backward, operator by operator, and the fullest of its other actions."""
    micro_batches: int
    """Those that `starts` covers: the plan's, or fewer if they are very many."""
    starts: list[tuple[Action, float]]
    """Of a pipeline's actions."""


def trace(routes: Routes) -> Trace:
    program, phases, starts = lower(routes, folded=False), [], list[tuple[Action, float]]()
    timings, durations = time_program(program)
    for stage in program.stages:
        for (phase, chunk), repeats in stage.phase_counts(program.micro_batches).items():
            own = stage.chunks[chunk].routes
            spans: list[Span] = []
            Streams(own).time(stage.body(Action(phase, chunk)), spans)
            phases += [PhaseTrace(phase, chunk, repeats, own, spans)] if spans else []
    table, timed = program.stages[0].table, program.micro_batches
    if table.stages > 1:
        timed = timed_micro_batches(table, timed, MAX_RUNS, MIN_ROUNDS)
        run_actions(table, timed, durations, starts)
    memory = [_memory(stage, program.micro_batches) for stage in program.stages]
    return Trace(timings[0].step_seconds, phases, memory, timed, starts)


def _memory(stage: StageProgram, micro_batches: int) -> list[MemoryPoint]:
    sweep, points = MemorySweep(), []
    others = [phase for phase in Phase if phase not in FORWARDS + BACKWARDS]
    last = Phase.REDUCTION if stage.table.stages > 1 else Phase.OPTIMIZER
    for name, phases in ((Phase.FORWARD, FORWARDS), (Phase.BACKWARD, BACKWARDS), (last, others)):
        action, held = sweep.fullest(stage, micro_batches, phases)
        routes = stage.chunks[action.chunk].routes
        points += [MemoryPoint(name, routes, *point) for point in sweep.curve(stage.body(action), held)]
    return points
