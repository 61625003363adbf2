"""Writes a pipeline's stages into a plan's document."""

from shardplan.plans import plan as parts
from shardplan.plans.plan import Plan
from shardplan.pricing.chunking import holding_stages
from shardplan.sharding.pipeline import Pipeline
from shardplan.simulator.simulation import Simulation
from shardplan.simulator.time import Timing
from shardplan.step.schedules import held_at_first_backward, schedule_name


def time_report(timing: Timing) -> parts.TimeReport:
    return parts.TimeReport(**{name: getattr(timing, name) for name in parts.TimeReport.model_fields})


def with_stages(plan: Plan, simulation: Simulation) -> Plan:
    """From a plan that lists all nodes in one stage."""
    config, (whole,) = simulation.config, plan.stages
    pipeline, analysis = config.pipeline, config.workload.analysis
    assert pipeline is not None
    holders = holding_stages(config)
    operators: list[dict[str, int]] = [{} for _ in range(pipeline.stages)]
    for name, strategy in whole.operators.items():
        for stage in holders[name]:
            operators[stage][name] = strategy
    counts = [0] * pipeline.stages
    for index in analysis.parameters:
        for stage in holders[analysis.nodes[index].name]:
            counts[stage] += config.workload.elements(index)
    reports = [
        parts.StageReport(
            parameter_count=counts[stage],
            in_flight=sum(held_at_first_backward(pipeline.stages, pipeline.interleave, config.passes, stage)),
            peak_bytes=simulation.peaks[stage].nbytes,
            time=time_report(simulation.timings[stage]),
        )
        for stage in range(pipeline.stages)
    ]
    return plan.model_copy(
        update={
            "stages": [_stage(whole, own, pipeline, stage) for stage, own in enumerate(operators)],
            "parameters": {
                name: each.model_copy(update={"stages": list(holders[name])})
                for name, each in plan.parameters.items()
            },
            "pipeline": parts.PipelineReport(
                schedule=schedule_name(pipeline.interleave),
                interleave=pipeline.interleave,
                cuts=list(pipeline.cuts),
                stages=reports,
            ),
        }
    )


def _stage(whole: parts.Stage, operators: dict[str, int], pipeline: Pipeline, stage: int) -> parts.Stage:
    numbers = {old: new for new, old in enumerate(dict.fromkeys(operators.values()))}
    spans = pipeline.spans
    return parts.Stage(
        strategies=[whole.strategies[old] for old in numbers],
        operators={name: numbers[old] for name, old in operators.items()},
        chunks=[
            parts.ChunkPlan(
                blocks=(spans[chunk].start, spans[chunk].stop),
                recompute=pipeline.recomputes[chunk].spell(len(spans[chunk])),
            )
            for chunk in pipeline.chunks_of(stage)
        ],
    )
