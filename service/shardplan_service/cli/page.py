"""`shardplan report`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan.inputs.documents import write_text
from shardplan.plans.plan import Plan
from shardplan_service.cli.terminal import check_output, printable, progress


def report(
    file: Annotated[Path, typer.Argument(help="A saved plan.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the plan's name, ending in .html.")
    ] = None,
    explain: Annotated[
        int, typer.Option(min=0, help="How many kinds of weight get the solver's reasons, the largest first.")
    ] = 9,
) -> None:
    """Write a plan's page as one HTML file, which opens with no server and no network."""
    from shardplan_service.dashboard.report import report_page

    plan = Plan.load(file)
    output = output or file.with_suffix(".html")
    check_output(output, str(file))
    with progress("Reading the plan") as show:
        write_text(output, report_page(plan, explain, show))
    typer.echo(printable(f"Saved the page to {output}"), err=True)
