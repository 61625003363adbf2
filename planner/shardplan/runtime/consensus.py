"""Comparing and combining what the ranks report."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def first_differing(values: Sequence[Any]) -> int:
    """Returns the first rank or stage whose value differs from the first one's, and 0 if none does."""
    return next((place for place, value in enumerate(values) if value != values[0]), 0)


def on_any_rank(flags: Sequence[Any], device: torch.device) -> list[Any]:
    """A collective: returns, for each flag of a list or of equally long lists, whether any rank has set it."""
    found = torch.tensor(flags, dtype=torch.uint8, device=device)
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()
