"""After a mismatch: the first operator whose result, or else whose gradient, differs from the unsharded graph's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.resharding import Layout
from shardplan.runtime.collectives import run_steps
from shardplan.runtime.training.batches import has_batch
from shardplan.runtime.training.module import parallelize
from shardplan.runtime.training.schedule import Work
from shardplan.runtime.validation.stand_ins import GraphModule


def relative_error(got: Tensor, want: Tensor, scale: float) -> float:
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    if got.shape != want.shape:
        return math.inf
    apart = (
        torch.where((got == want) | (got.isnan() & want.isnan()), 0, got - want).abs().nan_to_num(math.inf)
    )
    return float(apart.max()) / scale if apart.numel() else 0.0


def first_difference(plan: Plan, case: Mapping[str, Any], tolerance: float) -> tuple[str | None, str]:
    """The node's name, and a sentence about it. Runs one pass on both sides."""
    graph = Graph.from_dict(plan.graph)
    plain = GraphModule(graph, case["weights"])
    model: Any = parallelize(GraphModule(graph, case["weights"]), plan)
    reading = model._runner.reading
    inputs = {
        name: t[: reading.program.example_batch] if has_batch(reading, name) else t
        for name, t in case["inputs"].items()
    }
    expected, wanted_gradients = plain.values(inputs), {}
    for name, value in expected.items():
        if value.requires_grad:
            value.register_hook(lambda gradient, name=name: wanted_gradients.update({name: gradient}))
    expected[graph.loss].backward()
    values: dict[int, Tensor] = {}
    gradients: dict[int, Tensor] = {}

    def observe(work: Work, value: Tensor) -> None:
        values[work.index] = value.detach().clone()
        if value.requires_grad:
            value.register_hook(lambda gradient: gradients.update({work.index: gradient.clone()}))

    engine, state, tensors = model._runner.prepare((), inputs)
    engine.observer = observe
    engine.forward(state, tensors)[0].local.backward()
    routes, nodes = reading.routes(), reading.program.nodes
    floor = 1e-2 * max(
        float(gradient.abs().max())
        for name, gradient in wanted_gradients.items()
        if name != graph.loss and gradient.numel()
    )

    def differs(index: int, local: Tensor, layout: Layout, want: Tensor, floor: float) -> bool:
        steps = routes.prices.paths(index).steps(layout, Layout.replicated(want.dim()))
        got = run_steps(local.contiguous(), want.shape, layout, steps, engine.groups)
        scale = float(want.detach().double().nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0.0
        flag = torch.tensor(float(relative_error(got, want, scale + floor) > tolerance), device=engine.device)
        dist.all_reduce(flag)
        return bool(flag)

    def named(index: int, what: str) -> tuple[str, str]:
        node, strategy = nodes[index], routes.assignment.strategy(index)
        layouts = f"{'; '.join(str(layout) for layout in strategy.inputs if layout)} to {strategy.output}"
        return (
            node.name,
            f"The first operator that differs is '{node.name}' "
            f"({node.op} in '{node.module or 'forward'}', {layouts}): {what}.",
        )

    for index, value in values.items():
        if differs(index, value, routes.assignment.strategy(index).output, expected[nodes[index].name], 1e-6):
            return named(index, "its result, or an operand on its way there")
    for index in sorted(gradients, reverse=True):
        layout, want = (
            routes.assignment.strategy(index).output_gradient,
            wanted_gradients.get(nodes[index].name),
        )
        if want is not None and differs(index, gradients[index], layout, want, floor * 1e-2):
            return named(
                reading.program.readers[index][0][0], f"the gradient that it gives '{nodes[index].name}'"
            )
    for index in reversed(reading.program.parameters):
        got, want = model.get_parameter(nodes[index].name).grad, wanted_gradients.get(nodes[index].name)
        if (
            got is not None
            and want is not None
            and differs(index, got._local_tensor, routes.assignment.storage(index).layout, want, floor)
        ):
            return named(
                reading.program.readers[index][0][0],
                f"the gradient of '{nodes[index].name}', or its reduction",
            )
    return (
        None,
        "One pass equals the unsharded graph throughout, so the graph is not the model, or passes do not add up.",
    )
