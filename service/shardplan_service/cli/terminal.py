"""What all commands share when they talk to a terminal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from shardplan.cluster import format_seconds
from shardplan.errors import InputError
from shardplan.search.progress import Progress, Update

PIPED_WIDTH = 110


def console() -> Console:
    """Names from users stay text: nothing in them is read as markup."""
    plain = Console(highlight=False, markup=False, emoji=False)
    if not plain.is_terminal and "COLUMNS" not in os.environ:
        plain.width = PIPED_WIDTH
    return plain


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


@contextmanager
def progress(first: str) -> Iterator[Progress]:
    """A spinner on stderr, if that is a terminal."""
    with Console(stderr=True).status(Text(printable(first))) as status:

        def show(update: Update) -> None:
            best = (
                f". Best so far: {format_seconds(update.best_seconds)}, {update.best_summary}"
                if update.best_seconds
                else ""
            )
            status.update(Text(printable(update.stage + best)))

        yield show


def check_output(file: Path | None, *inputs: str) -> None:
    """Refuses at once a file that could not be written later, or that would overwrite an input."""
    if file is None:
        return
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        cause = "it is a folder" if os.path.isdir(file) else f"the folder '{file.parent}' does not exist"
        raise InputError(f"Cannot write '{file}': {cause}.")
    for given in inputs:
        for path in (given, os.path.join(given, "config.json"), given.rpartition(":")[0]):
            if os.path.isfile(path) and file.exists() and file.samefile(path):
                raise InputError(f"Writing '{file}' would overwrite an input. Choose another name.")
