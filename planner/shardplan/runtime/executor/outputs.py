"""What a parallelized model returns: tensors that act as whole ones on every rank, and carry their gradients."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat import pytree
from shardplan.compat.autograd import is_plain_backward
from shardplan.compat.tensors import make_wrapper_subclass, version_of, without_subclass_functions
from shardplan.errors import InputError
from shardplan.resharding import Layout, PathTable
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.edges import Reshard, apply
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.dtensors import own_slice
from shardplan.runtime.kernels.deferred import Deferred, with_values

_WATCH_GRADIENT = (Tensor.register_hook, Tensor.retain_grad)
_ASK_FOR_A_GRADIENT = (*_WATCH_GRADIENT, Tensor.backward, torch.autograd.grad, torch.autograd.backward)


@dataclass(frozen=True)
class LocalOutput:
    """One output of a forward pass, as this rank has it."""

    local: Tensor
    """On a stage that does not make it, a placeholder of that shape."""
    shape: tuple[int, ...]
    layout: Layout
    gradient_layout: Layout
    paths: PathTable
    groups: Groups
    stage: int | None
    """The stage that has the output, or None if all do."""
    backward_reads: Callable[[], Set[str]]
    """The nodes whose values a backward from it needs."""

    def gather(self) -> Tensor:
        """A collective: returns the whole output, outside autograd."""
        whole, groups = Layout.replicated(len(self.shape)), self.groups
        if self.stage not in (None, groups.stage):
            return groups.from_stage(self.local.new_empty(self.shape), self.stage)
        steps = self.paths.steps(self.layout, whole)
        value = run_steps(with_values(self.local).detach(), self.shape, self.layout, steps, groups)
        return value if self.stage is None else groups.from_stage(value.contiguous(), self.stage)

    def scatter(self, gradient: Tensor) -> Tensor:
        """Returns this rank's shard of the gradient. Every rank has the same whole one, so nothing is sent."""
        whole = Layout.replicated(len(self.shape))
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        steps = self.paths.steps(whole, self.gradient_layout)
        return run_steps(gradient, self.shape, whole, steps, self.groups)


class Whole(Tensor):
    """A plain tensor that also has a DTensor's `full_tensor` and `to_local`."""

    is_read_inside = False
    """Whether the model computed other outputs from it. Their gradients do not pass through this object."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ASK_FOR_A_GRADIENT:
            asked = args[:1] if function in _WATCH_GRADIENT else kwargs.get("inputs") or args[1:2]
            if any(isinstance(t, Whole) and t.is_read_inside for t in pytree.tree_leaves(asked)):
                raise InputError(
                    f"After the call, {function.__name__} cannot see the whole gradient of a tensor that the model "
                    "also reads itself. Call register_hook on it in forward, or in a module's forward hook."
                )
        with without_subclass_functions():
            return function(*args, **kwargs)

    def full_tensor(self) -> Tensor:
        return self.view_as(self)

    to_local = full_tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


def as_whole(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and tensor.dim():
        tensor.__class__ = Whole
    return tensor


def mark_read_inside(tensor: Tensor) -> None:
    if type(tensor) is Tensor:
        tensor.__class__ = Whole
    vars(tensor)["is_read_inside"] = True


class Output(Whole):
    """An output that is gathered when it is first used, so all ranks must use it. Results from it are plain."""

    _result: LocalOutput
    _whole: Tensor | None

    def gathered(self) -> Tensor:
        if self._whole is None:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                whole = self._result.gather().contiguous().detach()
                is_shared = whole.untyped_storage() is self._result.local.untyped_storage()
                self._whole = whole.clone() if is_shared else whole  # backward may read the other
        return self._whole

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(Output, Output.gathered, (args, kwargs or {}))
        return function(*args, **kwargs)

    def to_local(self) -> Tensor:
        """Returns this rank's shard."""
        result, groups = self._result, self._result.groups
        is_written = not self.is_inference() and version_of(self)
        if (
            result.stage is not None
            or result.layout.pending
            or is_written
            or isinstance(result.local, Deferred)
        ):
            return own_slice(self, result.layout, groups)
        back = result.paths.steps(result.layout, result.gradient_layout)
        return Reshard(result.shape, result.layout, (), result.layout, back, groups).cross(result.local)

    def tolist(self) -> Any:
        return self.gathered().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def data_ptr(self) -> int:
        return self.gathered().data_ptr()


class _GatherOutput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, guard: Tensor | None, result: LocalOutput, lazy: bool) -> Tensor:
        context.scatter = replace(result, local=local.new_empty(0)).scatter
        if not lazy:
            return result.gather().clone()
        output: Output = make_wrapper_subclass(Output, result.shape, dtype=local.dtype, device=local.device)
        output._result, output._whole = result, None
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.scatter(gradient), None, None, None


def whole_tensor(result: LocalOutput, guard: Tensor | None, *, lazy: bool) -> Tensor:
    """Returns the result tied to autograd: gathered now or, if `lazy`, as an Output."""
    guard = guard if result.local.requires_grad else None
    tensor: Tensor = apply(_GatherOutput, result.local, guard, result, lazy)
    return tensor


class _Guard(torch.autograd.Function):
    """A node that autograd reaches whenever a parameter's gradient is asked for, however that is done."""

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        context.count = len(parameters)
        return torch.empty(0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        refuse_partial_backward()
        return (None,) * context.count  # type: ignore[no-any-return]


def guard_of(parameters: Sequence[Tensor]) -> Tensor | None:
    return apply(_Guard, *parameters) if torch.is_grad_enabled() else None


def refuse_partial_backward() -> None:
    if not is_plain_backward():
        raise InputError(
            "A parallelized model's parameters get their gradients from a plain backward(), not from "
            "torch.autograd.grad or backward(inputs=...). Freeze those that should get none."
        )
    if torch.is_grad_enabled():
        raise InputError("A parallelized model has no second derivatives, so create_graph must be False.")
