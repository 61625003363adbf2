"""Transfers between a pipeline's stages.

Each link has a process group for activations and one for gradients. NCCL runs a group's transfers in order on one
stream, so a send that nobody has asked for yet then holds up nothing but the later sends of its own kind.
"""

import os
from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.runtime.comm.groups import Collective, Groups
from shardplan.step.ir import SEND


class StageLinks:
    """It is made on the ranks of all stages together."""

    def __init__(self, groups: Groups, chunks: int, device: torch.device) -> None:
        self._groups = groups
        if chunks > 1 and device.type == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            raise InputError(
                "Under CUDA_LAUNCH_BLOCKING=1, stages would wait for each other's sends for ever. Unset it."
            )
        self._queued: list[tuple[list[Tensor], Hashable, bool]] = []
        self._sending: dict[Hashable, list[dist.Work | None]] = {}
        for first in range(min(groups.stages, chunks - 1)):
            for backward in (False, True):
                groups.connect(self._ends(first), backward)
                # NCCL connects on first use, and blocks its host until the peer does. So all do that now, in one order.
                source, target = self._ends(first)[:: -1 if backward else 1]
                if groups.stage == source:
                    self.send([torch.zeros(1, device=device)], None, backward=backward)
                    self.wait_for_sends()
                elif groups.stage == target:
                    self.receive([torch.zeros(1, device=device)], backward=backward, logged=False)

    def send(self, tensors: Sequence[Tensor], key: Hashable, *, backward: bool) -> None:
        """To the next stage, or `backward` to the one before. `key` names the send, to wait for it later.

        It starts just before the next receive or wait. Neighbours send to each other before they receive, so nothing
        that may synchronize the device, as an allocation can, may come between the two.
        """
        if tensors := [tensor for tensor in tensors if tensor.numel()]:
            self._queued.append((tensors, key, backward))

    def receive(self, tensors: Sequence[Tensor], *, backward: bool, logged: bool = True) -> None:
        self._start_sends()
        for log in self._groups.logs if logged else ():
            log += [Collective(SEND, (0,), tensor.nbytes, tensor.nbytes) for tensor in tensors]
        if tensors := [tensor for tensor in tensors if tensor.numel()]:
            peer, group = self._neighbour(later=backward, backward=backward)
            _wait([dist.irecv(tensor, peer, group) for tensor in tensors])

    def wait_for_sends(self, *keys: Hashable) -> None:
        """By default for all. Their tensors can then be freed."""
        self._start_sends()
        for key in keys or list(self._sending):
            _wait(self._sending.pop(key, []))

    def _start_sends(self) -> None:
        while self._queued:
            tensors, key, backward = self._queued.pop(0)
            peer, group = self._neighbour(later=not backward, backward=backward)
            self._sending[key] = [dist.isend(tensor, peer, group) for tensor in tensors]

    def _ends(self, first: int) -> tuple[int, int]:
        return first % self._groups.stages, (first + 1) % self._groups.stages

    def _neighbour(self, *, later: bool, backward: bool) -> tuple[int, dist.ProcessGroup]:
        """Its rank in the world, and the group that leads there."""
        groups = self._groups
        ends = self._ends(groups.stage if later else groups.stage - 1)
        return groups.world_rank(ends[later]), groups.across(ends, backward)


def _wait(works: list[dist.Work | None]) -> None:
    for work in filter(None, works):
        work.wait()
