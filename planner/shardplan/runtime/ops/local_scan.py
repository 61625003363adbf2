"""A scan on some of the heads of a group."""

from typing import Any

import torch

from shardplan.graph.ops.scan_ops import IN_GROUP, SCANS
from shardplan.runtime.ops.interpreter import Operands
from shardplan.runtime.ops.local_operator import LocalOperator


def with_own_groups(work: LocalOperator, operands: Operands) -> list[Any]:
    """Returns the operands, with only those groups of keys (B and C) that this rank's heads read."""
    dims = SCANS[work.node.kind].operands
    if not work.axes_of(IN_GROUP) or 0 in work.call.shape:
        return list(operands)
    by_head, by_group = (next(slot for slot, each in enumerate(dims) if factor in each) for factor in "hg")
    first, offset, size = work.start(by_head, 2), work.start(by_group, 2), work.factoring.sizes[IN_GROUP]
    groups = [head // size - offset for head in range(first, first + operands[by_head].shape[2])]
    distinct = sorted(set(groups))

    def own(keys: torch.Tensor) -> torch.Tensor:
        if all(groups.count(group) * len(distinct) == len(groups) for group in distinct):
            return keys if len(distinct) == keys.shape[2] else keys.narrow(2, groups[0], len(distinct))
        return keys.index_select(2, torch.tensor(groups, device=keys.device))

    return [own(operand) if "g" in each else operand for operand, each in zip(operands, dims, strict=False)]
