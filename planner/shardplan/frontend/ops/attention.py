"""Attention as one operator that also knows windows, segments, sinks, soft caps, and a causal mask beside another.

| Argument | Meaning |
|---|---|
| `window` | A query sees only the keys that are fewer than so many positions behind it or, unless causal, ahead of it |
| `segments` | Integers by sample and token. A query sees only its own run of equal values, such as a document |
| `blocks` | Likewise. A causal query also sees the later keys that have its number, unless that is negative |
| `sinks` | For each head a logit, which takes its share of the softmax and has no value |
| `extra_keys` | The mask is only for the last keys, which are not the sequence's own. All else is for the others |
| `segment_length`, `document_length` | What the price takes the model's own segments, and packed documents, to be |
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from shardplan.compat.dispatch import EFFICIENT_ATTENTION, FakeTensor, named_arguments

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
    sinks: Tensor | None = None,
    segments: Tensor | None = None,
    blocks: Tensor | None = None,
    extra_keys: bool = False,
    segment_length: int | None = None,
    document_length: int | None = None,
) -> Tensor:
    """Stands for `attend` in a trace."""
    tensors = query, key, value, attn_mask, sinks, segments, blocks
    result = attend(*tensors, dropout_p, is_causal, scale, window, softcap, extra_keys)
    return result.transpose(1, 2).contiguous().transpose(1, 2)


@attention_marker.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: object, **named: object) -> Tensor:
    # Fused kernels write heads next to each other, so the transpose that follows them copies nothing.
    batch, heads, length, _ = query.shape
    return query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)


def fused_attention(query: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Attention with the arguments of `attention_marker`, as one call on a tape and one operator in a trace."""
    if has_torch_function((query,)) and not torch.compiler.is_exporting():
        return handle_torch_function(fused_attention, (query,), query, *rest, **named)
    if is_traced(query):
        marked: Tensor = attention_marker(query, *rest, **named)
        return marked
    return attend(
        **named_arguments(torch.ops.shardplan.scaled_dot_product_attention.default, (query, *rest), named)
    )


def is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_exporting() or isinstance(tensor, FakeTensor)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    segments: Tensor | None = None,
    blocks: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    extra_keys: bool = False,
    *,
    segment_length: int | None = None,
    document_length: int | None = None,
    unfused: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """Computes attention under a dense mask. `positions` places the queries among the keys, if they are not first."""
    grouped = query.dim() == 4 and query.shape[1] != key.shape[1]
    length = key.shape[-2] - (attn_mask.shape[-1] if extra_keys and attn_mask is not None else 0)
    if window is not None and window >= length:
        window = None
    by_hand = unfused or softcap is not None
    beside_causal = by_hand or any(part is not None for part in (attn_mask, sinks, blocks, positions))
    if (is_causal and beside_causal) or window is not None or segments is not None or extra_keys:
        if positions is None:
            positions = torch.arange(query.shape[-2], device=query.device)
        visible = _visible(positions, length, is_causal, window, segments, blocks)
        attn_mask, is_causal = (followed_by if extra_keys else restrict)(attn_mask, visible), False
    if sinks is not None and not by_hand:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        operands = _with_sink_key(query, key, value, attn_mask, sinks / scale)
        return attend(*operands, dropout_p=dropout_p, scale=scale, positions=positions)[
            ..., : value.shape[-1]
        ]
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(query.dtype)
    must_ungroup = lacks_grouped_kernel(query, key, value, attn_mask, is_causal)
    if must_ungroup and not by_hand and positions is not None:
        # A block has few queries and many keys, so a copy of its mask costs less than one of the keys and values.
        rows, attn_mask = _groups_as_rows(query, attn_mask, key.shape[1])
        result = attend(rows, key, value, attn_mask, dropout_p=dropout_p, scale=scale)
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
    if sinks is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    scores = torch.cat([scores, _by_query(sinks, query)], -1)
    return functional.dropout(scores.softmax(-1)[..., :-1], dropout_p) @ value


def _visible(
    positions: Tensor,
    length: int,
    is_causal: bool,
    window: int | None,
    segments: Tensor | None,
    blocks: Tensor | None,
) -> Tensor:
    """Returns which of so many keys the queries at these positions see."""
    queries, keys = positions[:, None], torch.arange(length, device=positions.device)

    def alike(numbers: Tensor) -> Tensor:
        return numbers[:, None, positions, None] == numbers[:, None, None, :]

    visible = keys <= queries if is_causal else keys.new_ones(1, length, dtype=torch.bool)
    if blocks is not None:
        visible = visible | (alike(blocks) & (blocks[:, None, None, :] >= 0))
    if window is not None:
        visible = visible & (keys > queries - window)
        visible = visible if is_causal else visible & (keys < queries + window)
    if segments is not None:
        visible = visible & alike((segments.diff(prepend=segments[:, :1]) != 0).cumsum(-1))
    return visible


def followed_by(mask: Tensor | None, visible: Tensor) -> Tensor:
    """Returns the mask for the keys of `visible` and then those of `mask`."""
    assert mask is not None
    own = visible if mask.dtype == torch.bool else restrict(mask.new_zeros(()), visible)
    rows = torch.broadcast_shapes(own.shape[:-1], mask.shape[:-1])
    return torch.cat([own.expand(*rows, -1), mask.expand(*rows, -1)], -1)


def _by_query(sinks: Tensor, query: Tensor) -> Tensor:
    return sinks.to(query.dtype)[:, None, None].expand(*query.shape[:-1], 1)


def _with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Adds a key with no value, whose product with each query is the sink, so that any fused kernel applies.

    Only that key has the feature in which the queries hold their sinks.
    """
    width = query.shape[-1]
    query = functional.pad(torch.cat([query, _by_query(sinks, query)], -1), (0, _ALIGNMENT - 1))
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], key.shape[-2])
        mask = functional.pad(mask, (0, 1), value=float(mask.dtype == torch.bool))
    key, value = (functional.pad(part, (0, _ALIGNMENT, 0, 1)) for part in (key, value))
    key[..., -1, width] = 1
    return query, key, value, mask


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
    result: Tensor
    if isinstance(query, FakeTensor) and query.shape[-1] != value.shape[-1] and not grouped:
        # A GPU's kernel for such heads. The CPU has none, and a dry run would count all the scores.
        if mask is not None and not mask.is_floating_point():
            mask = query.new_zeros(mask.shape)
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        result = EFFICIENT_ATTENTION(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]
    else:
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
