"""A saved plan's step in full, as the simulator runs it: every span, memory over the step, and the reshards' paths."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from shardplan.cluster.presets import preset_spelling
from shardplan.graph.analysis.structure import layer_of
from shardplan.plans.needs import priced_routes
from shardplan.plans.part import unless
from shardplan.plans.placement import ExpertSplit, expert_split
from shardplan.plans.plan import Plan
from shardplan.pricing.chunking import chunk_routes, priced_chunks
from shardplan.pricing.routes import Routes
from shardplan.resharding import Layout, Step
from shardplan.simulator.memory import KINDS, Sample, peak_memory
from shardplan.simulator.stage_replay import fullest_turns, stage_runs
from shardplan.simulator.stage_time import TIED, time_stages
from shardplan.simulator.time import Span, time_chunk, time_step

Key = TypeVar("Key", bound=Hashable)

MAX_SAMPLES = 500
MAX_STAGE_SAMPLES = 4000
"""For all of a pipeline's stages together."""
MAX_PATHS = 2
"""For each of the plan's collectives."""
_PHASES = ("first forward", "backward", "forward", "last backward", "optimizer")
"""As they run. The second and third take turns."""
_STAGE_PHASES = ("gather", "forward", "backward", "reduction", TIED, "optimizer")


class Operator(BaseModel):
    op: str
    module: str
    layer: str | None


class Activity(BaseModel):
    lane: str = Field(description="background runs beside the others, which tile their phase")
    what: str
    kind: str = Field(description="Of a collective; else empty")
    axes: tuple[int, ...]


class Phase(BaseModel):
    name: str
    repeats: int
    seconds: float
    spans: list[tuple[int, int, int, int, int]] = Field(
        description="The activity's and the operator's index, the start and length in nanoseconds, and bytes"
    )
    chunk: int | None = unless(None, "In a pipeline, whose it is. Chunks go to the stages in turn")


class MemorySample(BaseModel):
    place: int = Field(description="How many operators have run in the last pass, or a stage's fullest")
    phase: str
    operator: int
    bytes: list[int] = Field(description="For each kind, at the fullest instant since the sample before")


class MemoryCurve(BaseModel):
    kinds: list[str]
    samples: list[MemorySample]


