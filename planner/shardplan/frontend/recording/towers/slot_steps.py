"""The calls that a tape gets in place of its own once each sample has slots. They run only in a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.ops.attention import fused_attention
from shardplan.frontend.ops.rows import take_rows
from shardplan.frontend.recording.call_templates import Parts
from shardplan.frontend.recording.tape import Entry, TapeStep


def step_like(
    like: Entry, function: Callable[..., Any], operands: Sequence[int], result: int | None, *constants: Any
) -> TapeStep:
    """A call in the module and the mode of `like`. One with no result writes to its first operand."""
    parts = Parts(object())
    template = parts.encode_call((*(torch.empty(0) for _ in operands), *constants), {})
    results, writes = ((), (operands[0],)) if result is None else ((result,), ())
    entry = Entry(function, template, tuple(operands), (), results, writes, like.module, like.mode)
    return TapeStep(entry, parts.numbers)


def all_slots(rows: Tensor, is_wrapped: bool) -> Tensor:
    """From `[batch, slots, k, ...]` to the rows that a tower takes."""
    return rows.flatten(0, 2).unsqueeze(0) if is_wrapped else rows.flatten(0, 2)


def batch_moved(table: Tensor, dim: int) -> Tensor:
    """A graph's inputs have the batch first. The model has it at `dim`."""
    return table.permute(*range(1, dim + 1), 0, *range(dim + 1, table.dim()))


def by_sample(weight: Tensor, tokens: Tensor) -> Tensor:
    """A weight as an activation, which a graph can return from any stage."""
    return weight.expand(tokens.shape[0], *weight.shape).flatten(0, 1).clone()


def overwrite(target: Tensor, values: Tensor) -> None:
    target.copy_(values)


def merged(tokens: Tensor, features: Tensor, index: Tensor, is_shared: bool, adds: bool) -> Tensor:
    """Puts rows of the features among the tokens, or adds them. `index` is -1 where a token stays as it is."""
    batch, width = tokens.shape[0], tokens.shape[-1]
    if is_shared:  # such as the vector that ends each line of an image
        taken = torch.nn.functional.embedding(index.clamp_min(0), features.reshape(-1, width))
    else:
        taken = take_rows(features.reshape(batch, -1, width), index.clamp_min(0))
    taken = taken.to(tokens.dtype)
    return torch.where((index >= 0).unsqueeze(-1), tokens + taken if adds else taken, tokens)


def with_padding(rows: Tensor, mask: Tensor) -> Tensor:
    """`rows[mask]`, with ones in place of the rows that it drops."""
    wide = mask[(..., *[None] * (rows.dim() - mask.dim()))]
    return rows.masked_fill(~wide, 1).flatten(0, mask.dim() - 1)


def reordered(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, where `index` is `[batch, slots, k]` and counts each sample's own rows."""
    width = rows.shape[1:].numel()
    taken: Tensor = take_rows(rows.reshape(index.shape[0], -1, width), index.flatten(1))
    return taken.reshape(-1, *rows.shape[1:])


def attention_by_sample(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor,
    dropout: float,
    scale: float | None,
    segment_length: int | None,
) -> Tensor:
    """`patch_attention`, with a batch dimension to split."""
    query, key, value = (
        each.squeeze(0).transpose(0, 1).unflatten(0, (segments.shape[0], -1)).transpose(1, 2)
        for each in (query, key, value)
    )
    given = query, key, value, None, dropout, False, scale, None, None
    result = fused_attention(*given, segments=segments.flatten(1), segment_length=segment_length)
    return result.transpose(1, 2).flatten(0, 1).transpose(0, 1).unsqueeze(0)


def loss_of_all_tokens(
    logits: Tensor, labels: Tensor, dtype: torch.dtype, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits.to(dtype).flatten(0, 1),
        labels.flatten(),
        ignore_index=ignored,
        reduction=reduction,
        label_smoothing=smoothing,
    )
