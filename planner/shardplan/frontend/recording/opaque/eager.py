"""The last resort: a pass that computes each operator at once, on the whole batch and with whole weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from shardplan.compat import pytree
from shardplan.compat.tensors import version_of
from shardplan.errors import InputError
from shardplan.frontend.recording.handles import Meta, become
from shardplan.frontend.recording.tape import Kind, Source, run_step, tensors_in
from shardplan.frontend.tracebacks import model_line

if TYPE_CHECKING:
    from shardplan.frontend.recording.recorder import Recorder

_ON_THE_LEAF = {"grad", "grad =", "grad_fn", "is_leaf", "register_hook", "requires_grad_", "requires_grad ="}
"""These calls go to the parameter itself, and not to its whole weight."""


@dataclass(frozen=True)
class Obstacle:
    """Why a module's code cannot be part of a graph."""

    module: str
    reason: str
    line: str = ""
    inherited: bool = False
    """Whether it arose in a module that this one calls."""
    lasts: bool = True
    """Whether later calls are to take the module as opaque."""

    @property
    def cause(self) -> str:
        return f"{self.reason} ({self.line})" if self.line else self.reason

    def __str__(self) -> str:
        return f"'{self.module or 'forward'}' {self.cause}"

    def in_caller(self, caller: str, failure: str) -> "Obstacle":
        """The obstacle of the module that calls this one, which could not be opaque by itself."""
        reason = f"calls '{self.module}', which {self.cause}, and {failure}"
        return Obstacle(caller, self.reason if self.inherited else reason, inherited=True)


