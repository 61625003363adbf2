"""The commands, and the exit status of each kind of error."""

import sys
from typing import Annotated

import typer

from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan.version import __version__
from shardplan_service.cli import batch, capture, plan, reshard, serve, validate
from shardplan_service.cli.terminal import printable

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    plan.plan,
    plan.estimate,
    capture.capture,
    reshard.reshard,
    validate.validate,
    batch.batch,
    serve.serve,
    serve.worker,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"shardplan {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Finds the fastest sharding of a PyTorch training step that fits in memory, with no GPU."""


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks "×" still gets the plan
            stream.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="shardplan")
    except ShardplanError as error:
        typer.echo("\n".join(map(printable, str(error).splitlines())), err=True)
        sys.exit(3 if isinstance(error, NoFitError) else 2 if isinstance(error, InputError) else 1)
