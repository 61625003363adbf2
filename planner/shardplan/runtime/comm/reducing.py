"""The four reductions on local tensors, and their identities."""

import math

import torch
from torch import Tensor

from shardplan.errors import InputError


def identity(kind: str, dtype: torch.dtype) -> float | int | bool:
    """The value that changes nothing, to pad a partial tensor or to stand for an empty shard."""
    if kind == "sum":
        return -0.0 if dtype.is_floating_point else 0  # -0.0 + 0.0 is 0.0, so only -0.0 keeps every sign.
    if kind == "prod":
        return 1
    if dtype.is_complex:
        raise InputError(f"Complex numbers have no {kind}. Take their absolute value or real part first.")
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point:
        return math.inf if kind == "min" else -math.inf
    return torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min


def reduce_local(kind: str, tensor: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Reduce `dims` to size 1, in `dtype`. NaN wins, as in torch; an empty dimension gives the identity."""
    if not dims:
        return tensor.to(dtype)
    if kind == "sum":
        return tensor.sum(dims, keepdim=True, dtype=dtype)
    if kind == "prod":
        for dim in dims:
            tensor = tensor.prod(dim, keepdim=True, dtype=dtype)
        return tensor
    tensor = tensor.to(dtype)
    if any(tensor.shape[dim] == 0 for dim in dims):
        # Adding to the empty sum keeps this rank in the autograd graph, as the others are.
        return tensor.sum(dims, keepdim=True, dtype=dtype) + tensor.new_full((), identity(kind, dtype))
    return tensor.amax(dims, keepdim=True) if kind == "max" else tensor.amin(dims, keepdim=True)
