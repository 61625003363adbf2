"""Attention whose keys and values pass round a ring of ranks, each of which attends to those that it has meanwhile.

`graph/ops/ring_steps.py` has the schedule, and counts the buffers in the order in which they are made and freed here.
The operator is one autograd node. It keeps what attention on one device would keep of this rank's shard.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.ops.ring_steps import Ring, ring_length
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.comm.row_exchange import RowExchange
from shardplan.runtime.ops.attention_kernels import attend_with_sums, attention_gradients
from shardplan.runtime.ops.local_operator import LocalOperator

Tensors = Sequence[Tensor]
"""Each by sample, head and position, and all but the log-sum-exps by feature."""


def ring_attention(work: LocalOperator, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    length = ring_length(replace(work.whole, attrs=work.call.attrs))
    if not length or length % work.groups.size(work.routing_axes):
        raise InputError(
            f"The plan runs the attention of '{work.node.module}' as a ring, but the model has since given it "
            "dropout, a window or a soft cap. Plan with those in place, or with --overlap none."
        )
    result: Tensor = apply(_RingAttention, _Member(work), query, key, value)
    return result


class _Parcel:
    """Tensors in one buffer, which travels as a whole. Heads lie next to each other, as fused kernels write them."""

    def __init__(self, buffer: Tensor, contents: Sequence[tuple[torch.Size, torch.dtype]]) -> None:
        self.buffer, self.contents = buffer, contents

    @staticmethod
    def of(tensors: Tensors, dtype: torch.dtype) -> "_Parcel":
        """Log-sum-exps keep their own type."""
        contents = [(each.shape, dtype if each.dim() == 4 else each.dtype) for each in tensors]
        size = sum(math.prod(shape) * own.itemsize for shape, own in contents) // dtype.itemsize
        parcel = _Parcel(tensors[0].new_empty(size, dtype=dtype), contents)
        for place, tensor in zip(parcel.tensors(), tensors, strict=True):
            place.copy_(tensor)
        return parcel

    def tensors(self) -> list[Tensor]:
        sizes = [math.prod(shape) * dtype.itemsize // self.buffer.itemsize for shape, dtype in self.contents]
        parts = zip(self.buffer.split(sizes), self.contents, strict=True)
        return [
            part.view(dtype).view(batch, length, heads, *width).transpose(1, 2)
            for part, ((batch, heads, length, *width), dtype) in parts
        ]

    def pair(self, part: int) -> list[Tensor]:
        """One part's keys and values."""
        return self.tensors()[2 * part : 2 * part + 2]


class _Delivery:
    def __init__(self, exchange: RowExchange, parcel: _Parcel) -> None:
        self._exchange, self._contents = exchange, parcel.contents

    def wait(self) -> _Parcel:
        return _Parcel(self._exchange.wait()[0], self._contents)


class _Member:
    """This rank's place in the ring."""

    def __init__(self, work: LocalOperator) -> None:
        self._axes, self._groups, attrs = work.routing_axes, work.groups, work.call.attrs
        self.ring = Ring(work.groups.size(self._axes), bool(attrs.get("is_causal")))
        self.number = dist.get_rank(work.groups.group(self._axes))
        self.scale: float | None = attrs.get("scale")

    def pass_on(self, parcel: _Parcel) -> _Delivery:
        return self._send(parcel, self.ring.behind(self.number, -1), self.ring.behind(self.number, 1))

    def swap(self, tensors: Tensors, dtype: torch.dtype) -> _Delivery:
        mirror = self.ring.mirror(self.number)
        return self._send(_Parcel.of(tensors, dtype), mirror, mirror)

    def _send(self, parcel: _Parcel, receiver: int, sender: int) -> _Delivery:
        leaving, arriving = (
            [int(n == peer) for n in range(self.ring.members)] for peer in (receiver, sender)
        )
        exchange = RowExchange(parcel.buffer[None], leaving, arriving, self._axes, self._groups, "permute")
        return _Delivery(exchange, parcel)


def _dense(*tensors: Tensor) -> list[Tensor]:
    """Fused kernels take the last dimension to be dense."""
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]


