"""torch's fused attention kernels, called so that results over several runs of keys can be merged exactly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.compat import dispatch
from shardplan.frontend.ops.attention import follows_cuda
from shardplan.runtime.ops.attention.tiles import Band, Runs, Tile

_ROW_ALIGNMENT = 1 if torch.version.hip else 32
"""Memory-efficient attention pads its log-sum-exps to a multiple of this."""
_BIAS_ALIGNMENT = 16
"""It reads a bias whose rows begin at multiples of this."""


def attend_with_sums(
    query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the result of a tile's queries and keys, and each query's log-sum-exp of its scores."""
    is_causal, bias = tile.is_causal, _bias(tile.band, query, key)
    if tile.runs:
        sizes, window = _varlen_arguments(tile.runs, query.device)
        tensors = map(_by_token, (query, key, value))
        result, sums, *_ = dispatch.VARLEN_ATTENTION(
            *tensors, *sizes, 0.0, is_causal, False, scale=scale, **window
        )
        return _by_head(result, len(query)), sums.unflatten(1, (len(query), -1)).transpose(0, 1)
    if not query.is_cuda:
        found = dispatch.CPU_ATTENTION(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    elif has_flash(query):
        found = dispatch.FLASH_ATTENTION(query, key, value, 0.0, is_causal, scale=scale)
    else:
        found = dispatch.EFFICIENT_ATTENTION(
            query, *_ungrouped(query, key, value), bias, True, 0.0, is_causal, scale=scale
        )
    return found[0], found[1][..., : query.shape[2]]


def attention_gradients(
    rows: Sequence[Tensor], key: Tensor, value: Tensor, tile: Tile, scale: float | None
) -> Sequence[Tensor]:
    """Returns these keys' share of the queries' gradient, and these queries' share of the keys' and the values'.

    `rows` are the queries, their result's gradient, that result, and their log-sum-exps, both over all keys.
    """
    query, gradient, result, sums = rows
    is_causal, bias = tile.is_causal, _bias(tile.band, query, key)
    made: Sequence[Tensor]
    if tile.runs:
        unused = query.new_empty(2, dtype=torch.uint64)
        sizes, window = _varlen_arguments(tile.runs, query.device)
        flat = (
            *map(_by_token, (gradient, query, key, value, result)),
            sums.transpose(0, 1).flatten(1).contiguous(),
        )
        made = dispatch.VARLEN_ATTENTION_BACKWARD(
            *flat, *sizes, 0.0, is_causal, unused, unused, scale=scale, **window
        )
        return [_by_head(each, len(query)) for each in made]
    if not query.is_cuda:
        made = dispatch.CPU_ATTENTION_BACKWARD(
            gradient, query, key, value, result, sums, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif has_flash(query):
        unused = query.new_empty(2, dtype=torch.uint64)  # dropout's random state
        lengths = None, None, query.shape[2], key.shape[2]
        tensors = gradient, query, key, value, result, sums.contiguous()
        made = dispatch.FLASH_ATTENTION_BACKWARD(
            *tensors, *lengths, 0.0, is_causal, unused, unused, scale=scale
        )
    else:
        unused = torch.zeros((), dtype=torch.int64)
        sums = functional.pad(sums, (0, -query.shape[2] % _ROW_ALIGNMENT)).contiguous()
        # In half precision, the kernel takes the result to be dense with its heads next to each other.
        result = result.transpose(1, 2).contiguous().transpose(1, 2)
        operands = gradient, query, *_ungrouped(query, key, value), bias, result, sums, unused, unused
        of_query, *of_keys, _ = dispatch.EFFICIENT_ATTENTION_BACKWARD(
            *operands, 0.0, [True, True, True, False], is_causal, scale=scale
        )
        made = [of_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in of_keys)]
    return made


def has_flash(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    is_recent = not query.is_cuda or torch.cuda.get_device_capability(query.device) >= (8, 0)
    return follows_cuda(query) and is_half and query.shape[-1] <= 256 and is_recent


def _varlen_arguments(runs: Runs, device: torch.device) -> tuple[list[Any], dict[str, int]]:
    """Returns the cumulative and the greatest lengths of the queries and of the keys, and the window."""
    sides = runs.queries, runs.keys
    cumulative = [torch.tensor([0, *side]).cumsum(0).int().to(device, non_blocking=True) for side in sides]
    # With at most one query a run, the kernel takes a path for decoding, which lays out its sums differently.
    sizes = [*cumulative, *(max(2, *side) for side in sides)]
    return sizes, {"window_size_left": runs.behind, "window_size_right": runs.ahead}


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _by_head(tensor: Tensor, samples: int) -> Tensor:
    return torch.unflatten(tensor, 0, (samples, -1)).transpose(1, 2)


def _bias(band: Band | None, query: Tensor, key: Tensor) -> Tensor | None:
    if band is None:
        return None
    rows, keys = query.shape[2], key.shape[2]
    visible = (
        query.new_ones(rows, keys + -keys % _BIAS_ALIGNMENT, dtype=torch.bool)
        .triu_(band.low)
        .tril_(band.high)
    )
    bias = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, -torch.inf)
    return bias[:, :keys].expand(*query.shape[:-1], keys)


def _ungrouped(query: Tensor, *keys: Tensor) -> list[Tensor]:
    group = query.shape[1] // keys[0].shape[1]
    return [each.repeat_interleave(group, 1) if group > 1 else each for each in keys]
