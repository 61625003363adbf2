"""Takes one option of each item, for the least time within any number of bytes. It knows nothing of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardplan.solver.problem import Floats

MOST_POINTS = 256
"""Of the curve of time against bytes, kept from one item to the next."""


@dataclass(frozen=True, eq=False)
class Item:
    nbytes: Floats
    seconds: Floats
    leading: NDArray[np.bool_]
    """Such an option can be taken only if every earlier item of its run has taken one."""
    starts_run: bool = False


class Knapsack:
    """Point `n` of the curve takes `nbytes[n]` and `seconds[n]`. The bytes rise, and the seconds fall."""

    def __init__(self, items: Sequence[Item], most_bytes: float) -> None:
        nbytes, seconds, leads = np.zeros(1), np.zeros(1), np.ones(1, bool)
        self._steps: list[tuple[NDArray[np.intp], NDArray[np.intp]]] = []
        for number, item in enumerate(items):
            before, option = np.nonzero(leads[:, None] | ~item.leading)
            nbytes, seconds = nbytes[before] + item.nbytes[option], seconds[before] + item.seconds[option]
            ends_run = number + 1 == len(items) or items[number + 1].starts_run
            leads = item.leading[option] | ends_run
            kinds = (np.flatnonzero(leads == each) for each in (True, False))
            best = np.concatenate([kind[_curve(nbytes[kind], seconds[kind], most_bytes)] for kind in kinds])
            nbytes, seconds, leads = nbytes[best], seconds[best], leads[best]
            self._steps.append((before[best], option[best]))
        self.nbytes, self.seconds = nbytes, seconds

    def within(self, nbytes: float) -> int:
        """The fastest point that takes no more, or else the leanest."""
        return max(int(np.searchsorted(self.nbytes, nbytes, side="right")) - 1, 0)

    def options(self, point: int) -> list[int]:
        taken = []
        for before, option in reversed(self._steps):
            taken.append(int(option[point]))
            point = int(before[point])
        return taken[::-1]


def _curve(nbytes: Floats, seconds: Floats, most_bytes: float) -> NDArray[np.intp]:
    """The points that no other beats in both, thinned to even steps of bytes. The leanest always stays."""
    order = np.lexsort((seconds, nbytes))
    if len(order) < 2:
        return np.arange(len(order))
    times = seconds[order]
    is_faster = times[1:] < np.minimum.accumulate(times)[:-1] * (1 - 1e-9)
    order = order[np.concatenate([[True], is_faster & (nbytes[order[1:]] <= most_bytes)])]
    if len(order) > MOST_POINTS:
        sizes = nbytes[order]
        steps = np.ceil((sizes - sizes[0]) / (sizes[-1] - sizes[0]) * MOST_POINTS)
        order = order[np.diff(steps, append=np.inf) > 0]
    return np.asarray(order, np.intp)
