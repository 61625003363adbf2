"""One pass through one chunk of a pipeline, from what arrives to what is sent on, forward and then backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardplan.runtime.comm.groups import Collective
from shardplan.runtime.executor.micro_batch import Pass
from shardplan.runtime.executor.rank_program import Schedule
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.simulator.time import SEND

Forward = Callable[[dict[int, Tensor], set[int]], tuple[Pass, dict[int, Tensor]]]
"""From the received nodes' values and the nodes that are wanted."""


class Trip:
    def __init__(self, schedule: Schedule, forward: Forward, wanted: set[int], weight: float) -> None:
        assert schedule.chunk is not None
        self._schedule, self._chunk, self._forward = schedule, schedule.chunk, forward
        self._wanted, self._weight, self._training = wanted, weight, torch.is_grad_enabled()
        self._pass: Pass | None = None
        self._received: dict[int, Tensor] = {}
        self._sent: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        """Of the sent nodes."""
        self.seeds: dict[int, Tensor] | None = None
        """The gradients of the wanted nodes. Without these, backward starts from the loss."""
        self.idle: set[int] = set()
        """The sent nodes that backward does not reach. They get zeros, from which nothing follows."""
        self.retains = False
        """Whether another backward may follow."""
        self.results: dict[int, Tensor] = {}
        """The wanted nodes, apart from autograd."""

    def room(self, *, backward: bool) -> list[Tensor]:
        """Empty tensors, into which what this direction needs is to be received."""
        nodes = self._flowing(self._chunk.sent) if backward else self._chunk.received
        room = {index: self._empty(index) for index in nodes}
        (self.gradients if backward else self._received).update(room)
        for log in self._schedule.groups.logs:
            log += [Collective(SEND, (0,), tensor.nbytes, tensor.nbytes) for tensor in room.values()]
        return list(room.values())

    def run(self, *, backward: bool) -> list[Tensor]:
        """Gives what is to be sent on."""
        with torch.set_grad_enabled(self._training):
            return self._go_backward() if backward else self._go_forward()

    def skip(self, *, backward: bool) -> list[Tensor]:
        """Zeros in place of what `run` would give."""
        self._forget()
        nodes = self._flowing(self._chunk.received) if backward else self._chunk.sent
        return [self._empty(index).zero_() for index in nodes]

    def _go_forward(self) -> list[Tensor]:
        chunk = self._chunk
        for index in self._flowing(chunk.received):
            self._received[index].requires_grad_()
        self._pass, results = self._forward(self._received, {*self._wanted, *chunk.sent})
        if chunk.is_last:
            loss = chunk.index[chunk.graph.loss]
            self._sent = {loss: results[loss] * self._weight}
        else:
            self._sent = {index: results[index].to(self._dtype(index)).contiguous() for index in chunk.sent}
        self._made = {index: (results | self._sent)[index] for index in self._wanted}
        self.results = {index: made.detach() for index, made in self._made.items()}
        return [self._sent[index].detach() for index in chunk.sent]

    def _go_backward(self) -> list[Tensor]:
        run, received, seeds = self._pass, self._received, self.seeds
        assert run is not None
        if seeds is None and self._chunk.is_last:
            pairs = [(loss, torch.ones_like(loss)) for loss in self._sent.values()]
        else:
            pairs = [
                (self._sent[index], gradient)
                for index, gradient in self.gradients.items()
                if index not in self.idle
            ]
            pairs += [(self._made[index], gradient) for index, gradient in (seeds or {}).items()]
        if not self.retains:
            self._forget()
        if pairs := [(end, gradient) for end, gradient in pairs if end.requires_grad]:
            run.backward([end for end, _ in pairs], [gradient for _, gradient in pairs], retain=self.retains)
        arrived = [received[index] for index in self._flowing(self._chunk.received)]
        gradients = [torch.zeros_like(t) if t.grad is None else t.grad.contiguous() for t in arrived]
        for tensor in arrived:
            tensor.grad = None
        return gradients

    def _forget(self) -> None:
        self._pass, self._received, self._sent, self._made, self.gradients = None, {}, {}, {}, {}

    def _flowing(self, nodes: range | list[int]) -> list[int]:
        """Those that have a gradient. Both sides of a cut go by the graph, so they agree."""
        return [index for index in nodes if self._training and self._chunk.facts[index].needs_gradient]

    def _dtype(self, index: int) -> torch.dtype:
        return torch_dtype(self._chunk.nodes[index].dtype)

    def _empty(self, index: int) -> Tensor:
        shape = self._schedule.works[index].call.shape
        return torch.empty(shape, dtype=self._dtype(index), device=self._schedule.device)
