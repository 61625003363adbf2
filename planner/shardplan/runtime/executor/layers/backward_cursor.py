"""Runs a backward's instructions in step with autograd.

A micro-batch is one autograd graph, as in plain PyTorch, so that hooks, `retain_graph` and the inputs' gradients keep
their meaning. Autograd runs each Layer, and its hooks tell the cursor how far it has come.
"""

from collections.abc import Sequence

from torch import Tensor

from shardplan.runtime.executor.layers.host_copies import HostCopies
from shardplan.runtime.executor.layers.weight_gradients import WeightGradients
from shardplan.runtime.executor.local_chunk import LocalChunk
from shardplan.runtime.executor.parameter_buckets import BucketRunner
from shardplan.runtime.executor.state import StepState
from shardplan.step.ir import (
    Body,
    BucketInstruction,
    Layer,
    Pack,
    ParameterBucket,
    StartCollective,
    StartHostCopy,
    WaitHostCopy,
)


class BackwardCursor:
    def __init__(self, body: Body, chunk: LocalChunk, step: StepState, weights: WeightGradients) -> None:
        self._body, self._chunk, self._step, self._weights = body, chunk, step, weights
        self._buckets, self._position = BucketRunner(chunk, step), 0
        self.host_copies = HostCopies(chunk.device)
        self._layers: dict[int, int] = {}
        """By FSDP group, its Layer's position."""
        self._reductions: dict[int, tuple[ParameterBucket, int]] = {}
        """By FSDP group, its gradients' bucket, and the position at which that is packed and under way."""
        self._gathered_for: dict[int, int] = {}
        """By parameter, the FSDP group before which it is gathered again."""
        packed = None
        for position, instruction in enumerate(body):
            if isinstance(instruction, Layer):
                self._layers[instruction.group] = position
            elif isinstance(instruction, Pack) and instruction.bucket.is_gather:
                self._gathered_for |= dict.fromkeys(instruction.bucket.parameters, instruction.bucket.group)
            elif isinstance(instruction, Pack):
                packed = instruction.bucket
                self._reductions[packed.group] = packed, position + 1
            elif isinstance(instruction, StartCollective) and instruction.bucket is packed:
                self._reductions[packed.group], packed = (packed, position + 1), None

    def start(self) -> None:
        self.reach(max(self._layers))

    def reach(self, group: int) -> None:
        """Autograd has come to this FSDP group."""
        self._run_to(self._layers[group])

    def reduce(self, group: int, indices: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        """Autograd is through with this FSDP group, and has these gradients of its parameters."""
        self.reach(group)
        pairs = zip(indices, gradients, strict=True)
        self._buckets.gradients = {index: gradient for index, gradient in pairs if gradient is not None}
        if not self._chunk.routes.splits_backward:
            self._buckets.gradients |= self._weights.take(group)
        elif group not in self._reductions:  # all its gradients come later
            return
        bucket, under_way = self._reductions[group]
        if self._position < under_way:
            self._run_to(under_way)
        elif self._buckets.gradients:  # a backward inside the backward has been here already
            again = BucketRunner(self._chunk, self._step)
            again.gradients = self._buckets.gradients
            for instruction in self._body:
                if isinstance(instruction, BucketInstruction) and instruction.bucket is bucket:
                    again.run(instruction)

    def finish(self) -> None:
        """It is then ready for another backward, if autograd has kept the graph."""
        self._run_to(len(self._body))
        self._position = 0

    def gathers(self, index: int) -> bool:
        return index in self._gathered_for

    def copy_of(self, index: int) -> Tensor:
        """A parameter's copy that forward did not keep."""
        self.reach(self._gathered_for[index])
        if index not in self._buckets.copies:  # autograd saved what the operator table says it does not
            raise RuntimeError(f"{self._chunk.name(index)} was needed after its layer's backward")
        return self._buckets.copies[index]

    def _run_to(self, position: int) -> None:
        while self._position < position:
            instruction, self._position = self._body[self._position], self._position + 1
            if isinstance(instruction, StartHostCopy):
                self.host_copies.fetch(instruction.group)
            elif isinstance(instruction, WaitHostCopy):
                self.host_copies.wait()
            else:
                self._buckets.run(instruction)
