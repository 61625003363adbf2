"""Writes the stages of a plan's document: each one's operators and, in a pipeline, its chunks and figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardplan.plans import plan as parts
from shardplan.pricing.routes import Routes
from shardplan.resharding import Layout
from shardplan.sharding.strategy import Strategy
from shardplan.simulator.simulation import Simulation
from shardplan.simulator.time import Timing
from shardplan.step.schedules import held_at_first_backward, schedule_name

Holders = Mapping[str, tuple[int, ...]]
"""By node, the stages that hold or run it."""


def time_report(timing: Timing) -> parts.TimeReport:
    return parts.TimeReport(**{name: getattr(timing, name) for name in parts.TimeReport.model_fields})


def stages_of(routes: Routes, holders: Holders) -> list[parts.Stage]:
    """Without a pipeline, one stage has every operator."""
    pipeline, count = routes.config.pipeline, routes.config.mesh.stages
    operators: list[dict[str, int]] = [{} for _ in range(count)]
    numbers: list[dict[Strategy, int]] = [{} for _ in operators]
    known: dict[tuple[int, int, bool], int] = {}
    for index, node in enumerate(routes.analysis.nodes):
        if node.op == "parameter":
            continue
        chosen = routes.sharding.strategy(index)
        may = chosen.regather or routes.prices.workload.profile.regathers
        regather = may and any(route.regathered for route in routes.into(index))
        for stage in holders[node.name]:
            if (key := (stage, routes.structure.decision_of[index], regather)) not in known:
                known[key] = numbers[stage].setdefault(
                    replace(chosen, uses=(), regather=regather), len(numbers[stage])
                )
            operators[stage][node.name] = known[key]
    chunks = [
        parts.ChunkPlan(blocks=(span.start, span.stop), recompute=recompute.spell(len(span)))
        for span, recompute in (zip(pipeline.spans, pipeline.recomputes, strict=True) if pipeline else ())
    ]
    return [
        parts.Stage(
            strategies=list(map(_written, numbers[s])), operators=operators[s], chunks=chunks[s::count]
        )
        for s in range(count)
    ]


def _written(strategy: Strategy) -> parts.OperatorPlan:
    def texts(layouts: Sequence[Layout | None]) -> list[str | None]:
        return [None if layout is None else str(layout) for layout in layouts]

    return parts.OperatorPlan(
        inputs=texts(strategy.inputs),
        input_gradients=texts(strategy.input_gradients),
        output=str(strategy.output),
        output_gradient=str(strategy.output_gradient),
        regather=strategy.regather,
    )


def pipeline_report(simulation: Simulation, holders: Holders) -> parts.PipelineReport | None:
    config, analysis = simulation.config, simulation.routes.analysis
    if (pipeline := config.pipeline) is None:
        return None
    counts = [0] * pipeline.stages
    for index in analysis.parameters:
        for stage in holders[analysis.nodes[index].name]:
            counts[stage] += config.workload.elements(index)
    stages = [
        parts.StageReport(
            parameter_count=counts[stage],
            in_flight=sum(held_at_first_backward(pipeline.stages, pipeline.interleave, config.passes, stage)),
            peak_bytes=simulation.peaks[stage].nbytes,
            time=time_report(simulation.timings[stage]),
        )
        for stage in range(pipeline.stages)
    ]
    schedule, cuts = schedule_name(pipeline.interleave), list(pipeline.cuts)
    return parts.PipelineReport(schedule=schedule, interleave=pipeline.interleave, cuts=cuts, stages=stages)
