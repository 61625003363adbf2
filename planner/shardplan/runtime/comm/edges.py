"""Collectives that autograd can go through. Each stands beside its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.compat.functions import unpatched_apply
from shardplan.resharding import Layout, Step
from shardplan.runtime.comm.collectives import Move, run_steps, start_all_to_all, start_step
from shardplan.runtime.comm.groups import Collective, Groups


def apply(function: Any, *arguments: Any) -> Any:
    """`torch.autograd.Function.apply`, without what it does for torch.func."""
    return unpatched_apply(function, *arguments)


@dataclass(frozen=True, slots=True)
class Reshard:
    """A value's path to its reader, and the gradient's own path back."""

    shape: tuple[int, ...]
    source: Layout
    forward: Sequence[Step]
    gradient_source: Layout
    backward: Sequence[Step]
    groups: Groups

    def move(self, local: Tensor) -> Tensor:
        return run_steps(local, self.shape, self.source, self.forward, self.groups)

    def cross(
        self,
        local: Tensor,
        move: Callable[[Tensor], Tensor] | None = None,
        beside: Callable[[], None] | None = None,
    ) -> Tensor:
        """`move` takes the place of the path forward. `beside` runs during the first step backward."""
        crossed: Tensor = apply(_Crossing, local, self, move or self.move, beside)
        return crossed


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        local: Tensor,
        edge: Reshard,
        move: Callable[[Tensor], Tensor],
        beside: Callable[[], None] | None,
    ) -> Tensor:
        context.edge, context.beside = edge, beside
        return move(local)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        edge, layout, steps = context.edge, context.edge.gradient_source, context.edge.backward
        if context.beside:
            transfer = start_step([Move(gradient, edge.shape, layout, steps[0])], edge.groups)
            context.beside()
            (gradient,), layout, steps = transfer.wait(), steps[0].layout, steps[1:]
        return run_steps(gradient, edge.shape, layout, steps, edge.groups), None, None, None


def all_reduce(local: Tensor, kind: str, axes: tuple[int, ...], groups: Groups) -> Tensor:
    """Outside autograd."""
    done = Layout.replicated(local.dim())
    step = Step("all_reduce", axes, done, 0.0, 0, 0, 0)
    return run_steps(local.detach(), local.shape, Layout(done.dims, ((kind, axes),)), [step], groups)


def with_value(surrogate: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `surrogate`: this rank's term of it."""
    result: Tensor = apply(_OwnNode, surrogate, value.clone(), True)
    return result


def through_own_node(source: Tensor, value: Tensor) -> Any:
    """`value`, whose gradient or lack of one goes to `source`. Its `grad_fn` is new, and takes attributes."""
    return apply(_OwnNode, source, value, False)


class _OwnNode(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, value: Tensor, zeros_if_unused: bool) -> Tensor:
        context.set_materialize_grads(zeros_if_unused)
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return gradient, None, None


def mirror(local: Tensor, axes: tuple[int, ...], groups: Groups) -> Tensor:
    """Swaps tensors between the first and the last rank of a group, the second and the last but one, ..."""
    swapped: Tensor = apply(_Mirror, local, axes, groups)
    return swapped


class _Mirror(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, axes: tuple[int, ...], groups: Groups) -> Tensor:
        context.axes, context.groups = axes, groups
        group, outbox = groups.group(axes), local.contiguous().view(-1)
        counts = [0] * groups.size(axes)
        counts[-1 - dist.get_rank(group)] = len(outbox)
        inbox = torch.empty_like(outbox)
        start_all_to_all(inbox, outbox, counts, counts, group).wait()
        for log in groups.logs:
            log.append(Collective("permute", axes, *[inbox.numel() * inbox.itemsize] * 2))
        return inbox.view(local.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return mirror(gradient, context.axes, context.groups), None, None