def _early(*tensors: Tensor) -> list[Tensor]:
    return [each[:, :, : each.shape[2] // 2] for each in tensors]


def _late(*tensors: Tensor) -> list[Tensor]:
    return [each[:, :, each.shape[2] // 2 :] for each in tensors]


def _zeros_like(query: Tensor) -> Tensor:
    """For sums over the steps, in at least float32."""
    batch, heads, length, width = query.shape
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_zeros(batch, length, heads, width, dtype=dtype).transpose(1, 2)


def _seen_nothing(query: Tensor) -> list[Tensor]:
    """The result and the log-sum-exps of queries before any key."""
    result = _zeros_like(query)
    return [result, result.new_full(query.shape[:-1], -math.inf)]


def _merge(total: Tensors, more: Tensors) -> None:
    """Weighs two results over different keys by their shares of the softmax's denominator, in place."""
    (result, sums), (other, other_sums) = total, more
    share = torch.sigmoid(other_sums - sums).unsqueeze(-1)
    result.mul_(1 - share).addcmul_(other, share)
    sums.copy_(torch.logaddexp(sums, other_sums))


def _add(totals: Tensors, terms: Tensors) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.add_(term)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, member: _Member, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        operands = query, key, value
        query, key, value = _dense(*operands)
        total, dtype = _seen_nothing(query), query.dtype
        if member.ring.is_causal:
            swapping = member.swap(_late(query, key, value), dtype)
            _merge(total, attend_with_sums(query, key, value, True, member.scale))
            guest, *guest_keys = swapping.wait().tensors()
            totals = [_early(*total), _seen_nothing(guest)]
            _attend_round(member, [*_early(query), guest], [*_early(key, value), *guest_keys], totals)
            del guest, guest_keys
            _merge(_late(*total), member.swap(totals.pop(), dtype).wait().tensors())
        else:
            _attend_round(member, [query], [key, value], [total])
        result = total[0].to(dtype)
        context.member = member
        context.save_for_backward(*operands, result, total[1])
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        member, (query, key, value, result, sums) = context.member, context.saved_tensors
        rows, dtype = [*_dense(query, gradient), result, sums], query.dtype
        key, value = _dense(key, value)
        if not member.ring.is_causal:
            of_query, *of_keys = _differentiate_round(member, [rows], [key, value])
            return None, of_query.to(dtype), *of_keys
        swapping = member.swap(_late(key, value, *rows), dtype)
        made = attention_gradients(rows, key, value, True, member.scale)
        guest = swapping.wait().tensors()
        terms = _differentiate_round(member, [_early(*rows), guest[2:]], [*_early(key, value), *guest[:2]])
        del guest
        returning = member.swap([terms[1], *terms[4:]], dtype)
        _add(_early(*made), [terms[0], *terms[2:4]])
        _add(_late(*made), returning.wait().tensors())
        return None, *made


def _attend_round(member: _Member, queries: Tensors, own: Tensors, totals: Sequence[Tensors]) -> None:
    """Merges into each part's total what its queries see of all members' keys."""
    ring, keys = member.ring, _Parcel.of(own, own[0].dtype)
    for step in range(ring.members):
        passing = member.pass_on(keys) if step < ring.members - 1 else None
        for row, column in ring.pairs(member.number, step):
            key, value = keys.pair(column)
            _merge(totals[row], attend_with_sums(queries[row], key, value, False, member.scale))
            del key, value
        if passing:
            keys = passing.wait()


def _differentiate_round(member: _Member, parts: Sequence[Tensors], own: Tensors) -> list[Tensor]:
    """Returns the gradient of each part's queries, and then those of `own`.

    The keys' gradients follow them a step behind, so that they too travel while the next are computed.
    """
    ring, keys = member.ring, _Parcel.of(own, own[0].dtype)
    of_queries = [_zeros_like(rows[0]) for rows in parts]
    following = None
    for step in range(ring.members):
        passing = member.pass_on(keys) if step < ring.members - 1 else None
        made = _Parcel(torch.zeros_like(keys.buffer), keys.contents)
        for row, column in ring.pairs(member.number, step):
            key, value = keys.pair(column)
            terms = attention_gradients(parts[row], key, value, False, member.scale)
            _add([of_queries[row], *made.pair(column)], terms)
            del key, value, terms
        if passing:
            keys = passing.wait()
        if following:
            made.buffer.add_(following.wait().buffer)
        if step:
            following = member.pass_on(made)
        else:
            of_own = made
    assert following is not None
    del keys, made
    of_own.buffer.add_(following.wait().buffer)
    return [*of_queries, *of_own.tensors()]
