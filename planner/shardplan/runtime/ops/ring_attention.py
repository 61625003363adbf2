"""Attention whose keys and values pass round a ring of ranks, each of which attends to those that it has meanwhile.

`graph/ops/ring_steps.py` has the schedule, and counts the buffers in the order in which they are made and freed here.
The operator is one autograd node. It keeps what attention on one device would keep of this rank's shard.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.ops.ring_steps import Ring, ring_length
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.comm.row_exchange import RowExchange
from shardplan.runtime.ops.attention.attention_kernels import has_flash
from shardplan.runtime.ops.attention.sight import Sight
from shardplan.runtime.ops.attention.tiled import (
    absorb_sinks,
    add_gradients,
    dense_rows,
    merge,
    sinks_gradient,
    tile_result,
    tiled_gradients,
)
from shardplan.runtime.ops.attention.tiles import Tile, tiles_of
from shardplan.runtime.ops.local_operator import LocalOperator

Tensors = Sequence[Tensor]
"""Each by sample, head and position, and all but the log-sum-exps by feature."""


def ring_attention(
    work: LocalOperator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Tensor | None,
) -> Tensor:
    length = ring_length(replace(work.whole, attrs=work.call.attrs))
    if not length or length % work.groups.size(work.routing_axes):
        raise InputError(
            f"The plan runs the attention of '{work.node.module}' as a ring, but the model has since given it "
            "dropout, a window or a soft cap. Plan with those in place, or with --overlap none."
        )
    result: Tensor = apply(_RingAttention, _Member(work, query, segments), query, key, value, sinks)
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

    def __init__(self, work: LocalOperator, query: Tensor, segments: Tensor | None) -> None:
        self._axes, self._groups, attrs = work.routing_axes, work.groups, work.call.attrs
        self.ring = Ring(work.groups.size(self._axes), bool(attrs.get("is_causal")))
        self.number = dist.get_rank(work.groups.group(self._axes))
        self.scale: float | None = attrs.get("scale")
        self._sight = Sight.of(work.whole.operand(1)[2], self.ring.is_causal, None, segments)
        self._blocks, self._has_flash = (query.shape[2], work.call.operand(1)[2]), has_flash(query)
        self._samples = len(query) if query.numel() else 0

    def own_tiles(self) -> list[Tile]:
        """Of this member's causal block with itself."""
        block = range(self.number * self._blocks[0], (self.number + 1) * self._blocks[0])
        return tiles_of(self._sight, self._samples, block, block, self._has_flash)

    def pairs(self, step: int) -> Iterator[tuple[int, int, list[Tile]]]:
        """Yields each part of the queries and of the keys that meet in this step, and their tiles."""
        ring, owners = self.ring, (self.number, self.ring.behind(self.number, step))
        queries, keys = (
            [range(start, start + block // (1 + ring.is_causal)) for start in ring.starts(owner, block)]
            for owner, block in zip(owners, self._blocks, strict=True)
        )
        for row, column in ring.pairs(self.number, step):
            yield (
                row,
                column,
                tiles_of(self._sight, self._samples, queries[row], keys[column], self._has_flash),
            )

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


def _merge_tiles(total: Tensors, operands: Tensors, tiles: Sequence[Tile], scale: float | None) -> None:
    for tile in tiles:
        merge([each[tile.queries] for each in total], tile_result(operands, tile, scale))


def _add(totals: Tensors, terms: Tensors) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.add_(term)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, member: _Member, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        operands = query, key, value
        query, key, value = dense_rows(*operands)
        total, dtype = _seen_nothing(query), query.dtype
        if member.ring.is_causal:
            swapping = member.swap(_late(query, key, value), dtype)
            _merge_tiles(total, (query, key, value), member.own_tiles(), member.scale)
            guest, *guest_keys = swapping.wait().tensors()
            totals = [_early(*total), _seen_nothing(guest)]
            _attend_round(member, [*_early(query), guest], [*_early(key, value), *guest_keys], totals)
            del guest, guest_keys
            merge(_late(*total), member.swap(totals.pop(), dtype).wait().tensors())
        else:
            _attend_round(member, [query], [key, value], [total])
        if sinks is not None:
            absorb_sinks(total, sinks)
        result = total[0].to(dtype)
        context.member = member
        context.save_for_backward(*operands, result, total[1], sinks)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        member, (query, key, value, result, sums, sinks) = context.member, context.saved_tensors
        rows, dtype = [*dense_rows(query, gradient), result, sums], query.dtype
        key, value = dense_rows(key, value)
        of_sinks = sinks_gradient(rows, sinks) if context.needs_input_grad[-1] else None
        if not member.ring.is_causal:
            of_query, *of_keys = _differentiate_round(member, [rows], [key, value])
            return None, of_query.to(dtype), *of_keys, of_sinks
        swapping = member.swap(_late(key, value, *rows), dtype)
        made = tiled_gradients(rows, key, value, member.own_tiles(), member.scale)
        guest = swapping.wait().tensors()
        terms = _differentiate_round(member, [_early(*rows), guest[2:]], [*_early(key, value), *guest[:2]])
        del guest
        returning = member.swap([terms[1], *terms[4:]], dtype)
        _add(_early(*made), [terms[0], *terms[2:4]])
        _add(_late(*made), returning.wait().tensors())
        return None, *made, of_sinks


def _attend_round(member: _Member, queries: Tensors, own: Tensors, totals: Sequence[Tensors]) -> None:
    """Merges into each part's total what its queries see of all members' keys."""
    ring, keys = member.ring, _Parcel.of(own, own[0].dtype)
    for step in range(ring.members):
        passing = member.pass_on(keys) if step < ring.members - 1 else None
        for row, column, tiles in member.pairs(step):
            _merge_tiles(totals[row], (queries[row], *keys.pair(column)), tiles, member.scale)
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
        for row, column, tiles in member.pairs(step):
            totals = [of_queries[row], *made.pair(column)]
            add_gradients(totals, parts[row], keys.pair(column), tiles, member.scale)
            del totals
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
