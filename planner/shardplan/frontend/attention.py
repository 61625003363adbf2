"""Attention as one operator that also knows windows, soft caps, and a causal mask beside a padding mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import handle_torch_function, has_torch_function


@torch.library.custom_op("shardplan::scaled_dot_product_attention", mutates_args=())
def attention_marker(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Stands for `attend` in a trace."""
    result = attend(query, key, value, attn_mask, dropout_p, is_causal, scale, window, softcap)
    return result.transpose(1, 2).contiguous().transpose(1, 2)


@attention_marker.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: object, **named: object) -> Tensor:
    # Fused kernels write heads next to each other, so the transpose that follows them copies nothing.
    batch, heads, length, _ = query.shape
    return query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)


def fused_attention(query: Tensor, *rest: Any) -> Tensor:
    """`attend`, as one call on a tape and one operator in a trace."""
    if has_torch_function((query,)) and not torch.compiler.is_exporting():
        return handle_torch_function(fused_attention, (query,), query, *rest)
    run: Callable[..., Tensor] = attention_marker if is_traced(query) else attend
    return run(query, *rest)


def is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_exporting() or isinstance(tensor, FakeTensor)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    *,
    unfused: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """`positions` says where the queries stand among the keys, if they are not simply the first ones."""
    grouped = query.dim() == 4 and query.shape[1] != key.shape[1]
    if window is not None and window >= key.shape[-2]:
        window = None
    by_hand = unfused or softcap is not None
    if is_causal and (by_hand or any(part is not None for part in (attn_mask, window, positions))):
        if positions is None:
            positions = torch.arange(query.shape[-2], device=query.device)
        distance = positions[:, None] - torch.arange(key.shape[-2], device=query.device)
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        attn_mask, is_causal = restrict(attn_mask, visible), False
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(query.dtype)
    if not by_hand:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
        )
    if grouped:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if attn_mask is not None:
        # The least number rather than -inf, so that a row with nothing to see gives no NaN.
        least = torch.finfo(scores.dtype).min
        boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, least) if boolean else scores + attn_mask.clamp_min(least)
    return torch.nn.functional.dropout(scores.softmax(-1), dropout_p) @ value


def restrict(mask: Tensor | None, visible: Tensor) -> Tensor:
    """A boolean or additive mask that also hides what `visible` hides."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)
