"""A lookup in which each sample has a table of its own, such as the features of its images."""

import torch
from torch import Tensor


def plain_take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """From `[batch, m, width]` and `[batch, k]` to `[batch, k, width]`. Unlike `gather`, it saves only the index."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], index]


@torch.library.custom_op("shardplan::take_rows", mutates_args=())
def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Stands for `plain_take_rows` in a trace."""
    return plain_take_rows(rows, index)


@take_rows.register_fake
def _(rows: Tensor, index: Tensor) -> Tensor:
    return rows.new_empty(*index.shape, rows.shape[-1])
