"""Whole values for a recorded call: of what its Python reads, and of the weights if it goes on eagerly."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.errors import InputError
from shardplan.frontend.recording.handles import Meta
from shardplan.frontend.recording.interception import has_users_saved_tensor_hooks
from shardplan.frontend.recording.opaque.eager import Obstacle
from shardplan.frontend.recording.tape import Kind, Source
from shardplan.runtime.comm.edges import apply, through_own_node
from shardplan.runtime.executor.outputs import refuse_partial_backward
from shardplan.runtime.module.in_step import Point, meet
from shardplan.runtime.parameters.shards import Shards


class WholeWeights:
    """The recorder's host for one call. As under FSDP, a weight is gathered for each use, and again for backward.

    Every rank computes the whole batch, so each cuts its shard out of the gradient that it has.
    """

    def __init__(self, shards: Shards, stack: ExitStack, *, fits_eagerly: bool) -> None:
        """`stack` is closed when the forward pass ends."""
        self._shards, self._stack, self._fits_eagerly = shards, stack, fits_eagerly
        self.obstacle: Obstacle | None = None
        self.reads_inputs = self.has_met = False
        self._tokens: dict[str, Tensor] = {}
        self._gathered: dict[int, Tensor] = {}
        self._names: weakref.WeakKeyDictionary[Any, tuple[str, Meta]] = weakref.WeakKeyDictionary()
        self._memory: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The storage of each gathered weight that Python still has a view of."""
        self._weights = WeakIdKeyDictionary()
        """The tensors that stand for weights themselves, and not for views."""
        self._replaced: dict[str, list[Tensor]] = {}
        """For each weight, what its saved views share: its old values, once its `.data` is set."""

    def _meet(self, name: str) -> None:
        meet(Point.GATHERING, zlib.crc32(name.encode()), self._shards.device, f"reads '{name}'")

    def whole(self, source: Source, meta: Meta) -> Tensor:
        self.reads_inputs |= source.kind is Kind.INPUT
        tensor = source.tensor
        if source.kind is not Kind.PARAMETER and not isinstance(tensor, DTensor):
            return tensor.detach().to(self._shards.device)
        if source.kind is Kind.PARAMETER:
            self._meet(source.name)
            return self._shards.gather(source.name, meta.dtype)
        if id(tensor) not in self._gathered:
            self._meet(source.name)
            self._gathered[id(tensor)] = tensor.detach().full_tensor()  # type: ignore[attr-defined]
        return self._gathered[id(tensor)]

    def go_eager(self, obstacle: Obstacle) -> None:
        if not self.has_met:
            meet(Point.EAGER, 0, self._shards.device, "goes on eagerly")
        self.has_met = True
        if not self._fits_eagerly:
            raise InputError(
                f"{obstacle}, so this call would compute the whole batch on every rank, which does not fit. "
                "Capture the model as it is now and plan it again, so that the smallest module around that is opaque."
            )
        self.obstacle = obstacle
        if not has_users_saved_tensor_hooks():
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda make: make())
            self._stack.enter_context(hooks)

    def weight(self, source: Source, meta: Meta) -> Tensor:
        name = source.name
        self._meet(name)
        copy: Any = self._gather(name, meta)
        if meta.requires_grad and torch.is_grad_enabled():
            if name not in self._tokens:
                deliver = partial(self._shards.deliver_whole, name)
                self._tokens[name] = apply(_Deliver, source.tensor, copy, deliver)
            copy = through_own_node(self._tokens[name], copy)
            copy.grad_fn.weight_token = self._tokens[name]
        self._weights[copy] = None
        return cast(Tensor, copy)

    def _gather(self, name: str, meta: Meta) -> Tensor:
        """Gathers a weight into the memory that its live views share. Every rank gathers, whichever it holds."""
        copy = self._shards.gather(name, meta.dtype)
        if (memory := self._memory.get(name)) is not None:
            return copy.new_empty(0).set_(memory, 0, copy.shape, copy.stride()).copy_(copy)
        self._memory[name], self._names[copy.untyped_storage()] = copy.untyped_storage(), (name, meta)
        return copy

    def assign(self, source: Source, meta: Meta, values: Tensor) -> None:
        """Sets a weight's `.data`. Earlier views keep the old memory, and are no longer the weight's."""
        if values.shape != meta.shape:
            raise InputError(f"forward changes the shape of '{source.name}'. Do that before parallelize.")
        self._meet(source.name)
        old = self._gather(source.name, meta)
        if not values.is_set_to(old):
            del self._memory[source.name], self._names[old.untyped_storage()]
            self._replaced.pop(source.name, []).append(old)
            self._shards.write(source.name, values.detach().to(old))

    def reads(self, tensors: Sequence[Tensor]) -> None:
        self._shards.old_views.refuse(tensors)

    def leave_views(self) -> None:
        """Notes the views of weights that Python still holds when an eager call returns."""
        for name, memory in list(self._memory.items()):
            self._shards.old_views.add(name, memory)
        self._memory.clear()

    def origin(self, tensor: Tensor) -> Tensor:
        token: Tensor = getattr(tensor.grad_fn, "weight_token", tensor)
        return token

    def wrote(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is Tensor and (found := self._names.get(tensor.untyped_storage())):
                name, meta = found
                self._shards.write(name, tensor.detach().as_strided(meta.shape, meta.stride, 0))

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if not is_plain or not (found := self._names.get(tensor.untyped_storage())):
            kept = tensor.detach() if tensor.requires_grad else tensor  # a buffer follows its `.data`
            return lambda: kept
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        old = [] if tensor in self._weights else self._replaced.setdefault(found[0], [])
        return lambda: (old[0] if old else self._gather(*found)).as_strided(*view)


class _Deliver(torch.autograd.Function):
    """Sums the gradients of all uses of a weight, and delivers the sum to its shard."""

    @staticmethod
    def forward(context: Any, parameter: Tensor, copy: Tensor, deliver: Callable[[Tensor], None]) -> Tensor:
        context.deliver = deliver
        context.set_materialize_grads(False)
        return copy.new_empty(()).expand(copy.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        refuse_partial_backward()
        if gradient is not None:
            context.deliver(gradient)
        return None, None, None
