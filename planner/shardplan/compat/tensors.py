"""What torch knows of a tensor and does not publish."""

from typing import Any

import torch
from torch import Tensor

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it sends operators straight to `__torch_dispatch__`."""
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
"""From a subclass, a shape and optionally strides, a tensor that has no memory of its own."""
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
assert_async = torch._assert_async
multiply_all = torch._foreach_mul_


def storage_id(tensor: Tensor) -> int:
    """Identifies the tensor's storage while it lives. Unlike its address, this works on fake and empty ones."""
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place to the tensor and its views. Raises for a tensor made in inference mode."""
    return tensor._version


def gradient_hooks(parameter: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the live tables of `register_hook` and `register_post_accumulate_grad_hook`, or empty ones."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def rebind_gradient_hooks(parameter: Tensor) -> None:
    """Hands the tables to autograd again, which forgets them when the tensor's contents are swapped."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if table := getattr(parameter, name):
            setattr(parameter, name, table)
