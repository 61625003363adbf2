"""A stage's collectives in one step, added up."""

from dataclasses import dataclass

from shardplan.pricing.chunking import ChunkRoutes
from shardplan.step.ir import SEND, collective_calls
from shardplan.step.lower import StageProgram, StepProgram
from shardplan.step.schedules import MICRO_BATCH_PHASES, Action

HIDDEN, ONCE_A_STEP = -1, -2
"""In place of a decision node: for a bucket or a transfer that runs beside compute, and for a bucket that cannot."""

TrafficKey = tuple[str, int, str, tuple[int, ...]]
"""What moves, the decision node that it moves for, the kind of collective, and its axes."""


@dataclass(slots=True)
class Traffic:
    calls: int = 0
    nbytes: int = 0
    seconds: float = 0.0


def stage_traffic(program: StepProgram, stage: int) -> dict[TrafficKey, Traffic]:
    found: dict[TrafficKey, Traffic] = {}
    for part in filter(None, (program, program.counting)):
        _add_traffic(found, part.stages[stage], part.micro_batches)
    return found


def _add_traffic(found: dict[TrafficKey, Traffic], stage: StageProgram, micro_batches: int) -> None:
    for (phase, chunk), times in stage.phase_counts(micro_batches).items():
        routes = stage.chunks[chunk].routes
        for call, count in collective_calls(stage.body(Action(phase, chunk)), times):
            if phase not in MICRO_BATCH_PHASES:
                decision = HIDDEN if stage.table.overlaps and call.node < 0 else ONCE_A_STEP
            elif call.node < 0 or (call.kind == SEND and stage.table.overlaps):
                decision = HIDDEN
            elif isinstance(routes, ChunkRoutes):
                decision = routes.whole.structure.decision_of[routes.chunk.whole[call.node]]
            else:
                decision = routes.structure.decision_of[call.node]
            traffic = found.setdefault((call.payload.value, decision, call.kind, call.axes), Traffic())
            traffic.calls += count
            traffic.nbytes += count * call.nbytes
            traffic.seconds += count * call.seconds
