"""The few operators that cannot simply be run on shards."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.tensors import assert_async
from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops.factors import chosen_dims
from shardplan.graph.ops.operators import operator_of
from shardplan.runtime.comm.edges import all_reduce, apply, with_value
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.reducing import reduce_local
from shardplan.runtime.ops.interpreter import Operands, run_operator, torch_dtype
from shardplan.runtime.ops.local_attention import attention
from shardplan.runtime.ops.local_bags import bag_lookup
from shardplan.runtime.ops.local_experts import experts
from shardplan.runtime.ops.local_norm import batch_norm, rms_norm
from shardplan.runtime.ops.local_operator import ROW_PIECES, LocalOperator
from shardplan.runtime.ops.local_scan import with_own_groups

NONE, MEAN, SUM = 0, 1, 2
"""A loss's `reduction`, as ATen numbers it."""

LocalCode = Callable[[LocalOperator, Operands, Tensor | None], Tensor]
"""The last argument is the count by which a mean divides, if that is the whole step's and not this micro-batch's."""


def plain(work: LocalOperator, operands: Operands, count: Tensor | None = None, **attrs: object) -> Tensor:
    if 0 in work.call.shape and operands and operator_of(work.node).kernel != "view":
        return _zeros_from(work, operands)  # some kernels refuse an empty shard
    call = replace(work.call, attrs={**work.call.attrs, **attrs}) if attrs else work.call
    return run_operator(work.node, call, operands, work.device)


def with_bias_once(work: LocalOperator, operands: Operands) -> Operands:
    """Under a pending sum only the first rank adds the bias. The others add zeros, so all have a gradient."""
    if len(operands) > 2 and any(work.groups.coords[axis] for axis in work.summed_axes):
        return [*operands[:2], operands[2] * 0]
    return operands


