"""Ties a pipeline's outputs for one micro-batch to autograd, for as long as a backward can still start from them."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from shardplan.compat.autograd import keeps_graph
from shardplan.errors import InputError
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph, Facts
from shardplan.runtime.comm.edges import apply, through_own_node
from shardplan.runtime.executor.outputs import refuse_partial_backward
from shardplan.runtime.executor.upstream import differentiated

Backward = Callable[[Mapping[str, Tensor], set[str], bool], None]
"""Takes the outputs' gradients, the nodes that they reach, and whether another backward may follow."""


def with_backward(
    analysis: AnalyzedGraph, outputs: Mapping[str, Tensor], backward: Backward
) -> dict[str, Tensor]:
    """The same outputs, whose gradients go to `backward`."""
    state = _Differentiable(analysis, list(outputs), backward)
    joined = apply(_Join, torch.empty(0, requires_grad=True), state, *outputs.values())
    tied = {
        name: through_own_node(output, output.detach()) for name, output in zip(outputs, joined, strict=True)
    }
    for name, output in tied.items():
        output.grad_fn.state, state.owners[name] = state, output.grad_fn
    return tied


class _Differentiable:
    def __init__(self, analysis: AnalyzedGraph, names: list[str], backward: Backward) -> None:
        self._analysis, self._names, self._backward = analysis, names, backward
        self._spent: set[str] = set()
        """The activations whose saved tensors plain autograd would have freed."""
        self.owners: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """The autograd nodes of the outputs that still await a backward. Only they keep the pass in memory."""

    def run(self, gradients: tuple[Tensor | None, ...]) -> None:
        analysis = self._analysis
        seeds = {name: seed for name, seed in zip(self._names, gradients, strict=True) if seed is not None}
        reached = differentiated(analysis, seeds)
        if not self._spent.isdisjoint(reached):
            raise _second_backward()
        if not keeps_graph():
            self._spent.update(name for name in reached if _saves(analysis.facts[analysis.index[name]]))
            for name in list(self.owners):
                if name in reached or not self._spent.isdisjoint(differentiated(analysis, [name])):
                    del self.owners.pop(name).state
        self._backward(seeds, reached, bool(self.owners))


def _saves(facts: Facts) -> bool:
    return not facts.is_weight and bool(facts.saved or facts.saves_output)


def _second_backward() -> InputError:
    return InputError("This pass has been differentiated already. Give its first backward retain_graph=True.")


class _Join(torch.autograd.Function):
    """Its backward has the gradients of all outputs at once."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, state: _Differentiable, *outputs: Tensor) -> tuple[Tensor, ...]:
        context.state = ref(state)
        context.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        refuse_partial_backward()
        if (state := context.state()) is None:
            raise _second_backward()
        state.run(gradients)
        return (None,) * (2 + len(gradients))
