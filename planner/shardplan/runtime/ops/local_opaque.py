"""Runs an opaque call on this rank's samples, so that all ranks run the same collectives whatever it does."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.fanout import FAN_OUT
from shardplan.graph.ops import opaque_op as opaque
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.consensus import on_any_rank
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_operator import LocalOperator

Body = Callable[[list[Tensor]], list[Tensor]]
Calls = Mapping[tuple[str, int], Body]
"""What each opaque node runs, by its module and the call's number in it."""


def run_opaque(
    work: LocalOperator, operands: Sequence[Tensor], call: Body, used: Callable[[int], None]
) -> list[Tensor]:
    """Returns the call's results. `used` is told the slot of each operand that really gets a gradient."""
    given, slots = list(operands), [slot for slot, operand in enumerate(operands) if operand.requires_grad]
    is_tied = bool(slots) and torch.is_grad_enabled()
    if is_tied:
        token, *entered = apply(_Enter, lambda place: used(slots[place]), *(operands[slot] for slot in slots))
        for slot, operand in zip(slots, entered, strict=True):
            given[slot] = operand
    with torch.autocast(work.device.type, torch.bfloat16, bool(work.call.attrs.get("autocast")), False):
        results = call(given)
    return [apply(_Leave, r, token) if is_tied and r.is_floating_point() else r for r in results]


class _Enter(torch.autograd.Function):
    """Gives zeros to an operand that this rank's samples did not use."""

    @staticmethod
    def forward(context: Any, used: Callable[[int], None], *operands: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.used, context.kinds = used, [(t.shape, t.dtype, t.device) for t in operands]
        return torch.empty(0), *(operand.detach() for operand in operands)

    @staticmethod
    def backward(context: Any, token: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                context.used(place)
        pairs = zip(gradients, context.kinds, strict=True)
        return None, *(
            torch.zeros(s, dtype=t, device=d) if g is None else g.to_dense() for g, (s, t, d) in pairs
        )


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, token: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def stand_in(work: LocalOperator, operands: Sequence[Any]) -> Tensor:
    """Holds the memory that the call would, and computes nothing. It is for measuring a plan without its model."""
    result: Tensor = apply(_StandIn, work, *operands)
    return result


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: LocalOperator, *operands: Tensor) -> Tensor:
        result = torch.ones(work.call.shape, dtype=torch_dtype(work.call.dtype), device=work.device)
        stash = torch.empty(opaque.saved_bytes(work.call), dtype=torch.uint8, device=work.device)
        context.save_for_backward(*operands, stash, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(context.saved_tensors, context.needs_input_grad[1:], strict=False)
        return None, *(torch.zeros_like(operand) if needs else None for operand, needs in pairs)


def only_opaque_weights(analysis: AnalyzedGraph) -> list[str]:
    """Returns the trained parameters that nothing but opaque calls read."""
    nodes = analysis.nodes

    def is_opaque(index: int) -> bool:
        readers = (reader for reader, _ in analysis.readers[index])
        return all(is_opaque(r) if nodes[r].op == FAN_OUT else nodes[r].op == opaque.OPAQUE for r in readers)

    return [nodes[i].name for i in analysis.parameters if analysis.facts[i].needs_gradient and is_opaque(i)]


class MaybeUnused:
    """Holds such parameters' gradients back, so that one that no rank used gets None, as in plain PyTorch."""

    def __init__(
        self, names: Sequence[str], deliver: Callable[[str, Tensor], None], device: torch.device
    ) -> None:
        self._names, self._deliver, self._device = dict.fromkeys(names), deliver, device
        self._held: list[tuple[str, Tensor]] = []
        self.used: set[str] = set()

    def note(self, name: str) -> None:
        self.used.add(name)

    def deliver(self, name: str, gradient: Tensor) -> None:
        self._held.append((name, gradient)) if name in self._names else self._deliver(name, gradient)

    def release(self) -> None:
        """A collective, after backward: delivers the gradients of the parameters that some rank used."""
        if self._names:
            flags = on_any_rank([name in self.used for name in self._names], self._device)
            self.used = set(compress(self._names, flags))
        for name, gradient in self._held:
            if name in self.used:
                self._deliver(name, gradient)
        self._held, self.used = [], set()
