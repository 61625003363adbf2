"""A lookup in a table, pooled by bag, as one operator. graph/ops/bag_op.py has its terms."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.frontend.ops.attention import is_traced
from shardplan.graph.ops.bag_op import BagMode

NO_PADDING = -1


@torch.library.custom_op("shardplan::bag_lookup", mutates_args=())
def _marker(
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    starts: Tensor | None,
    lengths: Tensor | None,
    mode: str,
    padding_idx: int,
    sparse: bool,
) -> Tensor:
    return plain_lookup(table, ids, weights, starts, lengths, mode=mode, padding_idx=padding_idx)


@_marker.register_fake
def _(
    table: Tensor, ids: Tensor, weights: Tensor | None, starts: Tensor | None, _: Any, mode: str, *rest: Any
) -> Tensor:
    if weights is not None and weights.shape != ids.shape:
        raise ValueError("per_sample_weights must have the shape of the ids")
    bags = starts.shape if starts is not None else ids.shape if mode == BagMode.SINGLE else ids.shape[:-1]
    return table.new_empty((*bags, table.shape[1]))


def bag_lookup(*tensors: Any, mode: str, padding_idx: int, sparse: bool) -> Tensor:
    """`plain_lookup`, as one call on a tape and one operator in a trace."""
    if not is_traced(tensors[0]):
        return plain_lookup(*tensors, mode=mode, padding_idx=padding_idx, sparse=sparse)
    result: Tensor = _marker(*tensors, mode, padding_idx, sparse)
    return result


def plain_lookup(
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    mode: str,
    padding_idx: int,
    sparse: bool = False,
) -> Tensor:
    """The lookup in a whole table, by torch's own kernels."""
    padding = None if padding_idx == NO_PADDING else padding_idx
    if mode == BagMode.SINGLE:
        return functional.embedding(ids, table, padding, sparse=sparse)
    if starts is None or lengths is None:
        shape, places = ids.shape[:-1], torch.arange(ids.numel(), device=ids.device)
        offsets = torch.arange(math.prod(shape), device=ids.device) * ids.shape[-1]
    else:
        shape, offsets = starts.shape, lengths.cumsum(0) - lengths
        shifts = (starts - offsets).repeat_interleave(lengths)
        places = torch.arange(len(shifts), device=ids.device) + shifts
    pooled = functional.embedding_bag(
        ids.reshape(-1)[places].long(),
        table,
        offsets,
        mode=mode,
        sparse=sparse,
        per_sample_weights=None if weights is None else weights.reshape(-1)[places].to(table.dtype),
        padding_idx=padding,
    )
    return pooled.view(*shape, table.shape[1])
