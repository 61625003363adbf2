"""Gathers each unit's parameters one unit ahead, and reduces its gradients behind the next unit's backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.resharding import Layout
from shardplan.runtime.collectives import run_steps
from shardplan.runtime.interpreter import torch_dtype
from shardplan.runtime.training.convoy import Convoy, Stop
from shardplan.runtime.training.edges import apply
from shardplan.runtime.training.schedule import Schedule


@dataclass
class StepState:
    """What the passes of one step share. Parameters are known by their node's position."""

    shards: Mapping[int, Tensor]
    deliver: Callable[[int, Tensor], None]
    """Takes a parameter's finished gradient, in the master's layout and type."""
    kept: dict[tuple[int, Layout], Tensor] = field(default_factory=dict)
    sums: dict[tuple[int, Layout], Tensor] = field(default_factory=dict)


class Parameters:
    """For one pass."""

    def __init__(self, schedule: Schedule, step: StepState, *, last: bool) -> None:
        self._schedule, self._step, self._last = schedule, step, last
        self._routes, self._units = schedule.routes, schedule.structure.unit_parameters
        self._arriving = self._start_gather(self._units[0])
        self._copies: dict[int, Tensor] = {}
        self._reducing: list[Convoy] = []
        self._unit = len(self._units)  # the one whose backward is running

    def is_gathered_again(self, index: int) -> bool:
        move = self._routes.movements[index]
        return move.zero == 3 and move.copy_bytes > 0 and index in self._routes.backward_units

    def enter(self, unit: int) -> dict[int, Tensor]:
        """A unit's copies, tied to autograd so that their gradients come back together."""
        copies = self._finish_gather(self._units[unit])
        self._arriving = self._start_gather(self._units[unit + 1] if unit + 1 < len(self._units) else [])
        trained = [index for index in copies if self._schedule.program.facts[index].needs_gradient]
        if trained and torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            tied = apply(
                _Collect, anchor, partial(self._reduce, unit, trained), [copies[index] for index in trained]
            )
            copies.update(zip(trained, tied, strict=True))
        return copies

    def again(self, index: int) -> Tensor:
        """A copy that forward did not keep."""
        self.reach(self._routes.backward_units[index])
        if index not in self._copies:  # autograd saved what the operator table says it does not
            raise RuntimeError(
                f"{self._schedule.program.nodes[index].name} was needed after its layer's backward"
            )
        return self._copies[index]

    def reach(self, unit: int) -> None:
        """Backward has come to this unit."""
        if self._unit == len(self._units):
            self._arriving = self._start_gather(self._wanted_again(self._unit - 1))
        while self._unit > unit:
            self._unit -= 1
            self._drop_copies(self._unit + 1)
            self._copies |= self._finish_gather(self._wanted_again(self._unit))
            self._arriving = self._start_gather(self._wanted_again(self._unit - 1))

    def finish(self) -> None:
        self.reach(0)
        self._copies.clear()
        while self._reducing:
            self._advance_reductions()
        if not self._last:
            return
        for index, layout in list(self._step.sums):  # left by earlier passes of another size
            total, shape = self._step.sums.pop((index, layout)), self._schedule.shape(index)
            steps = self._routes.prices.tables.paths(shape, total.itemsize).steps(layout, self._stored(index))
            self._step.deliver(index, run_steps(total, shape, layout, steps, self._schedule.groups))
        self._step.kept.clear()

    def _wanted_again(self, unit: int) -> list[int]:
        return (
            [i for i in self._routes.needed_in_backward[unit] if self.is_gathered_again(i)]
            if unit >= 0
            else []
        )

    def _drop_copies(self, unit: int) -> None:
        for index in self._units[unit] if unit < len(self._units) else ():
            self._copies.pop(index, None)

    def _stored(self, index: int) -> Layout:
        return self._routes.assignment.storage(index).layout

    def _read_as(self, index: int) -> tuple[Layout, Layout]:
        """The layouts of the copy and of its gradient."""
        reader, slot = self._schedule.program.readers[index][0]
        strategy = self._routes.assignment.strategy(reader)
        return strategy.input(slot), strategy.input_gradient(slot)

    def _start_gather(self, indices: list[int]) -> Convoy:
        convoy = Convoy(self._schedule.groups)
        for index in indices:
            if (index, self._read_as(index)[0]) not in self._step.kept:
                shard = self._step.shards[index].to(torch_dtype(self._schedule.program.nodes[index].dtype))
                convoy.add(
                    index,
                    shard,
                    self._schedule.shape(index),
                    self._stored(index),
                    self._routes.movements[index].gather,
                )
        convoy.advance()
        return convoy

    def _finish_gather(self, indices: list[int]) -> dict[int, Tensor]:
        arrived, copies = self._arriving.finish(), {}
        for index in indices:
            key = index, self._read_as(index)[0]
            copies[index] = arrived[index] if index in arrived else self._step.kept[key]
            if self._routes.movements[index].zero < 3:
                self._step.kept[key] = copies[index]
        return copies

    def _reduce(self, unit: int, indices: list[int], gradients: tuple[Tensor, ...]) -> None:
        self.reach(unit)
        self._drop_copies(unit)
        self._advance_reductions()
        convoy = Convoy(self._schedule.groups)
        for index, gradient in zip(indices, gradients, strict=True):
            move, arising = self._routes.movements[index], self._read_as(index)[1]
            stops: list[Stop] = [
                *move.each_pass,
                partial(self._add_up, index, self._routes.assignment.storage(index).accumulator(arising)),
            ]
            stops += move.each_step if self._last else ()
            # A gradient that stays as it is may be shared with another parameter, or be one number expanded.
            alone = not move.each_pass and not (self._last and move.each_step)
            local = gradient.to(
                self._step.shards[index].dtype, copy=alone, memory_format=torch.contiguous_format
            )
            convoy.add(index, local, self._schedule.shape(index), arising, stops)
            del local  # or it would outlive its adding up, while the bucket is packed
        self._reducing.append(convoy)
        self._advance_reductions(only=convoy)

    def _add_up(self, index: int, layout: Layout, gradient: Tensor) -> Tensor:
        earlier = self._step.sums.pop((index, layout), None)
        total = gradient if earlier is None else earlier.add_(gradient)
        if not self._last:
            self._step.sums[index, layout] = total
        return total

    def _advance_reductions(self, only: Convoy | None = None) -> None:
        for convoy in [only] if only else list(self._reducing):
            if not convoy.advance():
                self._reducing.remove(convoy)
                for index, gradient in convoy.finish().items():
                    if self._last:
                        self._step.deliver(index, gradient)


class _Collect(torch.autograd.Function):
    """Autograd runs later nodes first, so this backward comes just when a unit's gradients are all there."""

    @staticmethod
    def forward(
        context: Any, anchor: Tensor, reduce: Callable[[tuple[Tensor, ...]], None], copies: list[Tensor]
    ) -> tuple[Tensor, ...]:
        context.reduce = reduce
        return tuple(copy.detach() for copy in copies)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        context.reduce(gradients)
        return None, None, None