class StageReplay(BaseModel):
    runs: list[tuple[int, int, int]] = Field(
        description="The phase's index, the pass, and the start in nanoseconds. Between them it waits"
    )
    memory: MemoryCurve = Field(
        description="Over its fullest forward, its fullest backward, and the reduction"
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
    memory: MemoryCurve = Field(description="In a pipeline, that of the fullest stage")
    activities: list[Activity]
    operators: list[Operator]
    paths: list[list[TensorPath]] = Field(
        description="For each of the plan's collectives, the paths of the largest tensors that take it"
    )
    cluster: str | None = Field(description="The cluster's short name, if it has one")
    pipeline: PipelineReplay | None = unless(None, "Only if there are several stages")
    experts: ExpertSplit | None = unless(None, "Only if the model has experts")


class _Catalogue:
    """Numbers the activities and operators that spans and samples name."""

    def __init__(self) -> None:
        self.activities: dict[tuple[Any, ...], int] = {}
        self.operators: dict[tuple[str, str], int] = {}

    def operator(self, routes: Routes, index: int) -> int:
        node = routes.analysis.nodes[index]
        return _number(self.operators, (node.kind, node.module) if index >= 0 else ("", ""))

    def phases(self, routes: Routes, spans: list[Span], chunk: int | None = None) -> list[Phase]:
        phases: dict[str, Phase] = {}
        for span in spans:
            if span.phase not in phases:
                phases[span.phase] = Phase(
                    name=span.phase, repeats=span.repeats, seconds=0, spans=[], chunk=chunk
                )
            phase, start, end = phases[span.phase], span.start, span.start + span.seconds
            phase.seconds = max(phase.seconds, end)
            activity = _number(self.activities, (span.lane, span.what, span.kind, span.axes))
            first, last = round(start * 1e9), round(end * 1e9)
            phase.spans.append((activity, self.operator(routes, span.node), first, last - first, span.nbytes))
        return [phases[name] for name in (_PHASES if chunk is None else _STAGE_PHASES) if name in phases]

    def curve(self, samples: list[tuple[Routes, Sample]], most: int) -> MemoryCurve:
        """The fullest of each run of samples, so that no peak is lost."""
        run, kept = math.ceil(len(samples) / most), []
        totals = [sum(held.values()) for _, (_, _, held) in samples]
        for start in range(0, len(samples), run):
            place = max(range(start, min(start + run, len(samples))), key=totals.__getitem__)
            routes, (name, index, held) = samples[place]
            nbytes, operator = [held[kind] for kind in KINDS], self.operator(routes, index)
            kept.append(MemorySample(place=place, phase=name, operator=operator, bytes=nbytes))
        return MemoryCurve(kinds=list(KINDS), samples=kept)


def replay(plan: Plan) -> Replay:
    routes, catalogue, pipeline = priced_routes(plan), _Catalogue(), None
    if routes.config.pipeline:
        step_seconds, phases, pipeline = _replay_stages(routes, catalogue)
        memory = max((stage.memory for stage in pipeline.stages), key=_peak_bytes)
    else:
        spans: list[Span] = []
        samples: list[Sample] = []
        step_seconds = time_step(routes, spans).step_seconds
        peak_memory(routes, samples)
        phases = catalogue.phases(routes, spans)
        memory = catalogue.curve([(routes, sample) for sample in samples], MAX_SAMPLES)
    return Replay(
        step_seconds=step_seconds,
        peak_bytes=_peak_bytes(memory),
        phases=phases,
        memory=memory,
        activities=[
            Activity(**dict(zip(Activity.model_fields, key, strict=True))) for key in catalogue.activities
        ],
        operators=[Operator(op=op, module=name, layer=layer_of(name)) for op, name in catalogue.operators],
        paths=_paths(plan, routes),
        cluster=preset_spelling(routes.config.cluster),
        pipeline=pipeline,
        experts=expert_split(plan),
    )


def _replay_stages(routes: Routes, catalogue: _Catalogue) -> tuple[float, list[Phase], PipelineReplay]:
    priced, passes = priced_chunks(routes), routes.config.passes
    chunks, times = [chunk_routes(routes, n) for n in range(len(priced))], time_stages(routes, priced)
    stages, phases = len(times.timings), []
    for number, chunk in enumerate(chunks):
        time_chunk(chunk, spans := [])
        if number < stages and (tied := times.shared[number]).calls:
            spans.append(
                Span(TIED, 1, "exposed", 0, tied.seconds, -1, "gradients", "all_reduce", (0,), tied.nbytes)
            )
        phases += catalogue.phases(chunk, spans, number)
    numbers = {(phase.name, phase.chunk or 0): n for n, phase in enumerate(phases)}
    for phase in phases:
        phase.repeats = passes if phase.name in ("forward", "backward") else 1
    runs, timed = stage_runs(times, passes, {key: phases[n].seconds for key, n in numbers.items()})
    most = min(MAX_SAMPLES, max(MAX_STAGE_SAMPLES // stages, 50))
    replayed = [
        StageReplay(
            runs=[
                (numbers[run.phase, run.chunk], run.number, round(run.start * 1e9))
                for run in own
                if (run.phase, run.chunk) in numbers
            ],
            memory=catalogue.curve([(chunks[chunk], sample) for chunk, sample in samples], most),
        )
        for own, samples in zip(runs, fullest_turns(routes, priced, chunks), strict=True)
    ]
    step = times.timings[0].step_seconds
    shown = max(start / 1e9 + phases[n].seconds for n, _, start in (stage.runs[-1] for stage in replayed))
    skipped = step - shown if timed < passes else 0
    return step, phases, PipelineReplay(passes=timed, skipped_seconds=skipped, stages=replayed)


def _peak_bytes(curve: MemoryCurve) -> int:
    return max(sum(sample.bytes) for sample in curve.samples)


def _number(numbers: dict[Key, int], key: Key) -> int:
    return numbers.setdefault(key, len(numbers))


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
                node = analysis.nodes[routes.structure.decisions[routes.structure.decision_of[route.source]]]
                place = re.sub(r"\b\d+\b", "*", node.module) or node.name.removesuffix(":shared")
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
