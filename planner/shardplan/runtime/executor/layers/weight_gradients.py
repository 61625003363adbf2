"""The gradients of linear layers' and embeddings' weights, computed apart from autograd.

So they can be added to the sum over micro-batches by the product that gives them, run beside a collective, or wait for
an action of their own.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.ops.bag_op import IDS, TABLE, id_count
from shardplan.pricing.routes import WeightGradientTime
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.executor.local_chunk import LocalChunk
from shardplan.runtime.executor.sparse_rows import SparseRows
from shardplan.runtime.executor.state import StepState
from shardplan.runtime.ops.local_bags import bag_lookup
from shardplan.runtime.ops.local_operator import LocalOperator

Submit = Callable[[Tensor, Tensor], None]
"""Takes the gradient of a layer's result, and the layer's input."""


class WeightGradients:
    """Those of one micro-batch in one chunk."""

    def __init__(self, chunk: LocalChunk, step: StepState) -> None:
        self._chunk, self._sums, self._shards = chunk, step.sums, step.model.shards
        self._rows = step.rows
        self._pending = defaultdict[int, list[tuple[LocalOperator, Tensor, Tensor]]](list)
        """By FSDP group."""
        self._fresh: dict[int, Tensor] = {}

    def layer(self, work: LocalOperator, compute: Callable[[], Tensor], operands: list[Any]) -> Tensor:
        """The result of `compute`, tied to autograd so that the weight's gradient comes here."""
        function = _Linear if work.node.kind == "linear" else _Embedding
        result: Tensor = apply(function, work, compute, partial(self._submit, work), *operands)
        return result

    def sparse_lookup(self, work: LocalOperator, operands: list[Any], micro_batches: int) -> Tensor:
        """A bag lookup whose backward leaves its rows of the table's gradient with the step."""
        chunk, parts = self._chunk, self._rows
        table = chunk.analysis.sources[work.index][TABLE]
        name, calls = (
            chunk.name(table),
            [chunk.works[lookup].call for lookup, _ in chunk.analysis.readers[table]],
        )
        dtype, room = self._shards[name].dtype, 0
        if len(calls) * micro_batches > 1:  # ragged ids are the whole step's
            room = sum(max(id_count(call) * micro_batches, math.prod(call.operand(IDS))) for call in calls)

        def keep(rows: Tensor, values: Tensor) -> None:
            if name in parts:
                parts[name].add(rows, values)
            else:
                parts[name] = SparseRows(rows, values.to(dtype), room)

        return bag_lookup(work, operands, keep)

    def run_pending(self, group: int) -> None:
        waiting = self._pending.pop(group, [])[::-1]
        while waiting:  # each frees its tensors before the next starts
            self._compute(*waiting.pop())

    def take(self, group: int) -> dict[int, Tensor]:
        """By parameter, the gradients of an FSDP group that were not added in place."""
        self.run_pending(group)
        fresh, self._fresh = self._fresh, {}
        return fresh

    def _submit(self, work: LocalOperator, gradient: Tensor, given: Tensor) -> None:
        if self._chunk.weights_apart[work.index] is WeightGradientTime.AT_ONCE:
            self._compute(work, gradient, given)
        else:
            self._pending[self._chunk.structure.group_of[work.index]].append((work, gradient, given.detach()))

    def _compute(self, work: LocalOperator, gradient: Tensor, given: Tensor) -> None:
        index = self._chunk.own_weights[work.index]
        assert index is not None
        add, weight = _add_product if work.node.kind == "linear" else _add_rows, self._chunk.parameters[index]
        if not weight.move.adds_in_place:
            self._fresh[index] = add(work, self._fresh.get(index), gradient, given, gradient.dtype)
            return
        key = weight.name, weight.arising
        self._sums[key] = add(work, self._sums.get(key), gradient, given, self._shards[weight.name].dtype)


def as_linear(work: LocalOperator, compute: Callable[[], Tensor], operands: list[Any]) -> Tensor:
    """The result of `compute`, tied to autograd as that of a linear layer with these operands."""
    result: Tensor = apply(_Linear, work, compute, None, *operands)
    return result


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _add_product(
    work: LocalOperator, total: Tensor | None, rows: Tensor, given: Tensor, dtype: torch.dtype
) -> Tensor:
    if total is None:
        return (rows.t() @ _rows(given)).to(dtype)
    if dtype == rows.dtype:
        return total.addmm_(rows.t(), _rows(given))
    return total.add_(rows.t() @ _rows(given))


def _add_rows(
    work: LocalOperator, total: Tensor | None, rows: Tensor, tokens: Tensor, dtype: torch.dtype
) -> Tensor:
    """Of a table that is split by rows, a rank has only some."""
    if total is None:
        total = rows.new_zeros(work.call.operand(0), dtype=dtype)
    if not total.numel():
        return total
    tokens, padding = tokens.flatten(), work.call.attrs.get("padding_idx", -1)
    rows = rows.to(dtype, copy=(skips := padding >= 0 or bool(work.axes_of("v"))))
    if skips:
        places = tokens - work.start(0, 0)
        skipped = (places < 0) | (places >= len(total)) | (tokens == padding)
        tokens, rows = places.masked_fill(skipped, 0), rows.masked_fill_(skipped.unsqueeze(-1), 0)
    if total.is_cpu:
        return total.index_add_(0, tokens, rows)
    return total.index_put_((tokens,), rows, accumulate=True)  # which adds in one order on every replica


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        work: LocalOperator,
        compute: Callable[[], Tensor],
        submit: Submit | None,
        *operands: Any,
    ) -> Any:
        context.work, context.submit, needs = work, submit, context.needs_input_grad
        context.set_materialize_grads(False)
        context.save_for_backward(operands[0] if needs[4] else None, operands[1] if needs[3] else None)
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        work, made = context.work, list[Tensor | None]([None] * len(context.needs_input_grad))
        if gradient is None:
            return tuple(made)
        (given, weight), rows = context.saved_tensors, _rows(gradient)
        if weight is not None:
            made[3] = (rows @ weight).view(work.call.operand(0))
        if any(context.needs_input_grad[5:]):  # under a pending sum, only the first rank has added the bias
            bias = gradient.sum_to_size(work.call.operand(2))
            made[5] = bias * 0 if any(work.groups.coords[axis] for axis in work.summed_axes) else bias
        if context.submit:
            context.submit(rows, given)
        elif given is not None:
            made[4] = rows.t() @ _rows(given)
        return tuple(made)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        work: LocalOperator,
        compute: Callable[[], Tensor],
        submit: Submit,
        table: Tensor,
        tokens: Tensor,
    ) -> Tensor:
        context.submit = submit
        context.set_materialize_grads(False)
        context.save_for_backward(tokens)
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            context.submit(_rows(gradient), *context.saved_tensors)
        return (None,) * 5
