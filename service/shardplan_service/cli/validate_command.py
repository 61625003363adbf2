"""`shardplan validate`."""

import json
import os
from typing import Annotated, Any

from typer import Exit, Option, echo

from shardplan.errors import InputError
from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.plans.plan import Plan
from shardplan_service.cli.terminal import AsJson, PlanFile, printable


def validate(
    file: PlanFile,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Run the full-size step on fake tensors, for its memory.")
    ] = False,
    steps: Annotated[int, Option(min=1, max=10_000, help="Optimizer steps to run.")] = 2,
    ranks: Annotated[
        int | None, Option(min=1, help="The most ranks to start. Default: the GPUs, or 8.")
    ] = None,
    model: Annotated[str | None, Option(help="file.py:function, to compare with your own module.")] = None,
    imports: Annotated[
        list[str] | None, Option("--import", help="A module that defines custom operators.")
    ] = None,
    timeout: Annotated[float, Option(min=1, max=86_400, help="Seconds until the ranks are ended.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Run a plan with real collectives and compare it with the unsharded model.

    Under your own torchrun it runs at full size, and measures time and memory instead.
    """
    plan = Plan.load(file)
    if dry_run and (ranks or model):
        raise InputError(
            "--dry-run starts no ranks and compares no values, so it takes neither --ranks nor --model."
        )
    import shardplan.validation as validation  # loads torch

    modules = imports or ()
    if "TORCHELASTIC_RUN_ID" in os.environ and not dry_run:
        report = validation.measure(plan, steps=steps, imports=modules)
        if os.environ["RANK"] != "0":
            raise Exit(int(not report["ok"]))
    else:
        report = validation.validate(
            plan, dry_run=dry_run, steps=steps, ranks=ranks, model=model, imports=modules, timeout=timeout
        )
    echo(json.dumps(report, indent=1) if as_json else "\n".join(map(printable, _lines(report))))
    raise Exit(int(not report["ok"]))


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{'Passed' if report['ok'] else 'FAILED'}: {report['ran']}"]
    for failure in report["failures"]:
        lines += failure.splitlines()
    for name, error in report.get("errors", {}).items():
        lines.append(f"  largest relative error, {name.replace('_', ' ')}: {error:.2g}")
    for row in report.get("collectives", []):
        place = f"stage {row['stage']}, " if "stage" in row else ""
        lines.append(
            f"  {place}{row['kind']} over axes {row['axes']}: {row['calls']} calls, {format_bytes(row['bytes'])}; "
            f"predicted {row['predicted_calls']}, {format_bytes(row['predicted_bytes'])}"
        )
    figures = [
        (report, "step_seconds", "step", format_seconds),
        (report, "peak_bytes", "peak", format_bytes),
        *((row, "peak_bytes", f"  stage {row['stage']}", format_bytes) for row in report.get("stages", [])),
    ]
    for source, key, label, spell in figures:
        if got := source.get(key):
            predicted = source[f"predicted_{key}"]
            error = predicted / got - 1
            lines.append(f"  {label}: {spell(got)}; predicted {spell(predicted)} ({error:+.1%})")
    return lines + [f"Note: {note}" for note in report["notes"]]
