"""After a mismatch: the first operator whose result, or else whose gradient, differs from the unsharded graph's."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.graph import Graph
from shardplan.graph.passes.routers import has_experts
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.pricing.chunking import all_chunks
from shardplan.resharding import Layout
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.executor.batch_parts import has_batch
from shardplan.runtime.executor.rank_program import Work
from shardplan.validation.stand_ins import AsPlanned, GraphModule
from shardplan.validation.ties import Following, Recording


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
    planned = AsPlanned(plan, case["weights"])
    model: Any = planned.model
    engine, reading = planned.engine, planned.engine.reading
    routes, analysis = reading.routes(), reading.analysis
    inputs = {
        name: t[: analysis.example_batch] if has_batch(reading, name) else t
        for name, t in case["inputs"].items()
    }
    recording, wanted_gradients = Recording(), {}
    with recording if has_experts(graph) else nullcontext():
        expected = plain.values(inputs)
    for name, value in expected.items():
        if value.requires_grad:
            value.register_hook(lambda gradient, name=name: wanted_gradients.update({name: gradient}))
    values: list[tuple[int, bool, Tensor]] = []
    gradients: dict[int, Tensor] = {}

    def observe(work: Work, value: Tensor) -> None:
        index = analysis.index[work.node.name]
        if analysis.nodes[index].is_source:
            return
        values.append((index, received := work.node.is_source, value.detach().clone()))
        # Several chunks may make a view of a weight, and each has only its own part of the gradient.
        if value.requires_grad and not received and not (plan.pipeline and analysis.facts[index].is_weight):
            value.register_hook(lambda gradient: gradients.update({index: gradient.clone()}))

    engine.observer = observe
    with Following(recording.choices, tolerance) if recording.choices else nullcontext():
        loss = engine.forward(planned.state(), inputs)[0].local
        if loss.requires_grad:
            expected[graph.loss].backward()
            loss.backward()
    sizes = (float(g.abs().max()) for name, g in wanted_gradients.items() if name != graph.loss and g.numel())
    floor = 1e-2 * max(sizes, default=0)

    def differs(index: int, local: Tensor, layout: Layout, want: Tensor | None, floor: float) -> bool:
        if want is None:
            return False
        steps = routes.prices.paths(index).steps(layout, Layout.replicated(want.dim()))
        got = run_steps(local.contiguous(), want.shape, layout, steps, engine.groups)
        scale = float(want.detach().double().nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0.0
        return relative_error(got, want, scale + floor + 1e-30) > tolerance

    # Every rank looks at all that it has, so that none leaves the others of its stage in a collective.
    found: list[tuple[tuple[int, ...], int, str]] = []
    stage, crossing = engine.groups.stage, _crossing(reading)
    for index, received, value in values:
        if differs(
            index, value, routes.sharding.strategy(index).output, expected[analysis.nodes[index].name], 1e-6
        ):
            what = (
                f"its result, as stage {stage} receives it"
                if received
                else "its result, or an operand on its way there"
            )
            found.append(((0, index, received), index, what))
    for index, gradient in sorted(gradients.items()):
        name, layout = analysis.nodes[index].name, routes.sharding.strategy(index).output_gradient
        if differs(index, gradient, layout, wanted_gradients.get(name), floor * 1e-2):
            way = f", or its transfer to stage {stage}" * (name in crossing)
            found.append(
                ((1, -index), analysis.readers[index][0][0], f"the gradient that it gives '{name}'{way}")
            )
    for name, parameter in model.named_parameters():
        index, want = analysis.index[name], wanted_gradients.get(name)
        if parameter.grad is not None and differs(
            index, parameter.grad._local_tensor, routes.sharding.storage(index).layout, want, floor
        ):
            way = "its sum between stages or " * (len(plan.parameters[name].stages) > 1)
            found.append(
                (
                    (2, -index),
                    analysis.readers[index][0][0],
                    f"the gradient of '{name}', or {way}its reduction",
                )
            )
    if not (everyones := [each for theirs in gathered(found) for each in theirs]):
        return (
            None,
            "One pass equals the unsharded graph throughout, so the graph is not the model, or passes do not add up.",
        )
    _, index, what = min(everyones)
    node, strategy = analysis.nodes[index], routes.sharding.strategy(index)
    layouts = f"{'; '.join(str(layout) for layout in strategy.inputs if layout)} to {strategy.output}"
    holder = next(number for number, each in enumerate(plan.stages) if node.name in each.operators)
    place = f"'{node.module or 'forward'}'" + f" on stage {holder}" * bool(plan.pipeline)
    return (
        node.name,
        f"The first operator that differs is '{node.name}' ({node.op} in {place}, {layouts}): {what}.",
    )


def _crossing(reading: Reading) -> set[str]:
    """The tensors that a stage sends to the next."""
    chunks = all_chunks(reading.routes().config)
    return {chunk.nodes[index].name for chunk in chunks for index in chunk.received}
