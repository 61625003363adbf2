"""Attention as fused kernels over tiles. Backward works from each query's log-sum-exp, as one kernel's would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.ops.attention import follows_cuda
from shardplan.graph.ops.ring_steps import HEAD_ALIGNMENT
from shardplan.runtime.ops.attention.attention_kernels import attend_with_sums, attention_gradients, has_flash
from shardplan.runtime.ops.attention.sight import Sight, Spans
from shardplan.runtime.ops.attention.tiles import Tile, tiles_of
from shardplan.runtime.ops.interpreter import Operands

Tensors = Sequence[Tensor]
"""Each by sample, head and position, and all but the log-sum-exps by feature."""


def suits_tiles(operands: Operands, attrs: dict[str, Any]) -> bool:
    query, key, value, mask, _, _, blocks = operands
    return (
        mask is None
        and blocks is None
        and not attrs.get("softcap")
        and not attrs.get("dropout_p")
        and query.dim() == key.dim() == 4
        and key.shape == value.shape
        and len(query) == len(key)
        and key.numel() > 0
        and not (follows_cuda(query) and query.shape[-1] % HEAD_ALIGNMENT)
    )


def dense_rows(*tensors: Tensor) -> list[Tensor]:
    """Fused kernels take the last dimension to be dense."""
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]


def merge(total: Tensors, more: Tensors) -> None:
    """Weighs two results over different keys by their shares of the softmax's denominator, in place."""
    (result, sums), (other, other_sums) = total, more
    share = torch.sigmoid(other_sums - sums).unsqueeze(-1)
    result.mul_(1 - share).addcmul_(other, share)
    sums.copy_(torch.logaddexp(sums, other_sums))


def absorb_sinks(total: Tensors, sinks: Tensor) -> None:
    """Gives each head's sink its share of the softmax, in place. The kernels' backward then needs no change."""
    (result, sums), logits = total, sinks.to(total[1].dtype)[:, None]
    result.mul_(torch.sigmoid(sums - logits).unsqueeze(-1))
    sums.copy_(torch.logaddexp(sums, logits))


def sinks_gradient(rows: Tensors, sinks: Tensor) -> Tensor:
    _, gradient, result, sums = rows
    shares = torch.exp(sinks.to(sums.dtype)[:, None] - sums)
    return -(shares * (gradient * result).sum(-1).to(sums.dtype)).sum((0, 2)).to(sinks.dtype)


def tile_result(operands: Tensors, tile: Tile, scale: float | None) -> Tensors:
    query, key, value = operands
    return attend_with_sums(query[tile.queries], key[tile.keys], value[tile.keys], tile, scale)


def _tile_gradients(rows: Tensors, keys: Tensors, tile: Tile, scale: float | None) -> Tensors:
    key, value = (each[tile.keys] for each in keys)
    return attention_gradients([each[tile.queries] for each in rows], key, value, tile, scale)


def add_gradients(
    totals: Tensors, rows: Tensors, keys: Tensors, tiles: Sequence[Tile], scale: float | None
) -> None:
    """Adds the tiles' shares to the gradients of the query, the key and the value."""
    for tile in tiles:
        terms = _tile_gradients(rows, keys, tile, scale)
        for slot, place in enumerate((tile.queries, tile.keys, tile.keys)):
            totals[slot][place].add_(terms[slot])
        del terms


def tiled_gradients(
    rows: Tensors, key: Tensor, value: Tensor, tiles: Sequence[Tile], scale: float | None
) -> Tensors:
    """`rows` are the queries, their result's gradient, that result, and their log-sum-exps."""
    if _is_whole(tiles, rows[0]) and len(tiles[0].columns) == key.shape[2]:
        return _tile_gradients(rows, (key, value), tiles[0], scale)
    totals = [torch.zeros_like(each) for each in (rows[0], key, value)]
    add_gradients(totals, rows, (key, value), tiles, scale)
    return totals


def _is_whole(tiles: Sequence[Tile], query: Tensor) -> bool:
    return len(tiles) == 1 and (len(tiles[0].samples), len(tiles[0].rows)) == (len(query), query.shape[2])


def _tiled_result(operands: Tensors, tiles: Sequence[Tile], scale: float | None) -> Tensors:
    """Every query lies in a tile, since it sees itself."""
    query = operands[0]
    if _is_whole(tiles, query):
        result, sums = tile_result(operands, tiles[0], scale)
        # A kernel lays its result out as the query. Unless heads lie together, the next product keeps a copy.
        return result.transpose(1, 2).contiguous().transpose(1, 2), sums
    batch, heads, length, width = query.shape
    # Heads lie next to each other, as a fused kernel writes them.
    result = query.new_empty(batch, length, heads, width).transpose(1, 2)
    sums = query.new_empty(batch, heads, length, dtype=torch.promote_types(query.dtype, torch.float32))
    for tile in tiles:
        total, found = (result[tile.queries], sums[tile.queries]), tile_result(operands, tile, scale)
        if tile.adds:
            merge(total, found)
        else:
            total[0].copy_(found[0])
            total[1].copy_(found[1])
        del found
    return result, sums


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sight: Sight, spans: Spans, scale: float | None, *tensors: Any) -> Tensor:
        *operands, sinks = tensors
        tiles, row, query = list[Tile](), 0, operands[0]
        for start, size in spans:
            tiles += tiles_of(
                sight, len(query), range(start, start + size), range(sight.length), has_flash(query), row
            )
            row += size
        total = _tiled_result(dense_rows(*operands), tiles, scale)
        if sinks is not None:
            absorb_sinks(total, sinks)
        context.tiles, context.scale = tiles, scale
        context.save_for_backward(*tensors, *total)
        return total[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, result, sums = context.saved_tensors
        query, gradient, key, value = dense_rows(query, gradient, key, value)
        rows = query, gradient, result, sums
        of_sinks = sinks_gradient(rows, sinks) if context.needs_input_grad[-1] else None
        return None, None, None, *tiled_gradients(rows, key, value, context.tiles, context.scale), of_sinks
