"""A plan on one screen."""

import re
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardplan.cluster import load_cluster
from shardplan.inputs.shapes import format_shape
from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.plans.findings import Alternative, Baseline
from shardplan.plans.plan import TIME_PARTS, ModuleLayouts, Plan
from shardplan.search.leaner import is_passed_over
from shardplan.sharding.recipe import Recipe
from shardplan_service.cli.placement import STAGE_COLUMNS, expert_lines, schedule_lines, stage_rows
from shardplan_service.cli.terminal import print_table, printable, short_count

MAX_MODULES = 10
MAX_COLLECTIVES = 3
MAX_OTHERS = 2


def print_plan(screen: Console, plan: Plan) -> None:
    workload = plan.workload
    model = f"{workload.model} ({short_count(workload.parameter_count)} parameters)"
    title = f"{model} on {load_cluster(plan.cluster).name}"
    screen.print(printable(title), style="bold")
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    for label, text in (
        ("Plan", _decisions(plan)),
        ("Stages", schedule_lines(plan)),
        ("Experts", expert_lines(plan)),
        ("Fits", _memory(plan)),
        ("Step", _speed(plan)),
        ("Search", _search(plan)),
        ("For", _workload(plan)),
    ):
        if text:
            facts.add_row(label, Text("\n".join(map(printable, text))))
    screen.print(facts)
    print_table(screen, STAGE_COLUMNS, stage_rows(plan))
    print_table(screen, ["Compared with", "Step", "Against plan", "Peak", "How"], _rivals(plan))
    block = plan.block
    name = f"{block.name or 'Block'} (× {block.count})" if block.count > 1 else block.name or "Module"
    print_table(screen, [name, "Weight stored", "Weight used", "Input", "Output"], _modules(block.modules))
    screen.print("For each dimension: S0 is split over mesh axis 0, R is not split.", style="dim")
    collectives = [
        [
            c.what,
            c.kind,
            ",".join(map(str, c.axes)),
            f"{c.calls:,}",
            format_seconds(c.seconds),
            "blocks" if c.blocking else "behind compute",
        ]
        for c in plan.collectives[:MAX_COLLECTIVES]
    ]
    print_table(screen, ["Costliest collectives", "Kind", "Axes", "Calls", "A step", ""], collectives)
    screen.print()
    for warning in plan.warnings:
        screen.print(printable(f"Warning: {warning}"), style="yellow")
    screen.print("Figures are predictions, not measurements.", style="dim")


def _decisions(plan: Plan) -> list[str]:
    passes = f"{plan.passes} pass{'es' * (plan.passes > 1)}"
    recipe = f", recipe {Recipe(**plan.recipe)}" if plan.recipe else ""
    mesh = f"mesh {format_shape(plan.mesh.shape)} ({', '.join(plan.mesh.names)})"
    return [
        plan.summary,
        f"{mesh}, micro-batch {plan.micro_batch} in {passes}, recompute {plan.recompute}{recipe}",
    ]


def _memory(plan: Plan) -> list[str]:
    memory = plan.memory
    reserve = f" + {format_bytes(memory.reserve_bytes)} reserve" if memory.reserve_bytes else ""
    parts = sorted(memory.breakdown.items(), key=lambda part: -part[1])
    fullest = ""
    if plan.pipeline:
        peaks = [stage.peak_bytes for stage in plan.pipeline.stages]
        fullest = f" (stage {peaks.index(max(peaks))})"
    spare = f"; {format_bytes(abs(memory.limit_bytes - memory.reserve_bytes - memory.peak_bytes))} spare"
    if memory.headroom_bytes:
        spare += f", of which {format_bytes(memory.headroom_bytes)} is kept as headroom"
    return [
        f"{'yes' if plan.fits else 'NO'}: {format_bytes(memory.peak_bytes)} at the peak{fullest}{reserve}, "
        f"of {format_bytes(memory.limit_bytes)} a device" + spare * plan.fits,
        ", ".join(f"{kind.replace('_', ' ')} {format_bytes(nbytes)}" for kind, nbytes in parts if nbytes),
    ]


def _speed(plan: Plan) -> list[str]:
    parts = {words: getattr(plan.time, name) for name, words in TIME_PARTS.items()}
    spread = plan.step_seconds_range
    likely = f" (likely {format_seconds(spread[0])} to {format_seconds(spread[1])})" if spread else ""
    unit = "tokens" if plan.workload.seq else "samples"
    return [
        f"{format_seconds(plan.step_seconds)}{likely}, {plan.tokens_per_second:,.0f} {unit} a second, "
        f"MFU {plan.mfu:.1%}",
        "busiest stage: " * bool(plan.pipeline)
        + ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in parts.items() if seconds),
    ]


