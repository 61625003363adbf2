"""Every error that shardplan raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class ShardplanError(Exception):
    """An error whose message names the thing, the cause and the way out."""


class InputError(ShardplanError, ValueError):
    """Something that the user gave is wrong. The command line exits with 2."""


class NoFitError(ShardplanError):
    """Nothing fits in the memory allowed. The command line exits with 3."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """` Did you mean 'h100'?`, or nothing when no known word is near."""
    by_case = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), by_case, n=1, cutoff=0.5)
    return f" Did you mean '{by_case[near[0]]}'?" if near else ""


def spell_choices(numbers: Iterable[int]) -> str:
    """Such as `1, 2 or 4`."""
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
