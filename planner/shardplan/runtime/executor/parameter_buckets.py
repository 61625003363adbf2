"""Runs the instructions that gather parameters and reduce their gradients."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from shardplan.pricing.routes import Routes
from shardplan.resharding import Layout, Step
from shardplan.runtime.comm.collective_bucket import CollectiveBucket, Stop
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.executor.local_chunk import LocalChunk
from shardplan.runtime.executor.state import StepState
from shardplan.step.ir import (
    BucketPurpose,
    Instruction,
    Pack,
    ParameterBucket,
    Release,
    StartCollective,
    Unpack,
    Wait,
)


class BucketRunner:
    """For one action, or for those that share their buckets."""

    def __init__(self, chunk: LocalChunk, step: StepState) -> None:
        self._chunk, self._step, self._parameters = chunk, step, chunk.parameters
        self._under_way: dict[ParameterBucket, CollectiveBucket] = {}
        self.copies: dict[int, Tensor] = {}
        """The gathered parameters that do not last for the step."""
        self.gradients: dict[int, Tensor] = {}
        """From autograd, for the next Pack."""

    def run(self, instruction: Instruction) -> None:
        """Passes over instructions that concern no parameters."""
        match instruction:
            case Pack(bucket=bucket):
                tensors = self._under_way[bucket] = CollectiveBucket(self._chunk.groups)
                for index in bucket.parameters:
                    if bucket.is_gather:
                        tensors.add(index, *self._gathering(index))
                    elif index in self.gradients or bucket.purpose is not BucketPurpose.ACCUMULATE:
                        self._add_gradient(tensors, index, bucket.purpose)
                tensors.run_local_steps()
            case StartCollective(bucket=bucket):
                for call in instruction.calls:
                    self._under_way[bucket].start(bucket.parameters[member] for member in call.members)
            case Wait(bucket=bucket):
                self._under_way[bucket].wait()
                self._under_way[bucket].run_local_steps()
            case Unpack(bucket=bucket):
                self._unpack(bucket, self._under_way.pop(bucket).tensors)
            case Release():
                for index in instruction.parameters:
                    self.copies.pop(index, None)
                    self._step.kept.pop(self._parameters[index].copy_key, None)

    def take(self, index: int) -> Tensor:
        """A parameter's copy, for forward."""
        if index in self.copies:
            return self.copies.pop(index)
        key = self._parameters[index].copy_key
        if key not in self._step.kept:  # a micro-batch of another size has other layouts
            self._step.kept[key] = run_steps(*self._gathering(index), self._chunk.groups)
        return self._step.kept[key]

    def _gathering(self, index: int) -> tuple[Tensor, tuple[int, ...], Layout, tuple[Step, ...]]:
        """A parameter's shard in the computing type, its whole shape, its layout, and the steps that gather it."""
        parameter = self._parameters[index]
        shard = self._step.model.shards[parameter.name]
        shard = shard if shard.dtype == parameter.dtype else shard.to(parameter.dtype)
        return shard, parameter.shape, parameter.stored, parameter.move.gather

    def _add_gradient(self, tensors: CollectiveBucket, index: int, purpose: BucketPurpose) -> None:
        """A parameter has none if it was added in place, or leads only to outputs that backward did not start from."""
        parameter = self._parameters[index]
        move, key = parameter.move, parameter.sum_key
        if index not in self.gradients:
            is_last = purpose is BucketPurpose.FINISH or (
                purpose is BucketPurpose.REDUCE and not move.each_pass
            )
            if is_last and key in self._step.sums:
                tensors.add(index, self._step.sums.pop(key), parameter.shape, key[1], move.each_step)
        else:
            rest = move.each_step if purpose is BucketPurpose.REDUCE else ()
            # A gradient that is kept as it is may be shared with another parameter, or be one number expanded.
            is_kept = not (move.each_pass or rest or key in self._step.sums)
            copy = is_kept and not parameter.has_own_gradient
            local, dtype = self.gradients.pop(index), self._step.model.shards[parameter.name].dtype
            if copy or local.dtype != dtype:
                local = local.to(dtype, copy=copy, memory_format=torch.contiguous_format)
            local = local.contiguous() if is_kept else local
            stops: list[Stop] = [*move.each_pass, partial(_add_up, self._step, key, purpose), *rest]
            tensors.add(index, local, parameter.shape, parameter.arising, stops)

    def _unpack(self, bucket: ParameterBucket, tensors: Mapping[int, Tensor]) -> None:
        for index in filter(tensors.__contains__, bucket.parameters):
            parameter = self._parameters[index]
            if bucket.is_gather and parameter.move.zero < 3:
                self._step.kept[parameter.copy_key] = tensors[index]
            elif bucket.is_gather:
                self.copies[index] = tensors[index]
            elif bucket.purpose is not BucketPurpose.ACCUMULATE:
                self._step.model.deliver(parameter.name, tensors[index])


def _add_up(step: StepState, key: tuple[str, Layout], purpose: BucketPurpose, gradient: Tensor) -> Tensor:
    earlier = step.sums.pop(key, None)
    total = gradient if earlier is None else earlier.add_(gradient)
    if purpose is BucketPurpose.ACCUMULATE:
        step.sums[key] = total
    return total


def deliver_rest(routes: Routes, step: StepState, groups: Groups) -> None:
    """At a step's end: the sums that micro-batches of another size have left in other layouts, and sparse gradients."""
    step.kept.clear()
    for name in list(step.rows):
        step.model.deliver(name, step.rows.pop(name).tensor(step.model.shards[name].shape))
    for name, layout in list(step.sums):
        total, index = step.sums.pop((name, layout)), routes.analysis.index[name]
        shape, stored = routes.prices.call(index).shape, routes.sharding.storage(index).layout
        steps = routes.prices.tables.paths(shape, total.itemsize).steps(layout, stored)
        step.model.deliver(name, run_steps(total, shape, layout, steps, groups))
