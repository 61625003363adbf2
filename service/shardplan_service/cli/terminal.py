"""What all commands share: common options, printing, progress and output files."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from shardplan.errors import InputError
from shardplan.inputs.units import format_seconds
from shardplan.search.progress import Progress, Update

PIPED_WIDTH = 110
LINE_SECONDS = 3
INTERRUPTED = 130
"""The exit status that shells give to Ctrl-C, so that `shardplan plan ... && train` stops."""

AsJson = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Server = Annotated[
    str | None, Option(metavar="URL", help="Ask this service. Its key is read from SHARDPLAN_API_KEY.")
]
Deadline = Annotated[float, Option(min=0.1, help="Seconds to keep asking the server for an answer.")]
PlanFile = Annotated[Path, Argument(help="A saved plan.")]


def console() -> Console:
    """Names from users stay text: nothing in them is read as markup."""
    plain = Console(highlight=False, markup=False, emoji=False)
    if not plain.is_terminal and "COLUMNS" not in os.environ:
        plain.width = PIPED_WIDTH
    return plain


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def short_count(number: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e9, "B"), (1e6, "M")) if number >= size), (0, ""))
    return f"{number / size:.3g}{unit}" if 0 < number / (size or 1) < 999.5 and size else f"{number:,.0f}"


def print_table(screen: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*map(printable, header), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    if table.row_count:
        screen.print()
        screen.print(table)


def print_warnings(screen: Console, warnings: Iterable[str]) -> None:
    for warning in warnings:
        screen.print(printable(f"Warning: {warning}"), style="yellow")


@contextmanager
def progress(first: str) -> Iterator[Progress]:
    """On stderr: a spinner on a terminal, and elsewhere a line now and then once the work has lasted a while."""
    screen, due = Console(stderr=True, highlight=False), time.monotonic() + LINE_SECONDS
    with screen.status(Text(printable(first))) as status:

        def show(update: Update) -> None:
            nonlocal due
            text = update.stage
            if update.best_seconds:
                bound = f" (bound {format_seconds(update.bound_seconds)})" if update.bound_seconds else ""
                text += f". Best so far: {format_seconds(update.best_seconds)}{bound}, {update.best_summary}"
            status.update(Text(printable(text)))
            if not screen.is_terminal and time.monotonic() >= due:
                screen.print(Text(printable(text)), soft_wrap=True)
                due = time.monotonic() + LINE_SECONDS

        yield show


def check_output(file: Path | None, *inputs: str) -> None:
    """Refuses at once a file that could not be written later, or that would overwrite an input."""
    if file is None:
        return
    file = Path(os.path.expanduser(file))  # as its writer and the inputs' readers do
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        cause = "it is a folder" if os.path.isdir(file) else f"the folder '{file.parent}' does not exist"
        raise InputError(f"Cannot write '{file}': {cause}.")
    for given in (os.path.expanduser(each.strip()) for each in inputs):
        code = given.rpartition(":")[0]
        if code.endswith(".py") and file.suffix == ".py" and file.exists():
            raise InputError(
                f"Writing '{file}' would overwrite an input, or code that it imports. Choose another name."
            )
        for path in (given, os.path.join(given, "config.json"), code):
            if os.path.isfile(path) and file.exists() and file.samefile(path):
                raise InputError(f"Writing '{file}' would overwrite an input. Choose another name.")


def unused_name(output: Path) -> Path:
    """Where to save an interrupted search's answer: `output`, unless that holds an earlier and maybe better one."""
    name, numbers = output, count(1)
    while name.is_file() and name.stat().st_size:
        name = output.with_stem(f"{output.stem}.interrupted-{next(numbers)}")
    return name
