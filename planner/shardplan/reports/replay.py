"""A saved plan's step in full, as the simulator runs it: every span, memory over the step, and the reshards' paths."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field

from shardplan.graph.analysis.structure import layer_of
from shardplan.plans.needs import priced_routes
from shardplan.plans.part import unless
from shardplan.plans.placement import ExpertSplit, expert_split
from shardplan.plans.plan import Plan
from shardplan.plans.writing import place_of
from shardplan.pricing.routes import Routes
from shardplan.reports.saved_groups import SavedGroup, saved_groups
from shardplan.resharding import Layout, Step
from shardplan.simulator.memory import KINDS
from shardplan.simulator.time import Lane
from shardplan.simulator.trace import Interval, MemoryPoint, PhaseTrace, Trace, trace
from shardplan.step.schedules import Action, Timetable, sender
from shardplan.step.schedules import Phase as StepPhase

MAX_SAMPLES = 500
MAX_STAGE_SAMPLES = 4000
"""For all of a pipeline's stages together."""
MAX_PATHS = 2
"""For each of the plan's collectives."""
_LONE_STAGE = (
    StepPhase.COUNTING,
    StepPhase.FIRST_FORWARD,
    StepPhase.BACKWARD,
    StepPhase.FORWARD,
    StepPhase.LAST_BACKWARD,
    StepPhase.OPTIMIZER,
)
"""Its phases as they run. The backward and the forward in the middle alternate."""


class Operator(BaseModel):
    op: str
    module: str
    layer: str | None


class Activity(BaseModel):
    lane: str = Field(description="background runs beside the others, which tile their phase")
    what: str
    kind: str = Field(description="Of a collective; else empty")
    axes: tuple[int, ...]
    overlapped: bool = unless(False, "A product hides part of this collective, and its spans are the rest")


class Phase(BaseModel):
    name: str
    repeats: int
    seconds: float = Field(description="How long the device is busy. Spans in the background may end later")
    spans: list[tuple[int, int, int, int, int]] = Field(
        description="The activity's and the operator's index, the start and length in nanoseconds, and bytes"
    )
    chunk: int | None = unless(None, "In a pipeline, whose it is")
    stage: int | None = unless(None, "That of the chunk")
    sender: int | None = unless(None, "The stage from which it receives, if any")
    received_bytes: int = unless(0, "From that stage")


class MemorySample(BaseModel):
    place: int = Field(description="How many operators have run in the last pass, or a stage's fullest")
    phase: str
    operator: int
    bytes: list[int] = Field(description="For each kind, at the fullest instant since the sample before")


class MemoryCurve(BaseModel):
    kinds: list[str]
    samples: list[MemorySample]


class Stretch(BaseModel):
    name: str = Field(description="gather or reduction")
    chunk: int
    start: int = Field(description="In nanoseconds, as is the end")
    end: int


class StageReplay(BaseModel):
    runs: list[tuple[int, int, int]] = Field(
        description="The phase's index, the pass, and the start in nanoseconds. Between them it waits"
    )
    transfers: list[tuple[int, int, int, int]] = Field(
        description="What arrives in the background: for which phase and pass, its start and its end"
    )
    collectives: list[Stretch] = Field(description="Those of once a step that run in the background")
    waits: list[Stretch] = Field(description="The time lost to those. Other time between runs is the bubble")
    memory: MemoryCurve = Field(
        description="Over its fullest forward, its fullest backward, and the fullest of its other actions"
    )


class PipelineReplay(BaseModel):
    passes: int = Field(description="In the runs: the plan's, or fewer if those are very many")
    skipped_seconds: float = Field(description="What the other passes add to the step, in the steady state")
    stages: list[StageReplay]


class TensorPath(BaseModel):
    shape: tuple[int, ...]
    dtype: str
    source: str
    steps: list[dict[str, Any]]


class Replay(BaseModel):
    """Its step and peak are the plan's, unless the cost model has changed since the plan was made."""

    step_seconds: float
    peak_bytes: int
    phases: list[Phase]
    memory: MemoryCurve = Field(description="In a pipeline, that of the stage nearest its limit")
    activities: list[Activity]
    operators: list[Operator]
    paths: list[list[TensorPath]] = Field(
        description="For each of the plan's collectives, the paths of the largest tensors that take it"
    )
    cluster: str | None = Field(description="The cluster's short name, if it has one")
    pipeline: PipelineReplay | None = unless(None, "Only if there are several stages")
    experts: ExpertSplit | None = unless(None, "Only if the model has experts")
    saved_tensors: list[SavedGroup] = unless([], "Those that are recomputed or offloaded one by one")


class _Catalogue:
    """Numbers the activities and operators that spans and samples name."""

    def __init__(self) -> None:
        self.activities: dict[tuple[Any, ...], int] = {}
        self.operators: dict[tuple[str, str], int] = {}

    def operator(self, routes: Routes, index: int) -> int:
        node = routes.analysis.nodes[index]
        key = (node.kind, node.module) if index >= 0 else ("", "")
        return self.operators.setdefault(key, len(self.operators))

    def phase(self, traced: PhaseTrace, table: Timetable) -> Phase:
        spans = []
        for lane, start, seconds, node, what, call in traced.spans:
            kind, axes, nbytes = (call.kind, call.axes, call.nbytes) if call else ("", (), 0)
            first, last = _nanoseconds(start), _nanoseconds(start + seconds)
            overlapped = lane is Lane.BLOCKING and call is not None and seconds < call.seconds
            activity = self.activities.setdefault((lane, what, kind, axes, overlapped), len(self.activities))
            spans.append((activity, self.operator(traced.routes, node), first, last - first, nbytes))
        phase = Phase(name=traced.phase, repeats=traced.repeats, seconds=traced.seconds, spans=spans)
        if table.stages > 1:
            phase.chunk, phase.stage = traced.chunk, table.stage_of(traced.chunk)
        if traced.received_bytes and (source := sender(table, Action(*traced[:2]))) != phase.stage:
            phase.sender, phase.received_bytes = source, traced.received_bytes
        return phase

    def curve(self, points: list[MemoryPoint], most: int) -> MemoryCurve:
        """The fullest of each run of points, so that no peak is lost."""
        run, kept, totals = math.ceil(len(points) / most), [], [sum(point.held) for point in points]
        for start in range(0, len(points), run):
            place = max(range(start, min(start + run, len(points))), key=totals.__getitem__)
            name, routes, node, held = points[place]
            operator = self.operator(routes, node)
            kept.append(MemorySample(place=place, phase=name, operator=operator, bytes=held))
        return MemoryCurve(kinds=list(KINDS), samples=kept)


