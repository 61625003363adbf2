"""Experts on some of the tokens, some of the experts, or part of their width. No token is dropped.

The operator is one autograd node, so a rank with no rows runs the same collectives as any other. Its tokens run as
one piece, or as two that take turns. Each piece runs the kernels that `graph/ops/expert_program.py` lists.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.ops.experts import run_step
from shardplan.graph.ops.expert_body import ROWS, SCORE, WIDTH, BodyOp, Step
from shardplan.graph.ops.expert_program import (
    ARRIVED,
    IN_PLACE,
    BackwardOp,
    ExpertProgram,
    RowKernel,
    program_of,
)
from shardplan.graph.ops.experts_op import CHOSEN, TOKENS, UP, WEIGHTS, body_of, slots_of
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.ops.expert_dispatch import Dispatch, Turns, in_turns, token_pieces
from shardplan.runtime.ops.grouped_products import Grouping
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_operator import LocalOperator

_ROUTING_TENSORS = 3


def experts(work: LocalOperator, operands: Sequence[Tensor], count: Tensor | None) -> Tensor:
    """Where the width is split, only the first rank adds a bias to the result. The others add zeros."""
    body = body_of(work.call)
    if any(work.groups.coords[axis] for axis in work.axes_of(WIDTH)):
        once = {slots_of(body)[name] for name in body.added_once or ()}
        operands = [operand * 0 if slot in once else operand for slot, operand in enumerate(operands)]
    result: Tensor = apply(_Experts, work, *operands)
    return result


def _joined(pieces: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return (torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]).view(shape)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: LocalOperator, *operands: Any) -> Tensor:
        (x, chosen, scores), weights = operands[:UP], operands[UP:]
        context.work, context.program = work, program_of(work.call, context.needs_input_grad[1:])
        runs = [_Piece(context.program, dispatch, weights) for dispatch in Dispatch.of_pieces(work, chosen)]
        pieces = zip(runs, token_pieces(x, work.pieces), token_pieces(scores, work.pieces), strict=True)
        results = in_turns(run.forward(*given) for run, *given in pieces)
        context.save_for_backward(*weights, *(tensor for run in runs for tensor in run.saved()))
        return _joined(results, work.call.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        work, program, saved = context.work, context.program, list(context.saved_tensors)
        count, each = len(program.body.weights), _ROUTING_TENSORS + len(program.kept)
        made: dict[int, Tensor] = {}

        def run(start: int, piece: Tensor) -> Turns[dict[int, Tensor]]:
            routing, kept = saved[start:][:_ROUTING_TENSORS], saved[start:][_ROUTING_TENSORS:each]
            return _Piece(program, Dispatch(work, *routing), saved[:count]).backward(piece, kept, made)

        pieces = enumerate(token_pieces(gradient, work.pieces))
        done = in_turns(run(count + number * each, piece) for number, piece in pieces)
        for slot, shape in ((TOKENS, work.call.shape), (WEIGHTS, work.call.operand(CHOSEN))):
            if slot in done[0]:
                made[slot] = _joined([piece.pop(slot) for piece in done], shape)
        return None, *(made.get(slot) for slot in range(UP + count))


class _Piece:
    """One direction of one piece of the tokens."""

    def __init__(self, program: ExpertProgram, dispatch: Dispatch, weights: Sequence[Tensor]) -> None:
        self._program, self._dispatch, self._device = program, dispatch, weights[0].device
        self._grouping, self._rows = Grouping(dispatch.sizes, self._device), sum(dispatch.sizes)
        self._values = dict(zip(program.body.weights, weights, strict=True))
        self._widths = {"": 1}
        for terms, weight in zip(program.body.weights.values(), weights, strict=True):
            self._widths.update(zip(terms, weight.shape, strict=True))

    def forward(self, x: Tensor, scores: Tensor) -> Turns[Tensor]:
        self._values[SCORE] = yield from self._dispatch.spread_choices(scores)
        self._values[ROWS] = yield from self._dispatch.spread(x)
        for kernel in self._program.forward:
            self._values[kernel.step.name] = self._run(kernel)
            self._free(kernel)
        result = self._program.result
        take = self._values.__getitem__ if result in self._program.kept else self._values.pop
        return (yield from self._dispatch.combine([take(result)]))

    def saved(self) -> list[Tensor | None]:
        return [*self._dispatch.tensors, *(self._values[name] for name in self._program.kept)]

    def backward(
        self, gradient: Tensor, kept: list[Tensor], totals: dict[int, Tensor]
    ) -> Turns[dict[int, Tensor]]:
        """Returns the gradients of its tokens and scores by slot, and adds the weights' to `totals`."""
        program, values, made = self._program, self._values, dict[int, Tensor]()
        values.update(zip(program.kept, kept, strict=True))
        values[ARRIVED] = yield from self._dispatch.spread(gradient)
        for kernel in program.backward:
            name, op, args, _ = kernel.step
            if op == BackwardOp.RETURN:
                held = [values[args[0]]]
                self._free(kernel)
                made[TOKENS] = yield from self._dispatch.combine(held)
                continue
            if op == BackwardOp.COLLECT:
                _collect(totals, slots_of(program.body)[args[1]], values[args[0]])
            else:
                values[name] = self._run(kernel)
            self._free(kernel)
        if program.score_gradient:
            made[WEIGHTS] = yield from self._dispatch.combine_choices(values[program.score_gradient])
        return made

    def _free(self, kernel: RowKernel) -> None:
        for name in kernel.frees:
            del self._values[name]

    def _run(self, kernel: RowKernel) -> Tensor:
        step, like = kernel.step, self._program.tensors[kernel.step.name]
        given: list[Any] = [self._values[arg] if isinstance(arg, str) else arg for arg in step.args]
        dtype, width = torch_dtype(like.dtype), self._widths[like.width]
        shape: tuple[int, ...] = (self._rows, width) if like.by_row else (width,) if like.width else ()
        if like.weight:
            shape = tuple(self._values[like.weight].shape)
        if step.op in IN_PLACE:
            out = (
                self._values[kernel.into]
                if kernel.into
                else torch.empty(shape, dtype=dtype, device=self._device)
            )
            result: Tensor = getattr(torch, step.op)(*given, **dict(step.attrs), out=out)
            return result
        result = self._kernel(step, given, shape, dtype)
        return (result if result.dim() == len(shape) else result.view(shape)).to(dtype)

    def _kernel(self, step: Step, given: list[Any], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        first: Tensor = given[0]
        match step.op:
            case BodyOp.LINEAR:
                return self._grouping.times(first, given[1].mT)
            case BackwardOp.LINEAR_BACK:
                return self._grouping.times(first, given[1])
            case BackwardOp.OUTER:
                return self._grouping.outer(first, given[1])
            case BodyOp.PICK:
                return self._grouping.pick(first)
            case BackwardOp.SUM_GROUPS:
                return self._grouping.sums(first)
            case BodyOp.SUM:
                return first.sum(-1, keepdim=True, dtype=dtype)
            case BackwardOp.SUM_ROWS:
                return first.sum(0, dtype=dtype)
            case BackwardOp.EXPAND:
                return first.new_empty(shape, dtype=dtype).copy_(first)
            case BackwardOp.INTERLEAVE:
                return torch.stack(given, -1).flatten(-2)
            case BackwardOp.SLOPE:
                return _slope(first, given[1:], **dict(step.attrs))
        return run_step(step, given, dtype, self._device)


def _slope(gradient: Tensor, given: list[Any], of: Step, slot: int) -> Tensor:
    """The gradient of one operand of an elementwise step."""
    given = [each.detach() if isinstance(each, Tensor) else each for each in given]
    with torch.enable_grad():
        given[slot].requires_grad_()
        result = run_step(of, given, gradient.dtype, gradient.device)
        found: Tensor = torch.autograd.grad(result, given[slot], gradient.view_as(result).to(result.dtype))[0]
    # A later kernel may overwrite either.
    return found.clone() if found.untyped_storage() is gradient.untyped_storage() else found.contiguous()


def _collect(totals: dict[int, Tensor], slot: int, term: Tensor) -> None:
    """A vector's gradient may also be another's, so only matrices are added to in place."""
    if slot in totals:
        term = totals[slot].add_(term) if term.dim() == 3 else totals[slot] + term
    totals[slot] = term
