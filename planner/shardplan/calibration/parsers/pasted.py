"""A log as people paste it: from a terminal, a launcher, a mail or a web page."""

import html
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardplan.errors import InputError

MAX_LOG_BYTES = 16 << 20
MAX_LINES, _LONGEST_LINE = 200_000, 4000

_COLOUR = re.compile(r"(?:\x1b|\^\[|\\e|\\033)?\[[0-9;]{1,12}m|\x1b\[[0-9;]*[mK]")
_LAUNCHER = re.compile(r"^(?:\s*>)*\s*(?:\[[\w@.,-]+\]<std\w+>:|\d+:(?=\s|#))?")  # quoting, mpirun and srun
_INVISIBLE = str.maketrans("\u2212\u2013|", "-- ", '\u200b\ufeff"*`')


class LogLine(NamedTuple):
    log_name: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.log_name}, line {self.number}"

    def fault(self, reason: str) -> InputError:
        return InputError(f"{self}: {reason}\n  {' '.join(self.text.split())[:160]}")


@dataclass(frozen=True)
class Log:
    name: str
    """For messages only."""
    text: str

    @cached_property
    def lines(self) -> list[LogLine]:
        text = self.text.replace("\r\n", "\n").replace("\r", "\n")
        if text.count("\n") > MAX_LINES:
            raise InputError(
                f"{self.name} has over {MAX_LINES:,} lines. Keep the tables, and leave out the rest."
            )
        lines = enumerate(text.split("\n"), 1)
        return [LogLine(self.name, number, _plain(line[:_LONGEST_LINE])) for number, line in lines]


def _plain(line: str) -> str:
    line = unicodedata.normalize("NFKC", html.unescape(_COLOUR.sub("", line))).translate(_INVISIBLE)
    return _LAUNCHER.sub("", line).rstrip()