def _biased(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    operands = with_bias_once(work, operands)
    if work.node.kind != "linear" and not operands[1].numel():  # torch has no convolution over no channels
        return _zeros_from(work, operands)
    return plain(work, operands)


def _zeros_from(work: LocalOperator, operands: Operands) -> Tensor:
    """Returns zeros that read and save every operand, so that backward runs the other ranks' collectives."""
    zero = torch.zeros((), device=work.device)
    for operand in operands:
        if operand is not None and operand.is_floating_point():
            zero = zero + torch.atleast_1d(operand)[:0].square().sum()
    return zero.to(torch_dtype(work.call.dtype)).expand(work.call.shape).contiguous()


def _mean(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    if not work.summed_axes and count is None:
        return plain(work, operands)
    dims, dtype = chosen_dims(work.whole), torch_dtype(work.call.dtype)
    total: Tensor = operands[0].sum(dims, dtype=torch.promote_types(dtype, torch.float32))
    return (total / (mean_count(work.whole) if count is None else count)).reshape(work.call.shape).to(dtype)


def mean_count(call: Call) -> int:
    return math.prod(call.operand(0)) // max(math.prod(call.shape), 1)


def _elementwise_loss(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    if work.call.attrs.get("reduction", MEAN) != MEAN or (not work.summed_axes and count is None):
        return plain(work, operands)
    count = loss_count(work.whole) if count is None else count
    return plain(work, operands, reduction=SUM) / count.to(operands[0].dtype)


def loss_count(call: Call) -> Tensor:
    return torch.tensor(math.prod(torch.broadcast_shapes(call.operand(0), call.operand(1))))


def _embedding(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    """A rank looks up the rows that it has, and gives zeros for the rest."""
    if not work.axes_of("v"):
        return plain(work, operands)
    weight, tokens = operands
    start = work.start(0, 0)
    _require((tokens >= 0) & (tokens < work.whole.operand(0)[0]), work, "An index is outside the embedding")
    if not len(weight):
        return _zeros_from(work, [weight])
    elsewhere = (tokens < start) | (tokens >= start + len(weight))
    padding = work.call.attrs.get("padding_idx", -1) - start
    padding = padding if 0 <= padding < len(weight) else -1
    rows = plain(work, [weight, (tokens - start).masked_fill(elsewhere, 0)], padding_idx=padding)
    return rows.masked_fill_(elsewhere.unsqueeze(-1), 0)


def _require(holds: Tensor, work: LocalOperator, message: str) -> None:
    """Checks indices without waiting for a GPU. A split table would take a bad one for another rank's."""
    assert_async(holds.all(), f"{message} of '{work.node.module or work.node.name}'.")


def label_count(call: Call, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Returns what a mean over these labels divides by."""
    if target.is_floating_point():
        samples = math.prod(target.shape[:1] + target.shape[2:])
        return torch.tensor(samples, dtype=torch.float64, device=target.device)
    counted: Tensor = target != call.attrs.get("ignore_index", -100)
    weights = counted if weight is None else weight.detach()[target * counted] * counted
    return weights.sum(dtype=torch.float64)


def _class_loss(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    reduction, classes = work.call.attrs.get("reduction", MEAN), work.axes_of("v")
    if not classes and (reduction != MEAN or (not work.summed_axes and count is None)):
        return plain(work, operands)
    if classes:
        losses = _split_classes(work, operands[0].movedim(1, -1), operands[1], classes)
        total = losses if reduction == NONE else losses.sum()
    else:
        total = plain(work, operands, reduction=SUM)
    return reduced_loss(work, total, operands[1:], count)


def reduced_loss(work: LocalOperator, total: Tensor, labels: Operands, count: Tensor | None) -> Tensor:
    """From this rank's sum of losses, its term of their mean if the operator asks for that."""
    if work.call.attrs.get("reduction", MEAN) != MEAN:
        return total
    if count is None:
        count = label_count(work.call, *labels)
        count = all_reduce(count, "sum", work.summed_axes, work.groups) if work.summed_axes else count
    return total / count.to(total.dtype)


def counted_labels(work: LocalOperator, target: Tensor) -> Tensor:
    """Which labels are not ignored. Those must be among the classes."""
    counted: Tensor = target != work.call.attrs.get("ignore_index", -100)
    known = (target >= 0) & (target < work.whole.operand(0)[1])
    _require(known | ~counted, work, "A label is outside the classes")
    return counted


def _split_classes(work: LocalOperator, logits: Tensor, target: Tensor, axes: tuple[int, ...]) -> Tensor:
    counted = counted_labels(work, target)
    losses: Tensor = apply(_SplitCrossEntropy, logits, target - work.start(0, 1), counted, axes, work.groups)
    return losses


class _SplitCrossEntropy(torch.autograd.Function):
    """Cross entropy whose classes, in the last dimension, are split. Only numbers for each token are sent."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, target: Tensor, counted: Tensor, axes: tuple[int, ...], groups: Groups
    ) -> Tensor:
        wide, classes = torch.promote_types(logits.dtype, torch.float32), logits.shape[-1]
        rows, here = logits.reshape(target.numel(), classes), counted & (target >= 0) & (target < classes)
        place = (target * here).unsqueeze(-1)
        own = rows.amax(1, keepdim=True) if classes else rows.new_full((len(rows), 1), -math.inf)
        largest = all_reduce(own.to(wide), "max", axes, groups)
        picked = logits.gather(-1, place).reshape(-1, 1) - largest if classes else largest
        exponentials, sums = torch.empty_like(rows), torch.empty_like(largest)
        size = max(math.ceil(len(rows) / ROW_PIECES), 1)
        for piece in (slice(start, start + size) for start in range(0, len(rows), size)):
            exact = (rows[piece] - largest[piece]).exp_()
            exponentials[piece], sums[piece] = exact, exact.sum(1, keepdim=True)
            del exact  # or it would live beside the next piece
        picked = picked.masked_fill(~here.reshape(-1, 1), 0)
        total, picked = all_reduce(torch.stack([sums, picked]), "sum", axes, groups)
        context.save_for_backward(
            exponentials.reshape(logits.shape), total.view_as(place), place, here, counted
        )
        losses: Tensor = (total.log() - picked).reshape(target.shape).masked_fill(~counted, 0)
        return losses.to(logits.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        exponentials, total, place, here, counted = context.saved_tensors
        weights = gradient.masked_fill(~counted, 0).unsqueeze(-1).to(exponentials.dtype)
        result = exponentials * (weights / total).to(weights.dtype)
        if result.shape[-1]:
            result.scatter_add_(-1, place, -weights * here.unsqueeze(-1))
        return result.to(gradient.dtype), None, None, None, None


def _extreme(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    """A maximum or minimum over split dimensions. As in torch, ties share the gradient."""
    axes = work.axes_of(*work.factoring.inner)
    values: Tensor = operands[0]
    if not axes:
        return plain(work, operands)
    kind, dims = work.node.kind.removeprefix("a"), tuple(chosen_dims(work.whole))
    kept = [1 if dim in dims else size for dim, size in enumerate(values.shape)]
    own = reduce_local(kind, values.detach(), dims, values.dtype).reshape(kept)
    best = all_reduce(own, kind, axes, work.groups)
    ties = all_reduce((values == best).sum(dims, keepdim=True), "sum", axes, work.groups)
    share = torch.where(values == best, values, 0).sum(dims, keepdim=True) / ties
    return (with_value(share.to(best.dtype), best) if values.requires_grad else best).reshape(work.call.shape)


def _product(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    """A product over split dimensions. A rank's gradient is the others' product, which may hold zeros."""
    axes, own = work.axes_of(*work.factoring.inner), plain(work, operands)
    if not axes:
        return own
    is_zero = own == 0
    nonzero = all_reduce(own.masked_fill(is_zero, 1), "prod", axes, work.groups)
    zeros = all_reduce(is_zero.long(), "sum", axes, work.groups)
    value = nonzero.masked_fill(zeros > 0, 0)
    if not own.requires_grad:
        return value
    others = (nonzero / own.detach().masked_fill(is_zero, 1)).masked_fill(zeros > is_zero.long(), 0)
    return with_value(own * others, value)


def _dropout(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    """Dropout in the form that keeps a mask of one byte an element, on the CPU too."""
    return torch.native_dropout(operands[0], work.call.attrs["p"], work.call.attrs["train"])[0]


def _rms_norm(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    values = operands[0]
    is_ours = values.is_cpu and values.is_floating_point() and values.numel()
    return rms_norm(work, *operands) if is_ours else plain(work, operands)


def _scan(work: LocalOperator, operands: Operands, count: Tensor | None) -> Tensor:
    return plain(work, with_own_groups(work, operands))


_ROWS: dict[str, LocalCode] = {
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _biased,
    "mean": _mean,
    "mse_loss l1_loss smooth_l1_loss huber_loss": _elementwise_loss,
    "binary_cross_entropy binary_cross_entropy_with_logits": _elementwise_loss,
    "cross_entropy_loss nll_loss_nd": _class_loss,
    "embedding": _embedding,
    "bag_lookup": lambda work, operands, count: bag_lookup(work, operands),
    "amax amin": _extreme,
    "prod": _product,
    "dropout": _dropout,
    "scaled_dot_product_attention": lambda work, operands, count: attention(work, *operands),
    "experts": experts,
    "batch_norm": lambda work, operands, count: batch_norm(work, *operands),
    "rms_norm": _rms_norm,
}
_LOCAL_CODE = {kind: code for kinds, code in _ROWS.items() for kind in kinds.split()}


def local_code(node: Node) -> LocalCode:
    if operator_of(node).scan:
        return _scan
    return plain if "output" in node.attrs or "rule" in node.attrs else _LOCAL_CODE.get(node.kind, plain)
