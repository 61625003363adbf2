"""Products of rows that come in groups, each with a matrix of its own."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.compat.dispatch import FakeTensor

_GROUPED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ALIGNMENT = 16
_MOST_GROUPS = 1023


class Grouping:
    """One kernel for all groups where torch has one for the operands, and else one for each group."""

    def __init__(self, sizes: list[int], device: torch.device) -> None:
        self._sizes = sizes
        self._ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """`[rows, a]` and `[groups, a, b]` give `[rows, b]`."""
        if self._has_kernel(rows, matrices):
            return functional.grouped_mm(rows, matrices, offs=self._ends)
        result = rows.new_empty(len(rows), matrices.shape[-1])
        if self._sizes and not isinstance(result, FakeTensor):
            parts = rows.split(self._sizes), matrices, result.split(self._sizes)
            for part, matrix, out in zip(*parts, strict=True):
                torch.mm(part, matrix, out=out)
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`[rows, a]` and `[rows, b]` give `[groups, a, b]`, summed over each group's rows."""
        if self._has_kernel(left, right):
            result = functional.grouped_mm(left.T, right, offs=self._ends)
            for group, size in enumerate(self._sizes):
                if not size:  # the kernel need not write a sum of nothing
                    result[group].zero_()
            return result
        result = left.new_empty(len(self._sizes), left.shape[1], right.shape[1])
        if self._sizes and not isinstance(result, FakeTensor):
            parts = left.split(self._sizes), right.split(self._sizes), result
            for first, second, out in zip(*parts, strict=True):
                torch.mm(first.T, second, out=out)
        return result

    def pick(self, stacked: Tensor) -> Tensor:
        """`[groups, a]` gives `[rows, a]`: for each row its group's vector. `[groups]` gives a column."""
        rows = torch.arange(sum(self._sizes), dtype=torch.int32, device=stacked.device)
        vectors = stacked if stacked.dim() > 1 else stacked[:, None]
        return vectors.index_select(0, torch.searchsorted(self._ends, rows, right=True))

    def sums(self, rows: Tensor) -> Tensor:
        """`[rows, a]` gives `[groups, a]`. A bag adds in a fixed order, which an indexed add on a GPU does not."""
        if not rows.numel():
            return rows.new_zeros(len(self._sizes), rows.shape[1])
        places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        return functional.embedding_bag(places, rows, functional.pad(self._ends[:-1], (1, 0)), mode="sum")

    def _has_kernel(self, *operands: Tensor) -> bool:
        first = operands[0]
        if isinstance(first, FakeTensor) or first.dtype not in _GROUPED_DTYPES:
            return False
        if first.is_cuda and torch.cuda.get_device_capability(first.device) < (8, 0):
            return False
        return 1 < len(self._sizes) <= _MOST_GROUPS and all(map(_is_aligned, operands))


def _is_aligned(tensor: Tensor) -> bool:
    """Whether the tensor's rows or columns are dense, and each starts and ends on a 16-byte boundary."""
    steps = [*tensor.shape[1:], *(stride for stride in tensor.stride() if stride != 1)]
    aligned = all(step and step * tensor.itemsize % _ALIGNMENT == 0 for step in steps)
    return aligned and len(tensor) > 0 and 1 in tensor.stride()[-2:] and tensor.data_ptr() % _ALIGNMENT == 0