def _search(plan: Plan) -> list[str]:
    solver, free = plan.solver, plan.unrestricted
    undecided = f", {solver.undecided:,} undecided" * bool(solver.undecided)
    lines = [
        f"{solver.candidates:,} candidate{'s' * (solver.candidates > 1)}{undecided}, none faster than "
        f"{format_seconds(solver.bound_seconds)}; solver gap {solver.gap:.1%}"
    ]
    if fastest := _passed_over(plan):
        lines.append(
            f"{plan.step_seconds / fastest.step_seconds - 1:.1%} slower than another plan, "
            f"for {format_bytes(fastest.peak_bytes - plan.memory.peak_bytes)} less memory"
        )
    if free and free.step_seconds < plan.step_seconds * 0.995:
        gain = 1 - free.step_seconds / plan.step_seconds
        lines.append(f"without --for, a step would take {gain:.1%} less time: {free.summary}")
    elif free:
        lines.append(f"without --for there is no gain: a step would take {format_seconds(free.step_seconds)}")
    return lines


def _passed_over(plan: Plan) -> Alternative | None:
    """The faster plan that this one was preferred to for its memory."""
    for other in plan.alternatives[:1]:
        if is_passed_over(
            other.step_seconds,
            other.peak_bytes,
            chosen_seconds=plan.step_seconds,
            chosen_bytes=plan.memory.peak_bytes,
        ):
            return other
    return None


def _rivals(plan: Plan) -> list[list[str]]:
    """Baselines that cannot run for one reason share a row. The JSON has all alternatives and leaner plans."""
    rows: list[list[str]] = []
    for row in (_baseline(plan, baseline) for baseline in plan.baselines):
        if rows and rows[-1][1:] == row[1:] and row[2] == "cannot run":
            rows[-1][0] += f", {row[0]}"
        else:
            rows.append(row)
    usual = [baseline.step_seconds for baseline in plan.baselines]
    others = [other for other in plan.alternatives if other.step_seconds not in usual][:MAX_OTHERS]
    leaner = [other for other in plan.tradeoff[1:] if other not in others and other.step_seconds not in usual]
    rows += [["Another way", *_alternative(plan, other)] for other in others]
    return rows + [["Leaner", *_alternative(plan, other)] for other in leaner[: MAX_OTHERS + 1 - len(others)]]


def _alternative(plan: Plan, other: Alternative) -> list[str]:
    how = str(Recipe(**other.recipe)) if other.recipe else re.sub(r" \([^)]*\)", "", other.summary)
    return [
        format_seconds(other.step_seconds),
        f"{other.step_seconds / plan.step_seconds - 1:+.1%}",
        format_bytes(other.peak_bytes),
        _settings(how, other.interleave if other.recipe else 1, other),
    ]


def _settings(how: str, interleave: int, rival: Alternative | Baseline) -> str:
    chunks = f", interleave {interleave}" * (interleave > 1)
    return f"{how}{chunks}, micro-batch {rival.micro_batch}, recompute {rival.recompute}"


def _workload(plan: Plan) -> list[str]:
    workload = plan.workload
    sizes = f"batch {workload.batch:,}" + (f", sequence length {workload.seq:,}" if workload.seq else "")
    assumed = (
        f" (assumed; set {' and '.join(f'--{name}' for name in workload.assumed)})"
        if workload.assumed
        else ""
    )
    launcher = f", on {plan.options['launcher']}" if plan.options.get("launcher") else ""
    training = "forward only" if plan.inference else workload.optimizer
    return [f"{sizes}{assumed}, {workload.precision}, {training}{launcher}"]


def _baseline(plan: Plan, baseline: Baseline) -> list[str]:
    if baseline.step_seconds is None or baseline.peak_bytes is None or baseline.recipe is None:
        return [baseline.name, "-", "cannot run", "-", baseline.note or ""]
    settings = _settings(str(Recipe(**baseline.recipe)), baseline.interleave, baseline)
    if not baseline.fits:
        verdict = "too tight" if baseline.note else "does not fit"
        return [baseline.name, "-", verdict, format_bytes(baseline.peak_bytes), settings]
    ratio = f"{baseline.step_seconds / plan.step_seconds - 1:+.1%}"
    return [
        baseline.name,
        format_seconds(baseline.step_seconds),
        ratio,
        format_bytes(baseline.peak_bytes),
        settings,
    ]


def _modules(modules: Sequence[ModuleLayouts]) -> list[list[str]]:
    """Neighbours that are sharded alike share a row: `attn.q_proj, k_proj`."""
    rows: list[list[str]] = []
    parent = None
    for module in modules:
        layouts = [module.stored or "-", module.computed or "-", module.input, module.output]
        above, _, leaf = module.module.rpartition(".")
        if rows and rows[-1][1:] == layouts and above == parent and len(rows[-1][0]) < 40:
            rows[-1][0] += f", {leaf}"
        else:
            rows.append([module.module, *layouts])
        parent = above
    more = len(rows) - MAX_MODULES
    return rows if more <= 1 else [*rows[:MAX_MODULES], [f"and {more} more in --json"]]
