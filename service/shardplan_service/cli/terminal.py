"""What all commands share when they talk to a terminal."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardplan.errors import InputError
from shardplan.inputs.units import format_seconds
from shardplan.search.progress import Progress, Update

PIPED_WIDTH = 110
LINE_SECONDS = 3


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
