"""Two plans side by side."""

import re
from collections import Counter
from typing import Literal

from shardplan.cluster import format_shape, load_cluster
from shardplan.plans.part import Part
from shardplan.plans.plan import ParameterPlan, Plan, TimeReport
from shardplan.plans.recipe import Recipe

Unit = Literal["text", "seconds", "bytes", "count", "share"]


class Row(Part):
    name: str
    unit: Unit
    first: str | float
    second: str | float


class WeightChange(Part):
    """Parameters whose names differ only in their numbers, and that change alike. None: that plan lacks them."""

    names: str
    count: int
    first: str | None
    second: str | None


class Comparison(Part):
    same_decisions: bool
    same_work: bool
    """Whether a step does the same in both. If not, compare tokens a second and not step times."""
    rows: list[Row]
    weights: list[WeightChange]


def compare(first: Plan, second: Plan) -> Comparison:
    ours, theirs = _figures(first), _figures(second)
    rows = []
    for name, unit in dict.fromkeys([*ours, *theirs]):
        absent = "-" if unit == "text" else 0
        values = ours.get((name, unit), absent), theirs.get((name, unit), absent)
        if any(values):
            rows.append(Row(name=name, unit=unit, first=values[0], second=values[1]))
    changes = Counter(
        (re.sub(r"\b\d+\b", "*", name), _held(first.parameters.get(name)), _held(second.parameters.get(name)))
        for name in dict.fromkeys([*first.parameters, *second.parameters])
    )
    work = [
        (plan.workload.parameter_count, plan.workload.batch, plan.workload.seq) for plan in (first, second)
    ]
    return Comparison(
        same_decisions=first.digest == second.digest,
        same_work=work[0] == work[1] and first.inference == second.inference,
        rows=rows,
        weights=[
            WeightChange(names=names, count=count, first=before, second=after)
            for (names, before, after), count in changes.items()
            if before != after
        ],
    )


def _held(parameter: ParameterPlan | None) -> str | None:
    if parameter is None:
        return None
    return f"{parameter.layout} used as {parameter.compute_layout}, ZeRO-{parameter.zero}"


def _figures(plan: Plan) -> dict[tuple[str, Unit], str | float]:
    workload, memory = plan.workload, plan.memory
    flags = [
        name.replace("_", " ") for name in ("compile", "fused_loss", "inference") if plan.options.get(name)
    ]
    figures: dict[tuple[str, Unit], str | float] = {
        ("model", "text"): workload.model,
        ("cluster", "text"): load_cluster(plan.cluster, allow_files=False).name,
        ("batch", "count"): workload.batch,
        ("sequence length", "count"): workload.seq or 0,
        ("training", "text"): ", ".join([workload.precision, workload.optimizer, *flags]),
        ("launcher", "text"): str(plan.options.get("launcher") or "shardplan"),
        ("plan", "text"): plan.summary,
        ("mesh", "text"): f"{format_shape(plan.mesh.shape)} ({', '.join(plan.mesh.names)})",
        ("recipe", "text"): str(Recipe(**plan.recipe)) if plan.recipe else "none",
        ("micro-batch", "count"): plan.micro_batch,
        ("passes", "count"): plan.passes,
        ("recompute", "text"): plan.recompute,
        ("fits", "text"): "yes" if plan.fits else "no",
        ("step", "seconds"): plan.step_seconds,
    }
    for name in TimeReport.model_fields:
        figures[f"step: {name.removesuffix('_seconds')}", "seconds"] = getattr(plan.time, name)
    figures["tokens a second", "count"], figures["MFU", "share"] = plan.tokens_per_second, plan.mfu
    figures["peak memory", "bytes"] = memory.peak_bytes
    for kind, nbytes in memory.breakdown.items():
        figures[f"peak: {kind.replace('_', ' ')}", "bytes"] = nbytes
    return figures
