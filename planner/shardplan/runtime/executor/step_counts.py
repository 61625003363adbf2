"""Each expert's tokens in a whole step, for a balancing loss over micro-batches."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from shardplan.resharding import Layout

Move = Callable[[Tensor, Layout, Layout], Tensor]


class StepCounts:
    """By node of the whole model, this rank's part. It stays in its node's layout, so no collective adds it up.

    The counting forwards give all micro-batches but the first, which adds its own as it runs.
    """

    def __init__(self) -> None:
        self._later = defaultdict[int, dict[Layout, Tensor]](dict)
        self._totals: dict[int, tuple[Tensor, Layout]] = {}

    def add(self, node: int, counts: Tensor, layout: Layout) -> None:
        sums = self._later[node]
        sums[layout] = sums[layout] + counts if layout in sums else counts

    def total(self, node: int, own: Tensor, layout: Layout, move: Move) -> Tensor:
        """What stands for a micro-batch's `own` counts. Only one of another size may have another layout."""
        if node not in self._totals:
            later = (move(counts, theirs, layout) for theirs, counts in self._later.pop(node).items())
            self._totals[node] = sum(later, own), layout
        return move(*self._totals[node], layout).clone()
