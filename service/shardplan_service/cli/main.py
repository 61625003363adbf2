"""The commands, and the exit status of each kind of error."""

import atexit
import gc
import sys
from importlib import import_module
from typing import Annotated

import typer

from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan.version import __version__
from shardplan_service.cli.terminal import printable

COMMANDS = {
    "plan": "plan_command",
    "estimate": "plan_command",
    "explain": "explain_command",
    "diff": "explain_command",
    "size": "size_command",
    "capture": "capture_command",
    "reshard": "reshard_command",
    "validate": "validate_command",
    "export": "export_command",
    "report": "export_command",
    "calibrate": "calibrate_command",
    "solve": "solve_command",
    "batch": "batch_command",
    "serve": "serve_command",
    "worker": "serve_command",
}
"""The module of each command's function. It is imported only when it is needed."""


def make_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_common)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        app.command()(getattr(import_module(f"shardplan_service.cli.{COMMANDS[name]}"), name))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"shardplan {__version__}")
        raise typer.Exit


def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Finds the fastest sharding of a PyTorch training step that fits in memory, with no GPU."""


def main(arguments: list[str] | None = None) -> None:
    atexit.register(gc.freeze)  # the last collections would take seconds over torch and a large graph
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks "×" still gets the plan
            stream.reconfigure(errors="replace")
    try:
        make_app(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="shardplan")
    except ShardplanError as error:
        typer.echo("\n".join(map(printable, str(error).splitlines())), err=True)
        sys.exit(3 if isinstance(error, NoFitError) else 2 if isinstance(error, InputError) else 1)
