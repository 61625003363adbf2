"""Transfers between a pipeline's stages.

Each link has a process group for each direction, and in that for activations and for gradients. NCCL runs a group's
transfers in order on one stream, so a send that nobody has asked for yet then holds up only later ones of its kind.
"""

import os
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.runtime.comm.groups import Collective, Groups
from shardplan.step.ir import SEND

Works = list[dist.Work | None]


class StageLinks:
    """It is made on the ranks of all stages together. `places` has the stage of each chunk."""

    def __init__(self, groups: Groups, places: Sequence[int], device: torch.device) -> None:
        self._groups, self._places = groups, places
        if len(places) > 1 and device.type == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            raise InputError(
                "Under CUDA_LAUNCH_BLOCKING=1, stages would wait for each other's sends for ever. Unset it."
            )
        self._queued: list[tuple[list[Tensor], int, Hashable, bool]] = []
        self._sending: dict[Hashable, Works] = {}
        self._own: dict[bool, deque[list[Tensor]]] = {False: deque(), True: deque()}
        """What a chunk has for the next on the same stage."""
        firsts = {ends: chunk for chunk, ends in enumerate(pairwise(places))}
        for ends, first in firsts.items():
            for backward in (False, True) if ends[0] != ends[1] else ():
                groups.connect(ends, backward)
                # NCCL connects on first use, and blocks its host until the peer does. So all do that now, in one order.
                source, target = (first + 1, first) if backward else (first, first + 1)
                if groups.stage == places[source]:
                    self.send([torch.zeros(1, device=device)], source, None, backward=backward)
                    self.wait_for_sends()
                elif groups.stage == places[target]:
                    _wait(self.start_receive([torch.zeros(1, device=device)], target, backward=backward))

    def send(self, tensors: Sequence[Tensor], chunk: int, key: Hashable, *, backward: bool) -> None:
        """To the next chunk, or `backward` to the one before. `key` names the send, to wait for it later.

        It starts just before the next receive or wait. Neighbours send to each other before they receive, so nothing
        that may synchronize the device, as an allocation can, may come between the two.
        """
        if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
            return
        if self._is_local(chunk, chunk + (-1 if backward else 1)):
            self._own[backward].append(tensors)
        else:
            self._queued.append((tensors, chunk, key, backward))

    def start_receive(self, tensors: Sequence[Tensor], chunk: int, *, backward: bool) -> Works:
        self.start_sends()
        if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
            return []
        if self._is_local(chunk, source := chunk + (1 if backward else -1)):
            for tensor, sent in zip(tensors, self._own[backward].popleft(), strict=True):
                tensor.copy_(sent)
            return []
        peer, group = self._neighbour(chunk, source, backward)
        return [dist.irecv(tensor, peer, group) for tensor in tensors]

    def finish_receive(self, tensors: Sequence[Tensor], works: Works, chunk: int, *, backward: bool) -> None:
        self.start_sends()
        for log in self._groups.logs:
            if tensors and not self._is_local(chunk, chunk + (1 if backward else -1)):
                log += [Collective(SEND, (0,), tensor.nbytes, tensor.nbytes) for tensor in tensors]
        _wait(works)

    def wait_for_sends(self, *keys: Hashable) -> None:
        """By default for all. Their tensors can then be freed."""
        self.start_sends()
        for key in keys or list(self._sending):
            _wait(self._sending.pop(key, []))

    def start_sends(self) -> None:
        while self._queued:
            tensors, chunk, key, backward = self._queued.pop(0)
            peer, group = self._neighbour(chunk, chunk + (-1 if backward else 1), backward)
            self._sending.setdefault(key, []).extend(dist.isend(tensor, peer, group) for tensor in tensors)

    def _is_local(self, chunk: int, other: int) -> bool:
        return self._places[chunk] == self._places[other]

    def _neighbour(self, chunk: int, other: int, backward: bool) -> tuple[int, dist.ProcessGroup]:
        """The rank of the other chunk's stage in the world, and the group that leads there."""
        ends = self._places[min(chunk, other)], self._places[max(chunk, other)]
        return self._groups.world_rank(self._places[other]), self._groups.across(ends, backward)


def _wait(works: Works) -> None:
    for work in filter(None, works):
        work.wait()