class StoppedPass(BaseException):
    """Ends code that cannot stay on the tape. It must pass through the model's own `except Exception`."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def note_obstacle(opaque: dict[str, Obstacle], obstacle: Obstacle) -> None:
    """Makes its module opaque or, if that has not helped, the nearest one around it that is not yet."""
    module = obstacle.module
    while module and module in opaque:
        obstacle = opaque[module].in_caller(module.rpartition(".")[0], f"it {obstacle.cause}")
        module = obstacle.module
    opaque.setdefault(module, obstacle)


class Host(Protocol):
    """Whoever has the values of a recorded pass's sources."""

    def whole(self, source: Source, meta: Meta) -> Tensor:
        """Returns the source's whole tensor, with no gradient."""

    def go_eager(self, obstacle: Obstacle) -> None:
        """Raises if the pass cannot go on."""

    def weight(self, source: Source, meta: Meta) -> Tensor:
        """A whole parameter for an eager pass, tied to its gradient."""

    def origin(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that all uses of a whole weight come from, and any other tensor as it is."""

    def reads(self, tensors: Sequence[Tensor]) -> None:
        """Raises InputError if one of them is out of date."""

    def wrote(self, tensors: Sequence[Tensor]) -> None:
        """An eager pass has changed these in place. Some may be views of weights."""

    def assign(self, source: Source, meta: Meta, values: Tensor) -> None:
        """An eager pass has set a weight's `.data`."""


class Eager(dict[int, Tensor]):
    """Runs a forward pass on real tensors. As a dict, it holds the tape's values while those are computed."""

    def __init__(self, recorder: "Recorder", host: Host, half: torch.dtype | None) -> None:
        self._recorder, self._tape, self._host, self._half = recorder, recorder.tape, host, half

    def __missing__(self, value: int) -> Tensor:
        source = self._tape.sources[value]
        if source.kind is Kind.PARAMETER:
            return self._host.weight(source, self._tape.metas[value])
        self._host.reads([source.tensor])
        tensor = self.real(source.tensor).to(self._recorder.device)
        if source.kind is Kind.INPUT:
            self[value] = tensor = tensor.view_as(tensor)  # its handle takes this one over
        return tensor

    def catch_up(self) -> None:
        """Computes the tape, and turns every handle that Python holds into its tensor."""
        recorder, tape, device = self._recorder, self._tape, self._recorder.device
        alive, assigned = recorder.alive(), dict(recorder.writes.assigned)
        last = {value: place for place, step in enumerate(tape.steps) for value in step.entry.operands}
        kept = {*alive, *assigned.values()}
        with torch.autocast(device.type, enabled=False), device, torch.set_grad_enabled(recorder.trains):
            for place, (entry, numbers, sizes, call) in enumerate(tape.steps):
                values = {value: self[value] for value in entry.operands}
                if call and call.is_hook:
                    values[entry.operands[0]].register_hook(recorder.for_backward(recorder, call.owner[0]))
                    continue
                with torch.set_grad_enabled(recorder.trains and entry.mode.grad):
                    run = call and partial(call.results, profile=entry.template)
                    run_step(entry, values, sizes, numbers, device, run)
                self._host.wrote([values[value] for value in entry.writes])
                self.update({value: values[value] for value in entry.results if value not in tape.sources})
                for value in entry.operands:
                    if last[value] == place and value not in kept:
                        self.pop(value, None)
            recorder.writes.assigned.clear()
            for source, value in assigned.items():
                self.call(Tensor.data.__set__, "data =", (tape.sources[source].tensor, self[value]), {})  # type: ignore[attr-defined]
            taken = {id(source.tensor) for source in tape.sources.values()}
            tensors = {value: self[value] for value in alive}
            for value, tensor in tensors.items():
                is_free = tensor.requires_grad and id(tensor) not in taken  # autograd may hold any other
                tensors[value] = tensor if is_free else tensor.view_as(tensor)
                taken.add(id(tensor))
        self.clear()
        for value, handle in alive.items():
            become(handle, tensors[value])

    def call(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_parameter = bool(args) and self._recorder.kind_of(args[0]) is Kind.PARAMETER
        if self._recorder.in_backward and name in ("grad", "grad =") and isinstance(args[0], Tensor):
            is_copy = self._host.origin(args[0]) is not args[0]
            if is_copy or (is_parameter and name == "grad ="):
                raise InputError(
                    f"A custom backward uses a parameter's .grad ({model_line()}). Return the gradient instead."
                )
        if is_parameter and name in _ON_THE_LEAF:
            return function(*args, **kwargs)
        if is_parameter and name == "data =":
            value = self._recorder.source_of(args[0])
            return self._host.assign(self._tape.sources[value], self._tape.metas[value], self.real(args[1]))
        given = tensors_in([*args, *kwargs.values()])
        self._host.reads(given)
        sharded = [t for t in given if isinstance(t, DTensor) and not self._recorder.kind_of(t)]
        if sharded and len(sharded) == len(given):  # gradients, say, to which a write must get through
            return function(*args, **kwargs)
        args, kwargs = pytree.tree_map_only(Tensor, self.real, (args, kwargs))
        real = tensors_in([*args, *kwargs.values()])
        if function is torch.autograd.grad:
            args = args[0], pytree.tree_map_only(Tensor, self._host.origin, args[1]), *args[2:]
        elif function is Tensor.register_hook:
            args = args[0], self._recorder.for_backward(self._recorder, args[1])
        elif name == "backward":
            kwargs["inputs"] = pytree.tree_map_only(Tensor, self._host.origin, kwargs.get("inputs"))
        tensors = [tensor for tensor in real if not tensor.is_inference()]
        versions = [version_of(tensor) for tensor in tensors]
        try:
            result = function(*args, **kwargs)
        except RuntimeError:
            if not self._half or len({t.dtype for t in tensors if t.is_floating_point()}) < 2:
                raise
            with torch.autocast(self._recorder.device.type, self._half):  # as `infer` does
                result = function(*args, **kwargs)
        written = [t for t, version in zip(tensors, versions, strict=True) if version_of(t) != version]
        self._host.wrote(written)
        for original, tensor in zip(given, real, strict=False):
            if any(original is t for t in sharded) and any(tensor is t for t in written):
                mesh, placements = original.device_mesh, original.placements  # type: ignore[attr-defined]
                original.copy_(distribute_tensor(tensor, mesh, placements, src_data_rank=None))
        originals = (original for original, tensor in zip(given, real, strict=False) if tensor is result)
        return next(originals, result) if written else result

    def real(self, tensor: Tensor) -> Tensor:
        if self._recorder.kind_of(tensor) is Kind.PARAMETER:
            value = self._recorder.source_of(tensor)
            meta = self._tape.metas[value]._replace(requires_grad=tensor.requires_grad)
            return self._host.weight(self._tape.sources[value], meta)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
