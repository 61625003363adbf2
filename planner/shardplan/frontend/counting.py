"""Counts the arithmetic of code that the operator table has no row for, by running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardplan.compat import pytree
from shardplan.compat.dispatch import (
    CDIST,
    CPU_KERNELS,
    GROUPED_MM,
    TRILINEAR,
    TorchDispatchMode,
    detect_fake_mode,
    schema_of,
)

aten = torch.ops.aten
_MULTIPLY_ADDS: dict[Any, Callable[..., Any]] = {
    aten.mkldnn_rnn_layer: lambda _, x, w, u, *rest: x.numel() // x.shape[-1] * (w.numel() + u.numel()),
    GROUPED_MM: lambda result, x, *rest: result.numel() * x.shape[-1],
    CDIST: lambda result, x, *rest: result.numel() * x.shape[-1],
    TRILINEAR: lambda _, x, weight, *rest: x.shape[0] * weight.numel(),
    aten.bilinear: lambda _, x, y, weight, *rest: x.numel() // x.shape[-1] * weight.numel(),
    aten.addbmm: lambda result, _, x, *rest: x.numel() * result.shape[-1],
}
"""The multiply-adds of the products that torch's counter leaves out, from the result and the arguments."""


class Counter(TorchDispatchMode):
    """Counts FLOPs as torch's own counter does, also inside custom operators, and the bytes that operators write."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops: Any = 0
        self.written_bytes: Any = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        packet = getattr(function, "overloadpacket", None)
        if function.namespace not in ("aten", "prim", "prims") and packet not in flop_registry:
            tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
            if tensors and all(tensor.device.type == "cpu" for tensor in tensors):
                with self:
                    return function.redispatch(CPU_KERNELS, *args, **kwargs)
        result = function(*args, **kwargs)
        if packet in flop_registry:
            self.flops += flop_registry[packet](*args, **kwargs, out_val=result)
        elif "scaled_dot_product" in str(packet) and "backward" not in str(packet):
            query, key, value = args[:3]
            widths = query.shape[-1] + value.shape[-1]
            self.flops += 2 * query.numel() // query.shape[-1] * key.shape[-2] * widths
        elif packet in _MULTIPLY_ADDS:
            self.flops += 2 * _MULTIPLY_ADDS[packet](result, *args)
        if not function.is_view:
            made = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
            self.written_bytes += sum(tensor.numel() * tensor.itemsize for tensor in made)
        return result


def operator_flops(target: Any, args: Any, kwargs: Any) -> Any:
    """Counts one operator's FLOPs on fake tensors, perhaps symbolically. Returns 0 if its kernel needs values."""
    mode = detect_fake_mode(pytree.tree_leaves((args, kwargs)))
    if mode is None or schema_of(target).is_mutable:
        return 0
    try:
        with mode, mode.shape_env.suppress_guards(), torch.no_grad(), Counter() as counter:  # type: ignore[union-attr]
            target(*args, **kwargs)
    except Exception:  # a kernel may do anything; its cost is then estimated from its shapes
        return 0
    return counter.flops
