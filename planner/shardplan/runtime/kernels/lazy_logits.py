"""Logits that a model returns beside its fused loss. They cost a product only if they are read or differentiated."""

from collections.abc import Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.tensors import storage_id
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.kernels.deferred import Deferred
from shardplan.runtime.ops.local_code import local_code
from shardplan.runtime.ops.local_operator import LocalOperator


def lazy_logits(way: Sequence[LocalOperator], head: Sequence[Any], exposed: Set[int]) -> Deferred:
    """The result of `way`, which begins with the head. `exposed` are the storages that the loop may write."""
    logits: Deferred = apply(_LazyLogits, way, exposed, *head)
    return logits


def _compute(way: Sequence[LocalOperator], operands: Sequence[Any]) -> Tensor:
    with torch.autocast(way[0].device.type, enabled=False):
        for work in way:
            operands = [local_code(work.node)(work, operands, None)]
    result: Tensor = operands[0]
    return result


class _LazyLogits(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, way: Sequence[LocalOperator], exposed: Set[int], *head: Any) -> Tensor:
        # The logits may be read after the optimizer's step, or after the loop has refilled an input.
        kept = [
            each
            if each is None
            else each.clone()
            if not slot or storage_id(each) in exposed
            else each.detach()
            for slot, each in enumerate(head)
        ]
        context.way = way
        context.set_materialize_grads(False)
        context.save_for_backward(*kept)
        return Deferred.of(way[-1], partial(_compute, way, kept))

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(needs))
        pairs = zip(context.saved_tensors, needs, strict=True)
        leaves: list[Any] = [
            each if each is None else each.detach().requires_grad_(need) for each, need in pairs
        ]
        with torch.enable_grad():
            logits = _compute(context.way, leaves)
        wanted = [leaf for leaf, need in zip(leaves, needs, strict=True) if need]
        found = iter(torch.autograd.grad(logits, wanted, gradient))
        return None, None, *(next(found) if need else None for need in needs)
