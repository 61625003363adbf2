"""torch's fused attention kernels, called so that results over several runs of keys can be merged exactly."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.compat import dispatch

_ROW_ALIGNMENT = 1 if torch.version.hip else 32
"""Memory-efficient attention pads its log-sum-exps to a multiple of this."""


def attend_with_sums(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the result, and each query's log-sum-exp of its scores."""
    if not query.numel():
        return torch.empty_like(query), query.new_empty(query.shape[:-1])
    if not query.is_cuda:
        found = dispatch.CPU_ATTENTION(query, key, value, 0.0, is_causal, scale=scale)
    elif _has_flash(query):
        found = dispatch.FLASH_ATTENTION(query, key, value, 0.0, is_causal, scale=scale)
    else:
        found = dispatch.EFFICIENT_ATTENTION(
            query, *_ungrouped(query, key, value), None, True, 0.0, is_causal, scale=scale
        )
    return found[0], found[1][..., : query.shape[2]]


def attention_gradients(
    rows: Sequence[Tensor], key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> Sequence[Tensor]:
    """Returns these keys' share of the queries' gradient, and these queries' share of the keys' and the values'.

    `rows` are the queries, their result's gradient, that result, and their log-sum-exps, both over all keys.
    """
    query, gradient, result, sums = rows
    if not query.numel():
        return [torch.zeros_like(tensor) for tensor in (query, key, value)]
    made: Sequence[Tensor]
    if not query.is_cuda:
        made = dispatch.CPU_ATTENTION_BACKWARD(
            gradient, query, key, value, result, sums, 0.0, is_causal, scale=scale
        )
    elif _has_flash(query):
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
        operands = gradient, query, *_ungrouped(query, key, value), None, result, sums, unused, unused
        of_query, *of_keys, _ = dispatch.EFFICIENT_ATTENTION_BACKWARD(
            *operands, 0.0, [True, True, True, False], is_causal, scale=scale
        )
        made = [of_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in of_keys)]
    return made


def _has_flash(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return is_half and query.shape[-1] <= 256 and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _ungrouped(query: Tensor, *keys: Tensor) -> list[Tensor]:
    group = query.shape[1] // keys[0].shape[1]
    return [each.repeat_interleave(group, 1) if group > 1 else each for each in keys]
