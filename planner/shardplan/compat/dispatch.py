"""torch's dispatcher: its modes, fake tensors, and the schemas of operators."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

without_dispatch_modes = _disable_current_modes
swap_contents = torch._C._swap_tensor_impl
"""Exchanges what two tensors hold. Unlike `torch.utils.swap_tensors`, it allows references to them."""
in_functorch_transform = torch._C._are_functorch_transforms_active
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""`operator.redispatch` with these keys runs the operator's own CPU kernel."""
GROUPED_MM = torch.ops.aten._grouped_mm
SCALED_MM = torch.ops.aten._scaled_mm.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
SPARSE_VALUES = torch.ops.aten._values.default
CDIST = torch.ops.aten._cdist_forward
TRILINEAR = torch.ops.aten._trilinear
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention
FLASH_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_backward
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention
EFFICIENT_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward
"""The fused kernels behind `scaled_dot_product_attention`, which also give each query's log-sum-exp."""
VARLEN_ATTENTION = torch.ops.aten._flash_attention_forward
VARLEN_ATTENTION_BACKWARD = torch.ops.aten._flash_attention_backward
"""The kernels behind `torch.nn.attention.varlen`, whose own backward takes no result merged from several calls."""
OPERATORS_HOME = OpOverload.__module__
"""How the `__module__` of each of `torch.ops` begins."""
BOOKKEEPING_CALLS = ("_set_grad_enabled", "_record_function_enter_new", "_record_function_exit")
"""A function mode sees calls with these names from `no_grad` and from the profiler."""
AUTOGRAD_ATTRIBUTES = ("_version", "_base")
"""A function mode sees these read, and only a real tensor has them."""
schema_of: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")
name_of: Callable[[OpOverload], str] = attrgetter("_opname")
"""Returns `add_` for `aten.add_.Tensor`."""


def named_arguments(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns a call's arguments by their names in the operator's schema."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})
