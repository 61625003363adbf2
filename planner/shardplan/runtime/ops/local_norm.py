"""Batch norm with the statistics of the whole batch, and an RMS norm that saves what a GPU's kernel does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.runtime.comm.edges import all_reduce, apply
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_operator import ROW_PIECES, LocalOperator


def batch_norm(
    work: LocalOperator,
    values: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> Tensor:
    attrs, count = work.call.attrs, math.prod(work.whole.shape) // work.whole.shape[1]
    if attrs["training"]:
        wide = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        own = max(math.prod(values.shape[:1] + values.shape[2:]), 1)
        centre = wide.sum(_others(values)) / own
        spread = (wide - _by_channel(centre, values)).square().sum(_others(values))
        # Squares are summed about the rank's own mean, and joined in float64, so nothing cancels.
        sums = torch.stack([centre.double() * own, spread.double() + centre.double().square() * own])
        mean, squares = _over_ranks(work, sums) / count
        variance = (squares - mean.square()).clamp_min(0)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), attrs["momentum"])
            running_var.lerp_((variance * count / max(count - 1, 1)).to(running_var.dtype), attrs["momentum"])
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean.double(), running_var.double()
    scale = (variance + attrs["eps"]).rsqrt()
    result: Tensor = apply(_Normalise, work, count, values, weight, bias, mean.clone(), scale)
    return result


def _others(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _by_channel(numbers: Tensor, values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    return numbers.view(len(numbers), *[1] * (values.dim() - 2)).to(wide)


def _over_ranks(work: LocalOperator, sums: Tensor) -> Tensor:
    axes = work.axes_of(*work.factoring.sizes)
    return all_reduce(sums, "sum", axes, work.groups) if axes else sums


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: LocalOperator, count: int, *operands: Any) -> Any:
        values, weight, bias, mean, scale = operands
        context.save_for_backward(values, weight, mean, scale)
        context.work, context.count = work, count
        factor = _by_channel(scale if weight is None else scale * weight, values)
        result = (values - _by_channel(mean, values)).mul_(factor)
        return (result if bias is None else result.add_(_by_channel(bias, values))).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, mean, scale = context.saved_tensors
        normal = (values - _by_channel(mean, values)).mul_(_by_channel(scale, values))
        dims = _others(values)
        sums = torch.stack([gradient.sum(dims, dtype=normal.dtype), (gradient * normal).sum(dims)])
        result = gradient
        if context.work.call.attrs["training"]:  # the statistics depend on the values too
            means = _over_ranks(context.work, sums.double()) / context.count
            result = normal.mul_(-_by_channel(means[1], values)).add_(gradient)
            result.sub_(_by_channel(means[0], values))
        result = result * _by_channel(scale if weight is None else scale * weight, values)
        wanted = zip((result, sums[1], sums[0]), context.needs_input_grad[2:], strict=False)
        return None, None, *(part.to(values.dtype) if needed else None for part, needed in wanted), None, None


def rms_norm(work: LocalOperator, values: Tensor, weight: Tensor | None = None) -> Tensor:
    """Off CUDA, torch's is several operators, which also save the normalised values, in float32."""
    dims, eps = len(work.call.attrs["normalized_shape"]), work.call.attrs.get("eps")
    wide = torch.promote_types(values.dtype, torch.float32)
    scale = values.new_ones(values.shape[-dims:]) if weight is None else weight
    result: Tensor = apply(_RmsNorm, values, scale, torch.finfo(wide).eps if eps is None else eps)
    return result.to(torch_dtype(work.call.dtype))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        dims, wide = list(range(-weight.dim(), 0)), torch.promote_types(values.dtype, torch.float32)
        lengths = torch.linalg.vector_norm(values, dim=dims, keepdim=True, dtype=wide)
        scale = lengths.square_().div_(weight.numel()).add_(eps).rsqrt_()
        context.set_materialize_grads(False)
        context.save_for_backward(values, weight, scale)
        return torch.mul(values, scale, out=values.new_empty(values.shape)).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        values, weight, scale = context.saved_tensors
        wanted, wide = context.needs_input_grad[:2], weight.flatten().to(scale.dtype)
        rows = values.reshape(-1, len(wide))
        operands = gradient.reshape(rows.shape), rows, scale.reshape(-1, 1)
        if values.dtype == scale.dtype:
            of_rows, of_weight = _rms_norm_gradients(*operands, wide, wanted)
        else:  # the CPU's kernel would sum in half precision
            of_rows, of_weight = rows.new_empty(rows.shape), torch.zeros_like(wide)
            for into, *piece in zip(*(each.chunk(ROW_PIECES) for each in (of_rows, *operands)), strict=True):
                parts = _rms_norm_gradients(piece[0].float(), piece[1].float(), piece[2], wide, wanted)
                if wanted[0]:
                    into.copy_(parts[0])
                if wanted[1]:
                    of_weight += parts[1]
        return (
            of_rows.view(values.shape) if wanted[0] else None,
            of_weight.view(weight.shape).to(weight.dtype) if wanted[1] else None,
            None,
        )


def _rms_norm_gradients(
    gradient: Tensor, rows: Tensor, scale: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """A layer norm's, about a mean of 0. That also takes off each row's mean gradient, which is put back."""
    gradient = gradient.contiguous()
    of_rows, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
        gradient, rows, weight.shape, torch.zeros_like(scale), scale, weight, None, [*wanted, False]
    )
    if wanted[0]:
        of_rows.add_((gradient @ weight).unsqueeze(1) * scale / len(weight))
    return of_rows, of_weight
