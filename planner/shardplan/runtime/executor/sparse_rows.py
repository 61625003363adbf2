"""A table's sparse gradient while a step's lookups and micro-batches add to it."""

import torch
from torch import Tensor


class SparseRows:
    """Rows of this rank's shard, and a gradient for each. A row may come several times, as in PyTorch."""

    def __init__(self, rows: Tensor, values: Tensor, room: int) -> None:
        """Takes the first part. With `room` for all that follow, they need not be joined into a second copy."""
        self._count = len(rows)
        self._rows, self._values = rows.clone(), values  # the loop may reuse the memory of its ids
        if room > len(rows):
            self._grow(room)

    def _grow(self, room: int) -> None:
        count, rows, values = self._count, self._rows, self._values
        self._rows, self._values = rows.new_empty(room), values.new_empty(room, values.shape[1])
        self._rows[:count], self._values[:count] = rows[:count], values[:count]

    def add(self, rows: Tensor, values: Tensor) -> None:
        if (end := self._count + len(rows)) > len(self._rows):
            self._grow(end)
        self._rows[self._count : end], self._values[self._count : end] = rows, values
        self._count = end

    def tensor(self, shape: torch.Size) -> Tensor:
        rows, values = self._rows[: self._count], self._values[: self._count]
        return torch.sparse_coo_tensor(rows.unsqueeze(0), values, shape, check_invariants=False)
