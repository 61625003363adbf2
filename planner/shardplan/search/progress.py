"""What a search tells whoever is waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Update:
    stage: str
    best_seconds: float | None = None
    """The step time of the best plan so far that fits."""
    best_summary: str | None = None
    bound_seconds: float | None = None
    """No candidate that is listed so far, solved or not, is faster. Listing the split schedules may lower it."""


Progress = Callable[[Update], None]


def silent(update: Update) -> None:
    """Progress for nobody."""