def replay(plan: Plan) -> Replay:
    routes, catalogue = priced_routes(plan), _Catalogue()
    traced, staged = trace(routes), routes.config.pipeline is not None
    order = tuple(StepPhase) if staged else _LONE_STAGE
    ordered = sorted(traced.phases, key=lambda each: (each.chunk, order.index(each.phase)))
    phases = [catalogue.phase(each, traced.table) for each in ordered]
    most = min(MAX_SAMPLES, max(MAX_STAGE_SAMPLES // len(traced.memory), 50))
    curves = [catalogue.curve(points, most) for points in traced.memory]
    weighted = zip(curves, routes.config.memory_weights, strict=True)
    memory, _ = max(weighted, key=lambda each: _peak_bytes(each[0]) * each[1])
    return Replay(
        step_seconds=traced.step_seconds,
        peak_bytes=_peak_bytes(memory),
        phases=phases,
        memory=memory,
        activities=[
            Activity(**dict(zip(Activity.model_fields, key, strict=True))) for key in catalogue.activities
        ],
        operators=[Operator(op=op, module=name, layer=layer_of(name)) for op, name in catalogue.operators],
        paths=_paths(plan, routes),
        cluster=routes.config.cluster.spelling,
        pipeline=_pipeline(traced, phases, curves, plan.passes) if staged else None,
        experts=expert_split(plan),
        saved_tensors=saved_groups(plan),
    )


def _pipeline(traced: Trace, phases: list[Phase], curves: list[MemoryCurve], passes: int) -> PipelineReplay:
    numbers = {(phase.name, phase.chunk): number for number, phase in enumerate(phases)}

    def numbered(intervals: list[Interval]) -> Iterator[tuple[int, int, int, int]]:
        for (phase, chunk, micro_batch), start, end in intervals:
            if (phase, chunk) in numbers:
                yield numbers[phase, chunk], micro_batch, _nanoseconds(start), _nanoseconds(end)

    stages = [
        StageReplay(
            runs=[run[:3] for run in numbered(stage.runs)],
            transfers=list(numbered(stage.transfers)),
            collectives=list(map(_stretch, stage.collectives)),
            waits=list(map(_stretch, stage.waits)),
            memory=curve,
        )
        for stage, curve in zip(traced.stages, curves, strict=True)
    ]
    shown = max(stage.runs[-1].end for stage in traced.stages)
    skipped = traced.step_seconds - shown if traced.micro_batches < passes else 0
    return PipelineReplay(passes=traced.micro_batches, skipped_seconds=skipped, stages=stages)


def _stretch(interval: Interval) -> Stretch:
    (phase, chunk, _), start, end = interval
    return Stretch(name=phase, chunk=chunk, start=_nanoseconds(start), end=_nanoseconds(end))


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _peak_bytes(curve: MemoryCurve) -> int:
    return max(sum(sample.bytes) for sample in curve.samples)


def _paths(plan: Plan, routes: Routes) -> list[list[TensorPath]]:
    taken: dict[tuple[str, str, tuple[int, ...]], dict[str, TensorPath]] = defaultdict(dict)
    for what, index, source, steps in _moves(routes):
        path = TensorPath(
            shape=routes.prices.call(index).shape,
            dtype=routes.analysis.nodes[index].dtype,
            source=str(source),
            steps=[{"kind": step.kind, "axes": step.axes, "layout": str(step.layout)} for step in steps],
        )
        for step in steps:
            taken[what, step.kind, step.axes][path.model_dump_json()] = path
    found = (taken[each.what, each.kind, tuple(each.axes)].values() for each in plan.collectives)
    return [sorted(paths, key=lambda path: -math.prod(path.shape))[:MAX_PATHS] for paths in found]


def _moves(routes: Routes) -> Iterator[tuple[str, int, Layout, Sequence[Step]]]:
    """What moves, named as in the plan's collectives; its node; and its first layout and steps."""
    analysis, sharding = routes.analysis, routes.sharding
    for index in routes.structure.decisions:
        if not analysis.is_parameter(index):
            for route in routes.into(index):
                place = place_of(routes, routes.structure.decision_of[route.source])
                if route.forward:
                    made = sharding.strategy(route.source).output
                    yield f"activations of {place}", route.source, made, route.forward
                if route.backward:
                    arising = sharding.strategy(index).input_gradient(route.slot)
                    yield f"activation gradients of {place}", route.source, arising, route.backward
        elif analysis.readers[index]:
            move, (reader, slot) = routes.movement(index), analysis.readers[index][0]
            yield "weights", index, sharding.storage(index).layout, move.gather
            if steps := move.each_pass + move.each_step:
                yield "gradients", index, sharding.strategy(reader).input_gradient(slot), steps
