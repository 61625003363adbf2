"""A bag lookup on this rank's rows or columns of a table.

graph/ops/bag_op.py gives the bytes of what is made here; change the two together.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.compat.dispatch import FakeTensor
from shardplan.compat.tensors import assert_async
from shardplan.graph.ops.bag_op import ROWS, TABLE, WEIGHTS, BagMode, id_count
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.ops.interpreter import Operands
from shardplan.runtime.ops.local_operator import LocalOperator

Sink = Callable[[Tensor, Tensor], None]
"""Takes a part of a sparse gradient: rows of this rank's shard, and a gradient for each."""
_SUM, _MAX = 0, 2
"""As ATen numbers the modes."""


def bag_lookup(work: LocalOperator, operands: Operands, sink: Sink | None = None) -> Tensor:
    """With a `sink`, the table's gradient goes there and not to autograd."""
    result: Tensor = apply(_Lookup, work, sink, *operands, *[None] * (5 - len(operands)))
    return result


class _Entries(NamedTuple):
    """The ids of this rank's bags that are among its rows, in order."""

    bags: Tensor
    rows: Tensor
    weights: Tensor | None
    places: Tensor | None
    """Among all ids, if they are needed and not simply all."""
    counts: Tensor | None
    """For a mean or a maximum, each bag's ids on all ranks."""


def _entries(
    work: LocalOperator,
    ids: Tensor,
    weights: Tensor | None,
    starts: Any,
    lengths: Any,
    *,
    skips_padding: bool,
) -> _Entries:
    """A dry run's ids have no values. They are taken to be as many as were planned, and all to be here."""
    count, is_fake, places = math.prod(work.call.shape[:-1]), isinstance(ids, FakeTensor), None
    if starts is None:
        rows = ids.reshape(-1).long()
        bags = torch.arange(len(rows), device=ids.device).div_(
            max(len(rows) // max(count, 1), 1), rounding_mode="floor"
        )
    else:
        total = id_count(work.call) if is_fake else int(lengths.sum())
        bags = torch.repeat_interleave(lengths, output_size=total)
        places = torch.arange(total, device=ids.device).add_((starts + lengths - lengths.cumsum(0))[bags])
        rows = ids[places].long()
    name, (held, _) = work.node.module or work.node.name, work.call.operand(TABLE)
    assert_async(
        ((rows >= 0) & (rows < work.whole.operand(TABLE)[0])).all(),
        f"An index is outside the table of '{name}'.",
    )
    padding, counts = work.call.attrs["padding_idx"] if skips_padding else -1, None
    if work.call.attrs["mode"] in (BagMode.MEAN, BagMode.MAX):
        counts = bags.new_zeros(count).index_add_(0, bags, (rows != padding).long())
    if padding >= 0 or work.axes_of(ROWS):
        start = work.start(TABLE, 0)
        is_here = (rows != padding) & (rows >= start) & (rows < start + held)
        kept = torch.arange(len(rows)) if is_fake else is_here.nonzero().squeeze(1)
        bags, rows, places = bags[kept], rows[kept].sub_(start), kept if places is None else places[kept]
    if weights is None:
        return _Entries(bags, rows, None, None, counts)
    return _Entries(
        bags, rows, weights.reshape(-1) if places is None else weights.reshape(-1)[places], places, counts
    )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: LocalOperator, sink: Sink | None, table: Tensor, *lists: Any) -> Tensor:
        mode, count = BagMode(work.call.attrs["mode"]), math.prod(work.call.shape[:-1])
        found = _entries(work, *lists, skips_padding=mode is not BagMode.SINGLE)
        if found.rows.numel() and table.numel():
            offsets = torch.searchsorted(found.bags, torch.arange(count, device=table.device))
            weights = None if found.weights is None else found.weights.to(table.dtype)
            pooled, _, _, largest = torch.embedding_bag(
                table.detach(),
                found.rows,
                offsets,
                False,
                _MAX if mode is BagMode.MAX else _SUM,
                False,
                weights,
            )
        else:
            pooled = table.new_zeros(count, table.shape[1])
            largest = found.rows.new_zeros(pooled.shape if mode is BagMode.MAX else 0)
        if mode is BagMode.MEAN and found.counts is not None:
            pooled.div_(found.counts.clamp(min=1).unsqueeze(1))
        context.work, context.sink, learns_weights = work, sink, context.needs_input_grad[2 + WEIGHTS]
        context.set_materialize_grads(False)
        context.save_for_backward(
            table if learns_weights else None, largest if mode is BagMode.MAX else None, *lists
        )
        return pooled.view(work.call.shape).detach()  # since autograd refuses writes to a Function's view

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        made: list[Tensor | None] = [None] * len(context.needs_input_grad)
        if gradient is None:
            return tuple(made)
        work, (table, largest, ids, weights, *spans) = context.work, context.saved_tensors
        gradient = gradient.reshape(math.prod(gradient.shape[:-1]), gradient.shape[-1])
        found, shape = _entries(work, ids, weights, *spans, skips_padding=True), work.call.operand(TABLE)
        if largest is not None and found.counts is not None:
            of_filled = gradient.masked_fill((found.counts == 0).unsqueeze(1), 0)
            made[2] = gradient.new_zeros(shape).scatter_add_(0, largest.clamp_(min=0), of_filled)
            return tuple(made)
        values = gradient.index_select(0, found.bags)
        if table is not None:
            each = table.index_select(0, found.rows).mul_(values).sum(1).to(weights.dtype)
            if found.places is not None:
                each = weights.new_zeros(weights.numel()).index_add_(0, found.places, each)
            made[2 + WEIGHTS] = each.view(weights.shape)
        if found.weights is not None:
            values.mul_(found.weights.unsqueeze(1))
        if found.counts is not None:
            values.div_(found.counts[found.bags].unsqueeze(1))
        if context.sink:
            context.sink(found.rows, values)
        elif context.needs_input_grad[2]:
            total = gradient.new_zeros(shape)
            # On a GPU, index_put_ adds in one order on every replica.
            made[2] = (
                total.index_add_(0, found.rows, values)
                if total.is_cpu
                else total.index_put_((found.rows,), values, True)
            )
        return tuple(made)
