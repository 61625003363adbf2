"""A bucket of tensors on their resharding paths, which share collectives."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardplan.resharding import LOCAL_KINDS, Layout, Step
from shardplan.runtime.comm.collectives import Move, Transfer, bucket_key, run_steps, start_step
from shardplan.runtime.comm.groups import Groups

_TOLERATED_WASTE = 0.02

Stop = Step | Callable[[Tensor], Tensor]
"""A step of a path, or local work on the way."""


@dataclass(slots=True)
class _Path:
    shape: tuple[int, ...]
    layout: Layout
    stops: deque[Stop]


class CollectiveBucket:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._paths: dict[int, _Path] = {}
        self.tensors: dict[int, Tensor] = {}
        """Those that are in no collective at the moment."""
        self._moving: list[tuple[dict[int, torch.dtype], Transfer]] = []

    def add(
        self, key: int, local: Tensor, shape: tuple[int, ...], layout: Layout, stops: Iterable[Stop]
    ) -> None:
        self._paths[key], self.tensors[key] = _Path(shape, layout, deque(stops)), local

    def run_local_steps(self) -> None:
        """Takes each tensor up to its next collective."""
        for key, path in self._paths.items():
            while path.stops and not _is_collective(path.stops[0]):
                if isinstance(stop := path.stops.popleft(), Step):
                    source, path.layout = path.layout, stop.layout
                    self.tensors[key] = run_steps(self.tensors[key], path.shape, source, [stop], self._groups)
                else:
                    self.tensors[key] = stop(self.tensors[key])

    def start(self, keys: Iterable[int]) -> None:
        """Starts the collective that comes next for these tensors. Any that were not added are passed over."""
        shared: dict[Hashable, dict[int, Move]] = defaultdict(dict)
        for key in filter(self._paths.__contains__, keys):
            path = self._paths[key]
            step = path.stops.popleft()
            assert isinstance(step, Step)
            move, path.layout = Move(self.tensors.pop(key), path.shape, path.layout, step), step.layout
            # The model's master copies may have other types than the plan's, and only a gather can mix types.
            shared[step.kind == "all_gather" or bucket_key(move)][key] = move
        for moves in shared.values():
            dtypes = {key: move.local.dtype for key, move in moves.items()}
            narrowest = min(dtypes.values(), key=lambda dtype: dtype.itemsize)
            alike = [_viewed_as(narrowest, move) for move in moves.values()]
            self._moving.append((dtypes, start_step(alike, self._groups)))

    def wait(self) -> None:
        while self._moving:
            dtypes, transfer = self._moving.pop(0)
            for (key, dtype), tensor in zip(dtypes.items(), transfer.wait(), strict=True):
                self.tensors[key] = tensor if tensor.dtype == dtype else tensor.view(dtype).squeeze(-1)
            self._unpin(list(dtypes))

    def _unpin(self, keys: list[int]) -> None:
        """A reduction's results share a buffer. Those that have arrived must not keep the others' part of it alive."""
        arrived = [key for key in keys if not any(map(_is_collective, self._paths[key].stops))]
        if len(arrived) < len(keys):
            own = sum(self.tensors[key].nbytes for key in arrived)
            for key in arrived:
                if self.tensors[key].untyped_storage().nbytes() > own * (1 + _TOLERATED_WASTE):
                    self.tensors[key] = self.tensors[key].clone()


def _is_collective(stop: Stop) -> bool:
    return isinstance(stop, Step) and stop.kind not in LOCAL_KINDS


def _viewed_as(dtype: torch.dtype, move: Move) -> Move:
    """A gather only copies bits, so weights of several types can share one. Each element becomes a last dimension."""
    if move.local.dtype == dtype:
        return move
    local = move.local.contiguous().unsqueeze(-1).view(dtype)
    source, target = (Layout((*each.dims, ()), each.pending) for each in (move.source, move.step.layout))
    return Move(local, (*move.shape, local.shape[-1]), source, replace(move.step, layout=target))
