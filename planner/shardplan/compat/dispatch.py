"""torch's dispatcher: its modes, fake tensors, and the schemas of operators."""

from typing import Any

import torch
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

without_dispatch_modes = _disable_current_modes
in_functorch_transform = torch._C._are_functorch_transforms_active
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""`operator.redispatch` with these keys runs the operator's own CPU kernel."""


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def name_of(operator: OpOverload) -> str:
    """Returns `add_` for `aten.add_.Tensor`."""
    return operator._opname


def named_arguments(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns a call's arguments by their names in the operator's schema."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})
