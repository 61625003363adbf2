"""Experts on some of the tokens, some of the experts, or part of their width. No token is dropped.

The operator is one autograd node, so a rank with no rows runs the same collectives as any other. The order in
which tensors are made and freed here is the one that `graph/ops/expert_loads.py` prices.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.experts import ACTIVATIONS
from shardplan.graph.ops.expert_loads import keeps_rows
from shardplan.graph.ops.experts_op import DOWN, GATE, TOKENS, UP, WEIGHTS
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.ops.expert_dispatch import Dispatch
from shardplan.runtime.ops.grouped_products import Grouping
from shardplan.runtime.ops.local_operator import LocalOperator

_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda gradient, x: torch.ops.aten.gelu_backward(gradient, x, approximate="tanh"),
    "relu": lambda gradient, x: torch.ops.aten.threshold_backward(gradient, x, 0),
    "relu2": lambda gradient, x: x.relu().mul_(gradient).mul_(2),
}
"""From the gradient of an activation's result, and its input, to the input's gradient."""


def experts(work: LocalOperator, operands: Sequence[Tensor], count: Tensor | None) -> Tensor:
    gate = operands[GATE] if len(operands) > GATE else None
    result: Tensor = apply(_Experts, work, *operands[:GATE], gate)
    return result


def _hidden(activation: str, lifted: Tensor, gated: Tensor | None, scales: Tensor) -> Tensor:
    """A row's weight goes in here and not after `down`, so that its gradient does not need the row's result."""
    act = ACTIVATIONS[activation]
    return (act(lifted) if gated is None else act(gated).mul_(lifted)).mul_(scales)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: LocalOperator, *operands: Any) -> Tensor:
        x, chosen, weights, up, down, gate = operands
        context.work, dispatch = work, Dispatch.of(work, chosen)
        scales, rows = dispatch.spread_choices(weights), dispatch.spread(x)
        grouping = Grouping(dispatch.sizes, x.device)
        lifted = grouping.times(rows, up.mT)
        gated = None if gate is None else grouping.times(rows, gate.mT)
        kept = rows if keeps_rows(context.needs_input_grad[1:]) else None
        del rows
        context.save_for_backward(up, down, gate, kept, lifted, gated, scales, *dispatch.tensors)
        activation = work.call.attrs["activation"]
        return dispatch.combine([grouping.times(_hidden(activation, lifted, gated, scales), down.mT)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        up, down, gate, rows, lifted, gated, scales, *routing = context.saved_tensors
        needs, activation = context.needs_input_grad[1:], context.work.call.attrs["activation"]
        dispatch = Dispatch(context.work, *routing)
        grouping, made = Grouping(dispatch.sizes, gradient.device), {}
        arrived = dispatch.spread(gradient)
        if needs[DOWN]:
            made[DOWN] = grouping.outer(arrived, _hidden(activation, lifted, gated, scales))
        if any(needs[slot] for slot in (TOKENS, WEIGHTS, UP, GATE)):
            of_hidden = grouping.times(arrived, down)
            del arrived
            of_lifted = ACTIVATIONS[activation](lifted if gated is None else gated).mul_(of_hidden)
            if needs[WEIGHTS]:
                terms = of_lifted if gated is None else of_lifted * lifted
                made[WEIGHTS] = dispatch.combine_choices(terms.sum(1, keepdim=True, dtype=scales.dtype))
                del terms
            of_hidden.mul_(scales)
            if gated is None:
                del of_lifted
                inner = {UP: _SLOPES[activation](of_hidden, lifted)}
            else:
                inner = {UP: of_lifted.mul_(scales), GATE: _SLOPES[activation](of_hidden.mul_(lifted), gated)}
                del of_lifted
            del of_hidden
            if needs[TOKENS]:
                held = [grouping.times(inner[UP], up)]
                if gated is not None:
                    held[0].add_(grouping.times(inner[GATE], gate))
                made[TOKENS] = dispatch.combine(held)
            for slot in [slot for slot in inner if needs[slot]]:
                made[slot] = grouping.outer(inner.pop(slot), rows)
        return None, *(made.get(slot) for slot in range(len(needs)))
