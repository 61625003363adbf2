"""Where torch's optimizers, clipping and loss scaling have no hook. Each change here lasts."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import utils
from torch.optim import optimizer

from shardplan.compat.patches import VersionError, original

LIST_OPERATOR_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")
"""These operators take lists of tensors, and work on them member by member."""
FUSED_ADAM_STEPS = (torch.ops.aten._fused_adamw_.default, torch.ops.aten._fused_adam_.default)
"""They take lists of tensors that are alike member by member, and then a list of step counts."""
LIST_REDUCTIONS = ("_foreach_norm", "_foreach_max")


def allow_foreach(*kinds: type) -> None:
    """Lets optimizers choose their kernels on lists for parameters of these classes."""
    original(optimizer, "_foreach_supported_types").extend(kinds)


@cache
def wrap_total_norm(wrapper: Callable[..., Tensor]) -> None:
    """Makes `get_total_norm`, also inside `clip_grad_norm_`, call `wrapper` with torch's function and its arguments."""
    function = original(utils, "get_total_norm", parameters="tensors norm_type error_if_nonfinite foreach")
    clip = unwrap(original(utils, "clip_grad_norm_", parameters="parameters"))
    if function.__code__.co_freevars != ("func",) or clip.__globals__.get("_get_total_norm") is not function:
        raise VersionError(utils, "get_total_norm", "is not the wrapper that clip_grad_norm_ calls")
    # Every name for the function, also one imported long ago, calls what this cell holds.
    (cell,) = function.__closure__
    cell.cell_contents = partial(wrapper, cell.cell_contents)


def parameters_being_clipped() -> Iterable[Tensor]:
    """Called by that wrapper itself: returns what `clip_grad_norm_` was given, or nothing for another caller."""
    parameters: Iterable[Tensor] = sys._getframe(3).f_locals.get("parameters", ())
    return parameters


@cache
def wrap_unscale(wrapper: Callable[[Any, dict[Any, Tensor]], dict[Any, Tensor]]) -> None:
    """Passes the infinities that a GradScaler finds, a flag for each device, through `wrapper(optimizer, flags)`."""
    unscale = original(GradScaler, "_unscale_grads_", parameters="self optimizer")

    def wrapped(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> dict[Any, Tensor]:
        return wrapper(optimizer, unscale(self, optimizer, *args, **kwargs))

    GradScaler._unscale_grads_ = wrapped  # type: ignore[method-assign]
