"""What a command does with the best answer so far, once Ctrl-C has ended its search."""

from itertools import count
from pathlib import Path

INTERRUPTED = 130
"""The exit status that shells give to Ctrl-C, so that `shardplan plan ... && train` stops."""


def unused_name(output: Path) -> Path:
    """`output`, or a name beside it if it holds an earlier answer, which may be the better one."""
    name, numbers = output, count(1)
    while name.is_file() and name.stat().st_size:
        name = output.with_stem(f"{output.stem}.interrupted-{next(numbers)}")
    return name
