"""`shardplan export`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan import launchers
from shardplan.plans.plan import Plan
from shardplan_service.cli.terminal import printable


def export(
    file: Annotated[Path, typer.Argument(help="A saved plan.")],
    to: Annotated[str, typer.Option(metavar="LAUNCHER", help=f"One of {', '.join(launchers.LAUNCHERS)}.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Also write it here, with its version, launch.sh and train.sbatch.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite files in DIR that you have edited.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print all the files as one JSON document.")
    ] = False,
) -> None:
    """Print a plan as the config that a launcher reads."""
    launchers.launcher_named(to)  # before a large plan is read
    exported = launchers.export(Plan.load(file), to)
    lines = [f"This is {exported.config_name}, for {exported.launcher} {exported.version}."]
    if output:
        exported.save(output, force=force)
        lines.append(f"Wrote {', '.join(exported.files)} in {output}")
    typer.echo(exported.model_dump_json(indent=1) if as_json else exported.config.removesuffix("\n"))
    for line in [*lines, *(f"Note: {note}" for note in exported.notes)]:
        typer.echo(printable(line), err=True)
