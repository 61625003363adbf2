"""A saved plan's step in full, as the simulator runs it: every span, memory over the step, and the reshards' paths."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from shardplan.cluster.presets import preset_spelling
from shardplan.plans.memory import Sample, peak_memory
from shardplan.plans.needs import priced_routes
from shardplan.plans.plan import Plan
from shardplan.plans.routes import Routes
from shardplan.plans.timeline import Span, time_step
from shardplan.resharding import Layout, Step
from shardplan.strategies.structure import layer_of

Key = TypeVar("Key", bound=Hashable)

MAX_SAMPLES = 500
MAX_PATHS = 2
"""For each of the plan's collectives."""
_PHASES = ("first forward", "backward", "forward", "last backward", "optimizer")
"""As they run. The second and third take turns."""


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


class MemorySample(BaseModel):
    place: int = Field(description="How many operators have run in the last pass")
    phase: str
    operator: int
    bytes: list[int] = Field(description="For each kind, at the fullest instant since the sample before")


class MemoryCurve(BaseModel):
    kinds: list[str]
    samples: list[MemorySample]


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
    memory: MemoryCurve
    activities: list[Activity]
    operators: list[Operator]
    paths: list[list[TensorPath]] = Field(
        description="For each of the plan's collectives, the paths of the largest tensors that take it"
    )
    cluster: str | None = Field(description="The cluster's short name, if it has one")


def replay(plan: Plan) -> Replay:
    routes = priced_routes(plan)
    spans: list[Span] = []
    samples: list[Sample] = []
    timing, peak = time_step(routes, spans), peak_memory(routes, samples)
    activities: dict[tuple[Any, ...], int] = {}
    operators: dict[tuple[str, str], int] = {}

    def operator(index: int) -> int:
        node = routes.program.nodes[index]
        return _number(operators, (node.kind, node.module) if index >= 0 else ("", ""))

    phases: dict[str, Phase] = {}
    for span in spans:
        if span.phase not in phases:
            phases[span.phase] = Phase(name=span.phase, repeats=span.repeats, seconds=0, spans=[])
        phase, start, end = phases[span.phase], span.start, span.start + span.seconds
        phase.seconds = max(phase.seconds, end)
        activity = _number(activities, (span.lane, span.what, span.kind, span.axes))
        first, last = round(start * 1e9), round(end * 1e9)
        phase.spans.append((activity, operator(span.node), first, last - first, span.nbytes))
    kinds = list(peak.breakdown)
    curve = [
        MemorySample(place=place, phase=name, operator=operator(index), bytes=[held[kind] for kind in kinds])
        for place, (name, index, held) in _thinned(samples)
    ]
    return Replay(
        step_seconds=timing.step_seconds,
        peak_bytes=peak.nbytes,
        phases=[phases[name] for name in sorted(phases, key=_PHASES.index)],
        memory=MemoryCurve(kinds=kinds, samples=curve),
        activities=[Activity(**dict(zip(Activity.model_fields, key, strict=True))) for key in activities],
        operators=[Operator(op=op, module=module, layer=layer_of(module)) for op, module in operators],
        paths=_paths(plan, routes),
        cluster=preset_spelling(routes.setting.mesh.cluster),
    )


def _number(numbers: dict[Key, int], key: Key) -> int:
    return numbers.setdefault(key, len(numbers))


def _thinned(samples: list[Sample]) -> Iterator[tuple[int, Sample]]:
    """The fullest of each run of samples, so that no peak is lost."""
    run = math.ceil(len(samples) / MAX_SAMPLES)
    for start in range(0, len(samples), run):
        yield max(enumerate(samples[start : start + run], start), key=lambda each: sum(each[1][2].values()))


def _paths(plan: Plan, routes: Routes) -> list[list[TensorPath]]:
    taken: dict[tuple[str, str, tuple[int, ...]], dict[str, TensorPath]] = defaultdict(dict)
    for what, index, source, steps in _moves(routes):
        path = TensorPath(
            shape=routes.prices.call(index).shape,
            dtype=routes.program.nodes[index].dtype,
            source=str(source),
            steps=[{"kind": step.kind, "axes": step.axes, "layout": str(step.layout)} for step in steps],
        )
        for step in steps:
            taken[what, step.kind, step.axes][path.model_dump_json()] = path
    found = (taken[each.what, each.kind, tuple(each.axes)].values() for each in plan.collectives)
    return [sorted(paths, key=lambda path: -math.prod(path.shape))[:MAX_PATHS] for paths in found]


def _moves(routes: Routes) -> Iterator[tuple[str, int, Layout, Sequence[Step]]]:
    """What moves, named as in the plan's collectives; its node; and its first layout and steps."""
    program, assignment = routes.program, routes.assignment
    for index in routes.structure.sites:
        if not program.is_parameter(index):
            for route in routes.into(index):
                node = program.nodes[routes.structure.sites[routes.structure.site_of[route.source]]]
                place = re.sub(r"\b\d+\b", "*", node.module) or node.name.removesuffix(":shared")
                if route.forward:
                    made = assignment.strategy(route.source).output
                    yield f"activations of {place}", route.source, made, route.forward
                if route.backward:
                    arising = assignment.strategy(index).input_gradient(route.slot)
                    yield f"activation gradients of {place}", route.source, arising, route.backward
        elif program.readers[index]:
            move, (reader, slot) = routes.movement(index), program.readers[index][0]
            yield "weights", index, assignment.storage(index).layout, move.gather
            if steps := move.each_pass + move.each_step:
                yield "gradients", index, assignment.strategy(reader).input_gradient(slot), steps
