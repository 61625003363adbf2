"""One micro-batch in one chunk, on one rank: runs the forward instructions, and ties the backward's to autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.autograd import after_backward, current_backward_id
from shardplan.compat.tensors import storage_id
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.executor.layers.backward_cursor import BackwardCursor
from shardplan.runtime.executor.layers.kernel_run import KernelRun
from shardplan.runtime.executor.layers.layer_run import LayerRun, Observer
from shardplan.runtime.executor.layers.weight_gradients import WeightGradients
from shardplan.runtime.executor.local_chunk import LocalChunk, Totals
from shardplan.runtime.executor.outputs import refuse_partial_backward
from shardplan.runtime.executor.parameter_buckets import BucketRunner
from shardplan.runtime.executor.state import StepState
from shardplan.step.ir import Body, Layer


class MicroBatch:
    def __init__(
        self,
        chunk: LocalChunk,
        forward: Body,
        backward: Body,
        step: StepState,
        totals: Totals,
        seed: tuple[int, ...],
        observer: Observer | None = None,
    ) -> None:
        self.chunk, self._observer = chunk, observer
        self._body, self._buckets = forward, BucketRunner(chunk, step)
        self._weights = WeightGradients(chunk, step)
        self._cursor = BackwardCursor(backward, chunk, step, self._weights)
        self._operators = KernelRun(chunk, step.model, totals, seed, self._weights, observer is not None)
        self._layers = LayerRun(chunk, self._operators, self._cursor, observer)
        self._backward_id = -1

    def forward(self, values: dict[int, Tensor], wanted: set[int]) -> dict[int, Tensor]:
        """From the local inputs, buffers and constants, to the `wanted` nodes."""
        self._operators.wanted = wanted
        if not wanted.isdisjoint(self.chunk.deferred):
            self._operators.given = set(map(storage_id, values.values()))
        results = {index: values[index] for index in wanted & values.keys()}
        if self._observer:
            for index in values:
                self._observer(self.chunk.works[index], values[index])
        for instruction in self._body:
            if isinstance(instruction, Layer):
                values |= self._parameters(instruction.group)
                results |= self._layers.run(instruction.group, values, wanted)
            else:
                self._buckets.run(instruction)
        self._layers.finish()
        return results

    def _parameters(self, group: int) -> dict[int, Tensor]:
        """An FSDP group's copies, tied to autograd so that their gradients come back together."""
        chunk, cursor = self.chunk, self._cursor
        copies = {index: self._buckets.take(index) for index in chunk.structure.group_parameters[group]}
        if not torch.is_grad_enabled():
            return copies
        if trained := [index for index in copies if chunk.analysis.facts[index].needs_gradient]:
            anchor, reduce = torch.empty(0, requires_grad=True), partial(cursor.reduce, group, trained)
            collected = apply(_Collect, anchor, reduce, [copies[index] for index in trained])
            copies.update(zip(trained, collected, strict=True))
        for index in filter(cursor.gathers, copies):
            self._layers.gathered_again(index, copies[index])
        return copies

    def backward(self, ends: Sequence[Tensor], gradients: Sequence[Tensor], *, retain: bool = False) -> None:
        with torch.no_grad():
            self._cursor.start()
            torch.autograd.backward(ends, gradients, retain)
            self._cursor.finish()

    def weight_gradients(self, body: Body) -> None:
        """What a split backward has left."""
        with torch.no_grad():
            for instruction in body:
                if isinstance(instruction, Layer):
                    self._buckets.gradients = self._weights.take(instruction.group)
                else:
                    self._buckets.run(instruction)

    def differentiable(self, result: Tensor, done: Callable[[], None]) -> Tensor:
        """A result from which the user's own backward may start. That then ends by calling `done`."""

        def start() -> None:
            refuse_partial_backward()
            if self._backward_id != (running := current_backward_id()):
                self._backward_id = running
                self._cursor.start()
                after_backward(self._cursor.finish)
                after_backward(done)

        return apply(_Backward, result, start) if result.requires_grad else result


class _Collect(torch.autograd.Function):
    """Autograd runs later nodes first, so this backward comes just when a group's gradients are all there."""

    @staticmethod
    def forward(
        context: Any, anchor: Tensor, reduce: Callable[[tuple[Tensor, ...]], None], copies: list[Tensor]
    ) -> tuple[Tensor, ...]:
        context.reduce = reduce
        context.set_materialize_grads(False)
        return tuple(copy.detach() for copy in copies)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        context.reduce(gradients)
        return None, None, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, start: Callable[[], None]) -> Tensor:
        context.start = start
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.start()
        return gradient, None
