"""Gathers each group's parameters one group ahead, and reduces its gradients behind the next group's backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.resharding import Layout
from shardplan.runtime.comm.collective_bucket import CollectiveBucket, Stop
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.executor.rank_program import Schedule
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_opaque import Calls


@dataclass
class StepState:
    """What the passes of one step share. Parameters are known by their position in the whole program."""

    shards: Mapping[int, Tensor]
    deliver: Callable[[int, Tensor], None]
    """Takes a parameter's finished gradient, in the master's layout and type."""
    calls: Calls | None = None
    numbers: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    used: Callable[[str], None] = lambda name: None
    kept: dict[tuple[int, Layout], Tensor] = field(default_factory=dict)
    sums: dict[tuple[int, Layout], Tensor] = field(default_factory=dict)


class Parameters:
    """For one pass."""

    def __init__(self, schedule: Schedule, step: StepState, *, last: bool) -> None:
        self._schedule, self._step, self._last = schedule, step, last
        self._routes, self._groups = schedule.routes, schedule.structure.group_parameters
        self._arriving = self._start_gather(self._groups[0])
        self._copies: dict[int, Tensor] = {}
        self._reducing: list[CollectiveBucket] = []
        self._group = len(self._groups)  # the one whose backward is running

    def is_gathered_again(self, index: int) -> bool:
        move = self._routes.movements[index]
        return move.zero == 3 and move.copy_bytes > 0 and index in self._routes.backward_groups

    def enter(self, group: int) -> dict[int, Tensor]:
        """A group's copies, tied to autograd so that their gradients come back together."""
        copies = self._finish_gather(self._groups[group])
        self._arriving = self._start_gather(self._groups[group + 1] if group + 1 < len(self._groups) else [])
        trained = [index for index in copies if self._schedule.analysis.facts[index].needs_gradient]
        if trained and torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            tied = apply(
                _Collect, anchor, partial(self._reduce, group, trained), [copies[index] for index in trained]
            )
            copies.update(zip(trained, tied, strict=True))
        return copies

    def again(self, index: int) -> Tensor:
        """A copy that forward did not keep."""
        self.reach(self._routes.backward_groups[index])
        if index not in self._copies:  # autograd saved what the operator table says it does not
            raise RuntimeError(
                f"{self._schedule.analysis.nodes[index].name} was needed after its layer's backward"
            )
        return self._copies[index]

    def reach(self, group: int) -> None:
        """Backward has come to this group."""
        if self._group == len(self._groups):
            self._arriving = self._start_gather(self._wanted_again(self._group - 1))
        while self._group > group:
            self._group -= 1
            self._drop_copies(self._group + 1)
            self._copies |= self._finish_gather(self._wanted_again(self._group))
            self._arriving = self._start_gather(self._wanted_again(self._group - 1))

    def finish(self) -> None:
        self.reach(0)
        self._copies.clear()
        self._group = len(self._groups)  # ready for another backward, if autograd has kept the graph
        while self._reducing:
            self._advance_reductions()
        if self._last:
            _deliver_rest(self._schedule, self._step)
            self._step.kept.clear()

    def _wanted_again(self, group: int) -> list[int]:
        return (
            [i for i in self._routes.needed_in_backward[group] if self.is_gathered_again(i)]
            if group >= 0
            else []
        )

    def _drop_copies(self, group: int) -> None:
        for index in self._groups[group] if group < len(self._groups) else ():
            self._copies.pop(index, None)

    def _start_gather(self, indices: list[int]) -> CollectiveBucket:
        return _start_gather(self._schedule, self._step, indices)

    def _finish_gather(self, indices: list[int]) -> dict[int, Tensor]:
        return _finish_gather(self._schedule, self._step, indices, self._arriving)

    def _reduce(self, group: int, indices: list[int], gradients: tuple[Tensor | None, ...]) -> None:
        self.reach(group)
        self._drop_copies(group)
        self._advance_reductions()
        convoy = CollectiveBucket(self._schedule.groups)
        for index, gradient in zip(indices, gradients, strict=True):
            if gradient is None:  # it leads only to outputs that this backward did not start from
                continue
            move, arising = self._routes.movements[index], _read_as(self._schedule, index)[1]
            stops: list[Stop] = [
                *move.each_pass,
                partial(self._add_up, index, self._routes.sharding.storage(index).accumulator(arising)),
            ]
            stops += move.each_step if self._last else ()
            # A gradient that stays as it is may be shared with another parameter, or be one number expanded.
            alone = not move.each_pass and not (self._last and move.each_step)
            local = gradient.to(
                self._step.shards[self._schedule.whole[index]].dtype,
                copy=alone,
                memory_format=torch.contiguous_format,
            )
            convoy.add(index, local, self._schedule.shape(index), arising, stops)
            del local  # or it would outlive its adding up, while the bucket is packed
        self._reducing.append(convoy)
        self._advance_reductions(only=convoy)

    def _add_up(self, index: int, layout: Layout, gradient: Tensor) -> Tensor:
        key = self._schedule.whole[index], layout
        earlier = self._step.sums.pop(key, None)
        total = gradient if earlier is None else earlier.add_(gradient)
        if not self._last:
            self._step.sums[key] = total
        return total

    def _advance_reductions(self, only: CollectiveBucket | None = None) -> None:
        for convoy in [only] if only else list(self._reducing):
            if not convoy.advance():
                self._reducing.remove(convoy)
                for index, gradient in convoy.finish().items():
                    if self._last:
                        self._step.deliver(self._schedule.whole[index], gradient)


