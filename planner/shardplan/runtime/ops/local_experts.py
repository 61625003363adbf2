"""Experts on some of the tokens, some of the experts, or part of their width. No token is dropped.

The operator is one autograd node, so a rank with no rows runs the same collectives as any other. Its tokens run as
one piece, or as two that take turns. The order in which tensors are made and freed here is the one that
`graph/ops/expert_loads.py` prices.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.ops.experts import ACTIVATIONS
from shardplan.graph.ops.expert_loads import keeps_rows
from shardplan.graph.ops.experts_op import CHOSEN, DOWN, GATE, TOKENS, UP, WEIGHTS
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.ops.expert_dispatch import Dispatch, Turns, in_turns, token_pieces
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

_SAVED_BY_PIECE = 7
Matrices = Sequence[Any]
"""Up, down, and the gate or None."""


def experts(work: LocalOperator, operands: Sequence[Tensor], count: Tensor | None) -> Tensor:
    gate = operands[GATE] if len(operands) > GATE else None
    result: Tensor = apply(_Experts, work, *operands[:GATE], gate)
    return result


def _hidden(activation: str, lifted: Tensor, gated: Tensor | None, scales: Tensor) -> Tensor:
    """A row's weight goes in here and not after `down`, so that its gradient does not need the row's result."""
    act = ACTIVATIONS[activation]
    return (act(lifted) if gated is None else act(gated).mul_(lifted)).mul_(scales)


def _joined(pieces: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return (torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]).view(shape)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: LocalOperator, *operands: Any) -> Tensor:
        x, chosen, weights, *matrices = operands
        context.work, keeps = work, keeps_rows(context.needs_input_grad[1:])
        pieces = (
            Dispatch.of_pieces(work, chosen),
            token_pieces(x, work.pieces),
            token_pieces(weights, work.pieces),
        )
        activation = work.call.attrs["activation"]
        done = in_turns(_forward(*piece, matrices, activation, keeps) for piece in zip(*pieces, strict=True))
        context.save_for_backward(*matrices, *(tensor for _, saved in done for tensor in saved))
        return _joined([result for result, _ in done], work.call.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        work, needs, (up, down, gate, *saved) = (
            context.work,
            context.needs_input_grad[1:],
            context.saved_tensors,
        )
        made: dict[int, Tensor] = {}
        done = in_turns(
            _backward(
                work,
                piece,
                saved[number * _SAVED_BY_PIECE :][:_SAVED_BY_PIECE],
                (up, down, gate),
                needs,
                made,
            )
            for number, piece in enumerate(token_pieces(gradient, work.pieces))
        )
        for slot, shape in ((TOKENS, work.call.shape), (WEIGHTS, work.call.operand(CHOSEN))):
            if needs[slot]:
                made[slot] = _joined([piece.pop(slot) for piece in done], shape)
        return None, *(made.get(slot) for slot in range(len(needs)))


def _forward(
    dispatch: Dispatch, x: Tensor, weights: Tensor, matrices: Matrices, activation: str, keeps: bool
) -> Turns[tuple[Tensor, list[Tensor | None]]]:
    """Returns one piece's result, and what its backward needs: the rows too, if it `keeps` them."""
    up, down, gate = matrices
    scales = yield from dispatch.spread_choices(weights)
    rows = yield from dispatch.spread(x)
    grouping = Grouping(dispatch.sizes, x.device)
    lifted = grouping.times(rows, up.mT)
    gated = None if gate is None else grouping.times(rows, gate.mT)
    saved = [rows if keeps else None, lifted, gated, scales, *dispatch.tensors]
    del rows
    result = yield from dispatch.combine(
        [grouping.times(_hidden(activation, lifted, gated, scales), down.mT)]
    )
    return result, saved


def _backward(
    work: LocalOperator,
    gradient: Tensor,
    saved: Sequence[Any],
    matrices: Matrices,
    needs: Sequence[bool],
    totals: dict[int, Tensor],
) -> Turns[dict[int, Tensor]]:
    """Returns the gradients of one piece's tokens and weights by slot, and adds the matrices' to `totals`."""
    (up, down, gate), (rows, lifted, gated, scales, *routing) = matrices, saved
    dispatch, activation = Dispatch(work, *routing), work.call.attrs["activation"]
    grouping, made = Grouping(dispatch.sizes, gradient.device), dict[int, Tensor]()

    def add(slot: int, term: Tensor) -> None:
        totals[slot] = totals[slot].add_(term) if slot in totals else term

    arrived = yield from dispatch.spread(gradient)
    if needs[DOWN]:
        add(DOWN, grouping.outer(arrived, _hidden(activation, lifted, gated, scales)))
    if not any(needs[slot] for slot in (TOKENS, WEIGHTS, UP, GATE)):
        return made
    of_hidden = grouping.times(arrived, down)
    del arrived
    of_lifted = ACTIVATIONS[activation](lifted if gated is None else gated).mul_(of_hidden)
    if needs[WEIGHTS]:
        of_scales = (of_lifted if gated is None else of_lifted * lifted).sum(
            1, keepdim=True, dtype=scales.dtype
        )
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
        made[TOKENS] = yield from dispatch.combine(held)
    for slot in [slot for slot in inner if needs[slot]]:
        add(slot, grouping.outer(inner.pop(slot), rows))
    inner.clear()
    if needs[WEIGHTS]:
        made[WEIGHTS] = yield from dispatch.combine_choices(of_scales)
    return made
