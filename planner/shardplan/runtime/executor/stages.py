"""A rank's chunks as stages of torch.distributed.pipelining, whose schedules order the passes and the transfers.

torch's own `PipelineStage` needs passes of one shape, and keeps buffers for all of them through the step. These
stages know each pass's shapes from the plan, and hold a tensor only while its pass is in flight.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.pipelining.schedules import _batch_p2p
from torch.distributed.pipelining.stage import _PipelineStageBase, _RecvInfo

from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.executor.trips import Trip

_TAGS = {False: 0x5A4E, True: 0x5A4F}  # activations and gradients, apart from the user's own sends


Take = Callable[[Trip, bool], list[Tensor]]
"""Runs a trip forward or backward, and gives what is to be sent on."""


def transfer(groups: Groups, chunk: int, tensors: Sequence[Tensor], *, backward: bool, sending: bool) -> None:
    """With no schedule: to or from the chunk's neighbour, and waits."""
    _wait(_batch_p2p(_messages(groups, chunk, tensors, backward=backward, sending=sending)))


def _messages(
    groups: Groups, chunk: int, tensors: Sequence[Tensor], *, backward: bool, sending: bool
) -> list[dist.P2POp]:
    """Between this chunk and its neighbour."""
    peer = (chunk + (1 if sending != backward else -1)) % groups.stages
    operation: Any = dist.isend if sending else dist.irecv
    return [
        dist.P2POp(operation, tensor, group=groups.across(), tag=_TAGS[backward], group_peer=peer)
        for tensor in tensors
        if tensor.numel()
    ]


def _wait(works: list[dist.Work]) -> None:
    while works:
        works.pop().wait()


class Timetable:
    """torch's schedule for so many passes. Idle ones fill a count that it cannot take."""

    def __init__(self, groups: Groups, interleave: int, device: torch.device, passes: int) -> None:
        stages = groups.stages
        self._count = max(passes, stages) if interleave == 1 else -(-passes // stages) * stages
        self._stages = [
            _Stage(groups, chunk, interleave, device)
            for chunk in range(groups.stage, stages * interleave, stages)
        ]
        # With no loss function torch runs no backward. The last chunk has made its loss already.
        settings: dict[str, Any] = {"loss_fn": lambda output, target: output, "scale_grads": False}
        self._schedule = (
            Schedule1F1B(self._stages[0], self._count, **settings)
            if interleave == 1
            else ScheduleInterleaved1F1B(list(self._stages), self._count, **settings)
        )

    def run(self, trips: Mapping[int, Sequence[Trip]], take: Take) -> None:
        """By chunk, and then by pass."""
        for stage in self._stages:
            stage.trips, stage.take = trips[stage.stage_index], take
        try:
            with torch.enable_grad():  # torch insists on it, and each trip has its own mode
                self._schedule.step(target=torch.empty(self._count, 0), return_outputs=False)
            for stage in self._stages:
                stage.settle()
        finally:
            for stage in self._stages:
                stage.trips, stage.take = (), None


class _Stage(_PipelineStageBase):
    def __init__(self, groups: Groups, chunk: int, interleave: int, device: torch.device) -> None:
        super().__init__(torch.nn.Module(), chunk, groups.stages * interleave, device, groups.across())
        self.trips: Sequence[Trip] = ()
        self.take: Take | None = None
        self._groups, self._interleaved = groups, interleave > 1
        self._made: list[Tensor] = []
        self._handed: list[list[dist.P2POp]] = []
        self._arriving: list[dist.Work] = []
        self._leaving: dict[int | None, list[dist.Work]] = {}
        """Each pass's activations and, under None, the latest gradients."""

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive(fwd_chunk_id, backward=False)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive(bwd_chunk_id, backward=True)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(fwd_chunk_id, backward=False)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(bwd_chunk_id, backward=True)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._run(fwd_chunk_id, backward=False)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        _wait(self._leaving.pop(bwd_chunk_id, []))
        self._run(bwd_chunk_id, backward=True)

    def settle(self) -> None:
        self._handed.clear()
        while self._leaving:
            _wait(self._leaving.popitem()[1])

    def _receive(self, number: int, *, backward: bool) -> list[dist.P2POp]:
        room = self.trips[number].room(backward=backward) if number < len(self.trips) else []
        operations = _messages(self._groups, self.stage_index, room, backward=backward, sending=False)
        if self.device.type == "cpu" and not self._interleaved:
            # 1F1B starts its sends first, and gloo's two directions would then take turns; see pairwise.py.
            self._arriving = _batch_p2p(operations)
            return []
        return self._hand(operations)

    def _send(self, number: int, *, backward: bool) -> list[dist.P2POp]:
        operations = _messages(self._groups, self.stage_index, self._made, backward=backward, sending=True)
        self._made = []
        if not self._interleaved:
            return self._hand(operations)
        # That schedule would hold every send, and so its tensor, until the step ends.
        key = None if backward else number
        _wait(self._leaving.pop(key, []))
        self._leaving[key] = _batch_p2p(operations)
        return []

    def _hand(self, operations: list[dist.P2POp]) -> list[dist.P2POp]:
        self._handed.append(operations)
        return operations

    def _run(self, number: int, *, backward: bool) -> None:
        _wait(self._arriving)
        while self._handed:  # they have been started, but the schedule's variables still hold their tensors
            self._handed.pop().clear()
        if self.take and number < len(self.trips):
            self._made = self.take(self.trips[number], backward)

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is inferred or allocated ahead. The interleaved schedule checks a stage's neighbours here."""
        sources = [] if self.is_first else [self.stage_index - 1]
        self.args_recv_info = {0: tuple(_RecvInfo("", source, None, None) for source in sources)}
        self.act_send_info = {0: [] if self.is_last else [self.stage_index + 1]}

    def _prepare_backward_infra(self, *args: Any, **kwargs: Any) -> None:
        return None

    def _create_grad_recv_info(self, act_send_info: Any) -> tuple[()]:
        return ()
