"""Many tensors on their paths at once. Those whose next collectives are alike share one."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardplan.resharding import LOCAL_KINDS, Layout, Step
from shardplan.runtime.comm.collectives import Move, Transfer, bucket_key, run_steps, start_step
from shardplan.runtime.comm.groups import Groups

Stop = Step | Callable[[Tensor], Tensor]
"""A step of a path, or local work on the way."""


@dataclass(slots=True)
class _Traveller:
    shape: tuple[int, ...]
    layout: Layout
    stops: deque[Stop]


class CollectiveBucket:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._travellers: dict[int, _Traveller] = {}
        self._tensors: dict[int, Tensor] = {}
        self._moving: list[tuple[dict[int, torch.dtype], Transfer]] = []

    def add(
        self, key: int, local: Tensor, shape: tuple[int, ...], layout: Layout, stops: Iterable[Stop]
    ) -> None:
        self._travellers[key], self._tensors[key] = _Traveller(shape, layout, deque(stops)), local

    def land(self) -> None:
        """Waits for the collectives under way."""
        while self._moving:
            dtypes, transfer = self._moving.pop(0)
            for (key, dtype), tensor in zip(dtypes.items(), transfer.wait(), strict=True):
                self._tensors[key] = tensor if tensor.dtype == dtype else tensor.view(dtype).squeeze(-1)

    def advance(self) -> bool:
        """Starts each tensor's next collective, and says whether there was any."""
        self.land()
        buckets: dict[Hashable, dict[int, Move]] = defaultdict(dict)
        for key, traveller in self._travellers.items():
            while traveller.stops:
                stop, source = traveller.stops.popleft(), traveller.layout
                if not isinstance(stop, Step):
                    self._tensors[key] = stop(self._tensors[key])
                    continue
                traveller.layout = stop.layout
                if stop.kind in LOCAL_KINDS:
                    self._tensors[key] = run_steps(
                        self._tensors[key], traveller.shape, source, [stop], self._groups
                    )
                    continue
                move = Move(self._tensors.pop(key), traveller.shape, source, stop)
                buckets[stop.axes if stop.kind == "all_gather" else bucket_key(move)][key] = move
                break
        for moves in buckets.values():
            dtypes = {key: move.local.dtype for key, move in moves.items()}
            narrowest = min(dtypes.values(), key=lambda dtype: dtype.itemsize)
            alike = [_viewed_as(narrowest, move) for move in moves.values()]
            self._moving.append((dtypes, start_step(alike, self._groups)))
        return bool(self._moving)

    def finish(self) -> dict[int, Tensor]:
        while self.advance():
            pass
        tensors, self._tensors, self._travellers = self._tensors, {}, {}
        return tensors


def _viewed_as(dtype: torch.dtype, move: Move) -> Move:
    """A gather only copies bits, so weights of several types can share one. Each element becomes a last dimension."""
    if move.local.dtype == dtype:
        return move
    local = move.local.contiguous().unsqueeze(-1).view(dtype)
    source, target = (Layout((*each.dims, ()), each.pending) for each in (move.source, move.step.layout))
    return Move(local, (*move.shape, local.shape[-1]), source, replace(move.step, layout=target))