def gather_for_step(schedule: Schedule, step: StepState) -> None:
    """The copies that last a step. Stages gather them first, all at once, and not each in its turn."""
    for group in schedule.structure.group_parameters:
        indices = [index for index in group if schedule.routes.movements[index].zero < 3]
        _finish_gather(schedule, step, indices, _start_gather(schedule, step, indices))


def reduce_for_step(schedule: Schedule, step: StepState) -> None:
    """After passes of which none was the last."""
    step.kept.clear()
    routes = schedule.routes
    for group in reversed(schedule.structure.group_parameters):
        convoy = CollectiveBucket(schedule.groups)
        for index in group:
            layout = routes.sharding.storage(index).accumulator(_read_as(schedule, index)[1])
            if (key := (schedule.whole[index], layout)) in step.sums:
                steps = routes.movements[index].each_step
                convoy.add(index, step.sums.pop(key), schedule.shape(index), layout, steps)
        for index, gradient in convoy.finish().items():
            step.deliver(schedule.whole[index], gradient)
    _deliver_rest(schedule, step)


def _deliver_rest(schedule: Schedule, step: StepState) -> None:
    """The sums that passes of another size have left in other layouts."""
    routes, own = schedule.routes, {schedule.whole[index]: index for index in schedule.analysis.parameters}
    for place, layout in [key for key in step.sums if key[0] in own]:
        index = own[place]
        total, shape = step.sums.pop((place, layout)), schedule.shape(index)
        stored = routes.sharding.storage(index).layout
        steps = routes.prices.tables.paths(shape, total.itemsize).steps(layout, stored)
        step.deliver(place, run_steps(total, shape, layout, steps, schedule.groups))


def _read_as(schedule: Schedule, index: int) -> tuple[Layout, Layout]:
    """The layouts of the copy and of its gradient."""
    reader, slot = schedule.analysis.readers[index][0]
    strategy = schedule.routes.sharding.strategy(reader)
    return strategy.input(slot), strategy.input_gradient(slot)


def _start_gather(schedule: Schedule, step: StepState, indices: list[int]) -> CollectiveBucket:
    convoy, routes = CollectiveBucket(schedule.groups), schedule.routes
    for index in indices:
        place = schedule.whole[index]
        if (place, _read_as(schedule, index)[0]) not in step.kept:
            shard = step.shards[place].to(torch_dtype(schedule.analysis.nodes[index].dtype))
            stored = routes.sharding.storage(index).layout
            convoy.add(index, shard, schedule.shape(index), stored, routes.movements[index].gather)
    convoy.advance()
    return convoy


def _finish_gather(
    schedule: Schedule, step: StepState, indices: list[int], convoy: CollectiveBucket
) -> dict[int, Tensor]:
    arrived, copies = convoy.finish(), {}
    for index in indices:
        key = schedule.whole[index], _read_as(schedule, index)[0]
        copies[index] = arrived[index] if index in arrived else step.kept[key]
        if schedule.routes.movements[index].zero < 3:
            step.kept[key] = copies[index]
    return copies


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
