"""After a mismatch: the first operator whose result, or else whose gradient, differs from the unsharded graph's."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.distributed import local_shard
from shardplan.graph.graph import Graph
from shardplan.graph.passes.routers import has_experts
from shardplan.plans.plan import Plan
from shardplan.pricing.chunking import all_chunks
from shardplan.resharding import Layout
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.ops.local_operator import LocalOperator
from shardplan.validation.reference import micro_batches
from shardplan.validation.stand_ins import AsPlanned, GraphModule
from shardplan.validation.ties import Following, Recording

_NO_DIFFERENCE = (
    "One pass equals the unsharded graph throughout, so the graph is not the model, or passes do not add up."
)


def relative_error(got: Tensor, want: Tensor, scale: float) -> float:
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    if got.shape != want.shape:
        return math.inf
    apart = torch.where((got == want) | (got.isnan() & want.isnan()), 0, got - want).abs()
    return float(apart.nan_to_num(math.inf).max()) / scale if apart.numel() else 0.0


def first_difference(plan: Plan, case: Mapping[str, Any], tolerance: float) -> tuple[str | None, str]:
    """Runs one micro-batch on both sides. Returns the first node that differs, and a sentence about it."""
    graph = Graph.from_dict(plan.graph)
    plain, planned = GraphModule(graph, case["weights"]), AsPlanned(plan, case["weights"])
    engine, reading = planned.engine, planned.engine.reading
    routes, analysis = reading.routes(), reading.analysis
    inputs, _ = micro_batches(case["inputs"], reading)[0]
    recording, wanted_gradients = Recording(), {}
    with recording if has_experts(graph) else nullcontext():
        expected = plain.values(inputs)
    for name, value in expected.items():
        if value.requires_grad:
            value.register_hook(lambda gradient, name=name: wanted_gradients.update({name: gradient}))
    values: list[tuple[int, bool, Tensor]] = []
    gradients: dict[int, Tensor] = {}

    def observe(work: LocalOperator, value: Tensor) -> None:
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
    stage = engine.groups.stage
    between_stages = {chunk.nodes[i].name for chunk in all_chunks(routes.config) for i in chunk.received}
    for index, received, value in values:
        name, layout = analysis.nodes[index].name, routes.sharding.strategy(index).output
        if differs(index, value, layout, expected[name], 1e-6):
            how = f"as stage {stage} receives it" if received else "or an operand on its way there"
            found.append(((0, index, received), index, f"its result, {how}"))
    for index, gradient in sorted(gradients.items()):
        name, layout = analysis.nodes[index].name, routes.sharding.strategy(index).output_gradient
        if differs(index, gradient, layout, wanted_gradients.get(name), floor * 1e-2):
            way = f", or its transfer to stage {stage}" if name in between_stages else ""
            what = f"the gradient that it gives '{name}'{way}"
            found.append(((1, -index), analysis.readers[index][0][0], what))
    for name, parameter in planned.model.named_parameters():
        index, want = analysis.index[name], wanted_gradients.get(name)
        layout = routes.sharding.storage(index).layout
        if parameter.grad is not None and differs(index, local_shard(parameter.grad), layout, want, floor):
            way = "its sum between stages or " if len(plan.parameters[name].stages) > 1 else ""
            what = f"the gradient of '{name}', or {way}its reduction"
            found.append(((2, -index), analysis.readers[index][0][0], what))
    if not (everyones := [each for theirs in gathered(found) for each in theirs]):
        return None, _NO_DIFFERENCE
    _, index, what = min(everyones)
    node, strategy = analysis.nodes[index], routes.sharding.strategy(index)
    layouts = f"{'; '.join(str(layout) for layout in strategy.inputs if layout)} to {strategy.output}"
    holder = next(number for number, each in enumerate(plan.stages) if node.name in each.operators)
    place = f"'{node.module or 'forward'}'" + (f" on stage {holder}" if plan.pipeline else "")
    text = f"The first operator that differs is '{node.name}' ({node.op} in {place}, {layouts}): {what}."
    return node.name, text
