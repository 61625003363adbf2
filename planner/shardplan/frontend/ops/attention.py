"""Attention as one operator that also knows windows, soft caps, and a causal mask beside a padding mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from shardplan.compat.dispatch import FakeTensor

_ALIGNMENT = 8
"""Memory-efficient attention takes only heads whose width is a multiple of this."""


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
    """Computes attention. `positions` says where the queries stand among the keys, if they are not the first."""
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
    must_ungroup = lacks_grouped_kernel(query, key, value, attn_mask, is_causal)
    if must_ungroup and not by_hand and positions is not None:
        # A block has few queries and many keys, so a copy of its mask costs less than one of the keys and values.
        rows, attn_mask = _groups_as_rows(query, attn_mask, key.shape[1])
        result = attend(rows, key, value, attn_mask, dropout_p, scale=scale)
        return result.reshape(*query.shape[:-1], value.shape[-1])
    if must_ungroup or (grouped and by_hand):
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    if not by_hand:
        return _fused(query, key, value, attn_mask, dropout_p, is_causal, scale, grouped and not must_ungroup)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if attn_mask is not None:
        # The least number rather than -inf, so that a row with nothing to see gives no NaN.
        least = torch.finfo(scores.dtype).min
        boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, least) if boolean else scores + attn_mask.clamp_min(least)
    return functional.dropout(scores.softmax(-1), dropout_p) @ value


def lacks_grouped_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> bool:
    """Whether `enable_gqa` would send this call to CUDA's math kernel, which keeps all the scores in float32.

    Of the kernels that torch 2.13 tries on every GPU, only flash attention takes grouped heads. These are its limits.
    """
    if query.dim() != 4 or query.shape[1] == key.shape[1] or not follows_cuda(query):
        return False
    return not (
        mask is None
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] == value.shape[-1] <= 256
        and (not is_causal or query.shape[-2] == key.shape[-2])
        and (not query.is_cuda or torch.cuda.get_device_capability(query.device) >= (8, 0))
    )


def follows_cuda(tensor: Tensor) -> bool:
    """A dry run's fake tensors take a GPU's path, so that it counts a GPU's memory."""
    return tensor.is_cuda or isinstance(tensor, FakeTensor)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """torch's attention, with operands in a form for which it does not fall back on its math kernel."""
    added, width = 4 - max(query.dim(), key.dim(), value.dim()), value.shape[-1]
    if follows_cuda(query) and (query.shape[-1] % _ALIGNMENT or width % _ALIGNMENT):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key, value = (
            functional.pad(part, (0, -part.shape[-1] % _ALIGNMENT)) for part in (query, key, value)
        )
    query, key, value = map(_for_kernel, (query, key, value))
    mask = None if mask is None else _for_kernel(mask)
    result = functional.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )
    if result.shape[-1] > width:
        result = result[..., :width]
    return result.squeeze(tuple(range(added))) if added > 0 else result


def _groups_as_rows(query: Tensor, mask: Tensor | None, key_heads: int) -> tuple[Tensor, Tensor | None]:
    """The query and its mask with one head for each key head, whose rows are those of all the heads in its group."""
    batch, heads, length, width = query.shape
    group = heads // key_heads
    if mask is not None:
        mask = _for_kernel(mask)
        if mask.shape[1] > 1 or mask.shape[2] > 1:
            mask = mask.expand(-1, max(mask.shape[1], group), length, -1)
            mask = mask.reshape(len(mask), -1, group * length, mask.shape[-1])
    return query.reshape(batch, key_heads, group * length, width), mask


def _for_kernel(tensor: Tensor) -> Tensor:
    """Fused kernels take only four dimensions, the last of them dense: T5's position bias, for one, is not."""
    if tensor.dim() < 4:
        tensor = tensor[(None,) * (4 - tensor.dim())]
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def restrict(mask: Tensor | None, visible: Tensor) -> Tensor:
    """A boolean or additive mask that also hides what `visible` hides."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)
