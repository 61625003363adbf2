"""A head and its cross-entropy as one kernel, which holds the logits of one chunk of tokens at a time.

Forward also computes the gradients, so that no product runs twice, and backward only scales them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.compat.autograd import keeps_graph
from shardplan.compat.dispatch import FakeTensor
from shardplan.graph.ops.operators import operator_of
from shardplan.runtime.comm.edges import all_reduce, apply
from shardplan.runtime.ops.interpreter import run_operator, torch_dtype
from shardplan.runtime.ops.local_code import counted_labels
from shardplan.runtime.ops.local_operator import LocalOperator

Gradients = list[Tensor | None]
"""Of the head's input, weight and bias."""


@dataclass(frozen=True)
class _LossSpec:
    """The loss is that of `outer * tanh(inner * logits)` if there is an `outer`, and else of `inner * logits`."""

    work: LocalOperator
    rows: Sequence[int]
    """Of each chunk."""
    inner: float
    outer: float | None


def summed_loss(
    between: Sequence[LocalOperator],
    loss: LocalOperator,
    head: Sequence[Any],
    labels: Tensor,
    rows: Sequence[int],
) -> Tensor:
    """The sum of this rank's tokens' losses. `head` has the layer's operands, and `between` leads to the loss."""
    given, weight, bias = head[0], head[1], head[2] if len(head) > 2 else None
    scales, dtype = [1.0], str(given.dtype).removeprefix("torch.")
    for work in between:
        kind, attrs = work.node.kind, work.call.attrs
        if kind in ("mul", "div"):
            scales[-1] *= attrs["other"] if kind == "mul" else 1 / attrs["other"]
        elif kind == "tanh":
            scales.append(1.0)
        elif operator_of(work.node).kernel == "view":
            # It only rearranges tokens, so it acts on the head's input, whose features stand for the classes.
            call = replace(work.call, shape=(*work.call.shape[:-1], weight.shape[1]), dtype=dtype)
            given = run_operator(work.node, call, [given], work.device)
    given = given.movedim(1, -1).reshape(labels.numel(), weight.shape[1])
    spec = _LossSpec(loss, rows, scales[0], scales[1] if len(scales) > 1 else None)
    total: Tensor = apply(_ChunkedLoss, spec, torch.is_grad_enabled(), labels.flatten(), given, weight, bias)
    return total


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, spec: _LossSpec, training: bool, labels: Tensor, *head: Any) -> Tensor:
        needs = [training and need for need in context.needs_input_grad[3:]]
        counted = counted_labels(spec.work, labels)
        if _suits_torch(spec, *head):
            total, gradients = _by_torch(spec, labels, head, needs)
        else:
            total, gradients = _by_chunks(spec, labels, counted, head, needs)
        context.set_materialize_grads(False)
        context.save_for_backward(counted.any(), *gradients)
        return total.to(torch_dtype(spec.work.call.dtype))

    @staticmethod
    def backward(context: Any, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        if scale is None:
            return (None,) * 6
        has_labels, *gradients = context.saved_tensors
        scale = scale.masked_fill(~has_labels, 0)  # a mean over no labels is NaN, but its gradients are 0
        multiply = torch.mul if keeps_graph() else Tensor.mul_
        return None, None, None, *(None if each is None else multiply(each, scale) for each in gradients)


def _suits_torch(spec: _LossSpec, given: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """torch's kernel needs all classes and unscaled logits.

    It multiplies one logit of each ignored token by 0, which gives NaN if a bias of -inf forbids that class.
    In half precision its buffers depend on the device: on the CPU they include float32 copies of the weight.
    On fake tensors it hides its chunk of logits, which a dry run must count.
    """
    is_plain = not spec.work.axes_of("v") and spec.inner == 1 and spec.outer is None and bias is None
    return is_plain and weight.itemsize >= 4 and bool(given.numel()) and not isinstance(given, FakeTensor)


def _by_torch(
    spec: _LossSpec, labels: Tensor, head: Sequence[Any], needs: Sequence[bool]
) -> tuple[Tensor, Gradients]:
    leaves: list[Any] = [
        t if t is None else t.detach().requires_grad_(need) for t, need in zip(head, needs, strict=True)
    ]
    with torch.set_grad_enabled(any(needs)):
        total = functional.linear_cross_entropy(
            leaves[0],
            leaves[1],
            labels,
            reduction="sum",
            ignore_index=spec.work.call.attrs.get("ignore_index", -100),
            options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=spec.rows[0], acc_policy="compact"),
        )
    wanted = [leaf for leaf, need in zip(leaves, needs, strict=True) if need]
    found = iter(torch.autograd.grad(total, wanted) if wanted else ())
    return total.detach(), [next(found) if need else None for need in needs]


def _by_chunks(
    spec: _LossSpec, labels: Tensor, counted: Tensor, head: Sequence[Any], needs: Sequence[bool]
) -> tuple[Tensor, Gradients]:
    given, weight, bias = head
    wide = torch.promote_types(weight.dtype, torch.float32)
    logits = given.new_empty(spec.rows[0], len(weight))
    scores = logits if logits.dtype == wide else torch.empty_like(logits, dtype=wide)
    slopes = None if spec.outer is None else torch.empty_like(scores)
    of_given = given.new_empty(given.shape) if needs[0] else None
    of_weight = weight.new_empty(weight.shape) if needs[1] else None
    of_bias = bias.new_zeros(bias.shape) if needs[2] else None
    places, total = labels - spec.work.start(0, 1), given.new_zeros((), dtype=wide)
    for number, (end, size) in enumerate(zip(accumulate(spec.rows), spec.rows, strict=True)):
        part, chunk = slice(end - size, end), logits[:size]
        torch.mm(given[part], weight.t(), out=chunk)
        if bias is not None:
            chunk.add_(bias)
        buffers = chunk, scores[:size], None if slopes is None else slopes[:size]
        total += _chunk_loss(spec, *buffers, places[part, None], counted[part, None], any(needs))
        if of_given is not None:
            torch.mm(chunk, weight, out=of_given[part])
        if of_weight is not None:
            of_weight.addmm_(chunk.t(), given[part], beta=min(number, 1))
        if of_bias is not None:
            of_bias += chunk.sum(0)
    return total, [of_given, of_weight, of_bias]


def _chunk_loss(
    spec: _LossSpec,
    logits: Tensor,
    scores: Tensor,
    slopes: Tensor | None,
    places: Tensor,
    counted: Tensor,
    differentiates: bool,
) -> Tensor:
    """Sums one chunk's losses, and writes their gradient over the logits. Ranks share three numbers a token."""
    work, classes, source = spec.work, logits.shape[1], logits
    if spec.inner != 1 or slopes is not None:
        source = scores.copy_(logits).mul_(spec.inner)
    if slopes is not None and spec.outer is not None:
        torch.addcmul(scores.new_ones(()), scores.tanh_(), scores, value=-1, out=slopes)
        scores.mul_(spec.outer)
    here, axes = counted & (places >= 0) & (places < classes), work.axes_of("v")
    places = places * here
    largest = (source.amax(1, keepdim=True) if classes else source.new_full(here.shape, -math.inf)).to(scores)
    largest = all_reduce(largest, "max", axes, work.groups) if axes else largest
    torch.sub(source, largest, out=scores)
    picked = (scores.gather(1, places) if classes else largest).masked_fill(~here, 0)
    both = torch.stack([scores.exp_().sum(1, keepdim=True), picked])
    sums, picked = all_reduce(both, "sum", axes, work.groups) if axes else both
    if differentiates and classes:
        scores.scatter_add_(1, places, -sums * here)
        if slopes is not None:
            scores.mul_(slopes)
        torch.mul(
            scores, counted / sums * (spec.inner * (1 if spec.outer is None else spec.outer)), out=logits
        )
    losses: Tensor = (sums.log() - picked).masked_fill(~counted, 0)
    return losses.sum()
