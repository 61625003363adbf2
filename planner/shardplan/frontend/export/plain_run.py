"""Runs a model once with no tracer, to tell a fault of its own from code that only a trace cannot follow."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplan.compat import pytree
from shardplan.compat.dispatch import FakeTensorMode, without_dispatch_modes
from shardplan.compat.modules import tensor_tables
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.refusal import CannotRunError
from shardplan.frontend.silence import quiet
from shardplan.frontend.token_loops import StoppingLoops, TokenLoopError
from shardplan.frontend.tracebacks import describe_failure, innermost_module

MAX_CALLS = 20_000
"""Enough for a hundred layers. A loop over tokens would take minutes."""


class _Confirming(TorchFunctionMode):
    """Notes whether a call's error says nothing of the model, since real tensors of those shapes meet none.

    It stops a run with plain exceptions only: after others, a checkpoint's hooks would stay on the thread.
    """

    calls, is_undecided = 0, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        if (
            self.calls >= MAX_CALLS and args and isinstance(args[0], Tensor)
        ):  # never a call that restores a mode
            self.is_undecided = True
            raise TimeoutError
        try:
            return function(*args, **(kwargs or {}))
        except Exception as error:  # any call may raise anything
            if type(error).__module__ == "builtins" and not isinstance(error, NotImplementedError):
                with without_dispatch_modes():
                    args, kwargs = pytree.tree_map_only(Tensor, _blank, (args, kwargs or {}))
                    function(*args, **kwargs)
            self.is_undecided = True
            raise


def _blank(fake: Tensor) -> Tensor:
    """Floats stay unwritten, so that a large tensor takes no memory."""
    real = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="cpu")
    return real if real.is_floating_point() else real.fill_(0)


def check_runs(model: torch.nn.Module, arguments: Arguments) -> None:
    """Raises if the model's code fails on these inputs before it needs any values. That takes seconds at any size."""
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        return
    with quiet(), without_weights(model) as mode, mode:
        given, confirming = arguments.tensors.items(), _Confirming()
        args, kwargs = arguments.filled({path: torch.empty(t.shape, dtype=t.dtype) for path, t in given})
        try:
            with contextlib.suppress(TokenLoopError), confirming, StoppingLoops():
                model(*args, **kwargs)
        except Exception as error:  # the model's own code can raise anything
            # A compiled kernel, which no function mode sees, complains of fake tensors.
            if not confirming.is_undecided and "fake" not in str(error).lower():
                module = innermost_module(model, error)
                raise CannotRunError(
                    f"Cannot run {type(model).__name__}{f', in {module!r}' * bool(module)}: {describe_failure(error)}\n"
                    "It fails so in plain PyTorch on the CPU. Check that line, the model's sizes and its inputs."
                ) from error


@contextlib.contextmanager
def without_weights(model: torch.nn.Module) -> Iterator[FakeTensorMode]:
    """Puts fake CPU tensors in for the weights. On the meta device, constants made in forward lose their values."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins: dict[int, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for table in tensor_tables(module):
                real = {name: tensor for name, tensor in table.items() if tensor is not None}
                for tensor in real.values():
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                        if isinstance(tensor, torch.nn.Parameter):
                            fake = torch.nn.Parameter(fake, tensor.requires_grad)
                    stand_ins.setdefault(id(tensor), fake)
                stack.enter_context(patch.dict(table))  # forward may also fill one that is None, or add one
                table.update({name: stand_ins[id(tensor)] for name, tensor in real.items()})
        yield mode
