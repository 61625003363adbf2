"""`shardplan export` and `shardplan report`: a saved plan as a launcher's files, or as a web page."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from shardplan import launchers
from shardplan.inputs.documents import write_text
from shardplan.plans.plan import Plan
from shardplan_service.cli.terminal import PlanFile, check_output, printable, progress
from shardplan_service.dashboard.report import report_page

_FOLDER_HELP = "Also write it here, with its version, launch.sh and train.sbatch."


def export(
    file: PlanFile,
    to: Annotated[str, Option(metavar="LAUNCHER", help=f"One of {', '.join(launchers.LAUNCHERS)}.")],
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help=_FOLDER_HELP)] = None,
    force: Annotated[bool, Option("--force", help="Overwrite files in DIR that you have edited.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print all the files as one JSON document.")] = False,
) -> None:
    """Print a plan as the config that a launcher reads."""
    launchers.launcher_named(to)  # before a large plan is read
    exported = launchers.export(Plan.load(file), to)
    lines = [f"This is {exported.config_name}, for {exported.launcher} {exported.version}."]
    if output:
        exported.save(output, force=force)
        lines.append(f"Wrote {', '.join(exported.files)} in {output}")
    echo(exported.model_dump_json(indent=1) if as_json else exported.config.removesuffix("\n"))
    for line in [*lines, *(f"Note: {note}" for note in exported.notes)]:
        echo(printable(line), err=True)


def report(
    file: PlanFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: the plan's name, ending in .html.")
    ] = None,
    explain: Annotated[
        int, Option(min=0, help="How many kinds of weight get the solver's reasons, the largest first.")
    ] = 9,
) -> None:
    """Write a plan's page as one HTML file, which opens with no server and no network."""
    plan = Plan.load(file)
    output = output or file.with_suffix(".html")
    check_output(output, str(file))
    with progress("Reading the plan") as show:
        write_text(output, report_page(plan, explain, show))
    echo(printable(f"Saved the page to {output}"), err=True)
