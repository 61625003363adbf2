"""Saved tensors that are made again for backward instead of kept."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardplan.compat.autograd import keeps_graph
from shardplan.compat.tensors import storage_id


class Remake:
    """A tensor that backward can have again, with the same strides: a gathered weight, a resharded operand."""

    def __init__(self, tensor: Tensor, make: Callable[[], Tensor], *, once: bool) -> None:
        self._storage, self._start, self._size = storage_id(tensor), tensor.storage_offset(), tensor.numel()
        self._make, self._once, self._dtype = make, once, tensor.dtype
        self._made: Tensor | None = None

    def holds(self, tensor: Tensor) -> bool:
        """Only to be asked while the original is alive."""
        inside = self._start <= tensor.storage_offset() < self._start + max(self._size, 1)
        return inside and tensor.dtype == self._dtype and storage_id(tensor) == self._storage

    def get(self) -> Tensor:
        made = self._make() if self._made is None else self._made
        self._made = made if self._once else None
        return made

    def view_like(self, tensor: Tensor) -> Callable[[], Tensor]:
        size, stride, offset = tensor.size(), tensor.stride(), tensor.storage_offset() - self._start

        def view() -> Tensor:
            made = self.get()
            return made.as_strided(size, stride, made.storage_offset() + offset)

        return view


def keep(tensor: Tensor, remakes: Sequence[Remake]) -> Callable[[], Tensor]:
    """A way to have this tensor's values later, which holds its memory only if it must."""
    for remake in remakes:
        if remake.holds(tensor):
            return remake.view_like(tensor)
    kept = tensor.detach()
    return lambda: kept


def remaking(remakes: Sequence[Remake]) -> Any:
    """While this is on, autograd does not keep these tensors or views of them."""

    def unpack(kept: Callable[[], Tensor]) -> Tensor:
        for remake in remakes:  # all at once, so that every rank runs their collectives in one order
            remake.get()
        return kept()

    return saved_tensors_hooks(lambda tensor: keep(tensor, remakes), unpack)


class OwnSaving:
    """Like `remaking`, for an operator that saves tensors of its own, whose Remakes exist only once it has run."""

    def __init__(self, remakes: Sequence[Remake]) -> None:
        self._remakes = list(remakes)
        self._unsettled: list[tuple[Tensor, list[Callable[[], Tensor]]]] = []

    def hooks(self) -> Any:
        return saved_tensors_hooks(self._pack, self._unpack)

    @property
    def saved(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._unsettled]

    def settle(self, own: Sequence[Remake]) -> None:
        self._remakes += own
        while self._unsettled:
            tensor, place = self._unsettled.pop()
            place.append(keep(tensor, self._remakes))

    def _pack(self, tensor: Tensor) -> list[Callable[[], Tensor]]:
        place: list[Callable[[], Tensor]] = []
        self._unsettled.append((tensor.detach(), place))
        return place

    def _unpack(self, place: list[Callable[[], Tensor]]) -> Tensor:
        for remake in self._remakes:
            remake.get()
        return place[0]()


class RecomputedBlock:
    """A recomputed block. Its first run saves nothing; the second hands over what that would have saved."""

    def __init__(self, run_again: Callable[["RecomputedBlock"], None]) -> None:
        self._run_again: Callable[[RecomputedBlock], None] | None = run_again
        self._saved: list[Tensor | None] = []
        self._count = 0
        self.results: dict[int, Tensor] = {}
        """Of the operators that the second run does not compute."""
        self.operands: dict[tuple[int, int], Tensor] = {}
        """What the second run would have given those operators, by node and slot."""

    def forgetting(self) -> Any:
        return saved_tensors_hooks(self._number, self._take)

    def _number(self, tensor: Tensor) -> int:
        self._count += 1
        return self._count - 1

    def sparing(self, index: int, operands: Mapping[int, Tensor]) -> Any:
        """While this is on, autograd keeps what an operator makes, but takes its operands from the second run."""
        make = partial(self._operand, index)
        return remaking([Remake(tensor, partial(make, slot), once=True) for slot, tensor in operands.items()])

    def _operand(self, index: int, slot: int) -> Tensor:
        self._run_once()
        return self.operands[index, slot] if keeps_graph() else self.operands.pop((index, slot))

    def _take(self, number: int) -> Tensor:
        self._run_once()
        tensor = self._saved[number]
        self._saved[number] = tensor if keeps_graph() else None
        assert tensor is not None
        return tensor

    def _run_once(self) -> None:
        if self._run_again is not None:
            run_again, self._run_again = self._run_again, None
            saved = self._saved
            keeping = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda tensor: tensor)
            with torch.enable_grad(), keeping:
                run_again(self)
