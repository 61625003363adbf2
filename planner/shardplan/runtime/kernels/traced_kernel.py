"""A function of tensors, traced forward and backward, so that each direction can be compiled alone.

Backward computes the function's inner values again. So autograd keeps only the operands that it then reads, and the
result if it reads that: what the marks of graph/passes/fusion.py say.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from shardplan.compat.dispatch import UNSAFE_VIEW, FakeTensorMode, without_dispatch_modes
from shardplan.runtime.comm.edges import apply

Runnable = Callable[..., Sequence[Tensor | None]]
Builder = Callable[[GraphModule], Runnable]


class TracedKernel:
    """For operands of these shapes and types, with any strides."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        operands: Sequence[Tensor],
        needs: Sequence[bool],
        build: Builder,
    ) -> None:
        # The hooks and modes of the step must not see the tracing.
        plain_saving = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad(), plain_saving:
            with FakeTensorMode(allow_non_fake_inputs=True):
                fakes = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in operands]
            forward = make_fx(lambda *given: [function(*given)], tracing_mode="fake")(*fakes)
            self.forward = build(_tidied(forward))
            self.saved: list[int] = []
            """The operands that backward reads. The result comes after the last."""
            if any(needs):
                (result,) = forward.graph.output_node().all_input_nodes
                backward, self.saved = _backward(function, fakes, needs, result.meta["val"])
                self.backward = build(backward)

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        result: Tensor = apply(_Traced, self, *operands)
        return result


def _backward(
    function: Callable[..., Tensor], operands: Sequence[Tensor], needs: Sequence[bool], result: Tensor
) -> tuple[GraphModule, list[int]]:
    """A graph from the saved tensors and the result's gradient to the operands' gradients, and which are saved."""

    def joint(*given: Tensor) -> list[Tensor | None]:
        leaves = [each.detach().requires_grad_(need) for each, need in zip(given, needs, strict=False)]
        made = function(*leaves)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not made.requires_grad:
            return [made, *[None] * len(leaves)]
        found = iter(torch.autograd.grad(made, wanted, given[-1], allow_unused=True))
        return [made, *(next(found) if need else None for need in needs)]

    module = make_fx(joint, tracing_mode="fake")(*operands, *(result.new_empty(result.shape) for _ in "rg"))
    graph: Graph = module.graph
    *given, _ = graph.find_nodes(op="placeholder")
    output: Any = graph.output_node()
    made, *gradients = output.args[0]
    output.args = (gradients,)
    made.replace_all_uses_with(given[-1])
    graph.eliminate_dead_code()
    saved = [slot for slot, node in enumerate(given) if node.users]
    for node in given:
        if not node.users:
            graph.erase_node(node)
    return _tidied(module), saved


def _tidied(module: GraphModule) -> GraphModule:
    """With plain arguments and results, and with no view that holds only for the strides that were traced."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, dict[Node, Node]()))
    for node in graph.nodes:
        if node.target in (torch.ops.aten.view.default, UNSAFE_VIEW):
            node.target = torch.ops.aten.reshape.default
    tidy = GraphModule(module, graph)
    graph.eliminate_dead_code()
    tidy.recompile()
    return tidy


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: TracedKernel, *operands: Tensor) -> Tensor:
        (result,) = kernel.forward(*(operand.detach() for operand in operands))
        assert result is not None
        context.kernel, tensors = kernel, (*operands, result)
        context.set_materialize_grads(False)
        context.save_for_backward(*(tensors[slot] for slot in kernel.saved))
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        return None, *context.kernel.backward(*(each.detach() for each in (*context.saved_tensors, gradient)))
