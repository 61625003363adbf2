"""What a reader should know before trusting a plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardplan.graph.dtypes import HALF
from shardplan.graph.ops.operators import NO_RULE
from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.plans.confidence import unchecked
from shardplan.plans.findings import Baseline, SolverReport
from shardplan.plans.needs import asked_for, requirements, spell
from shardplan.sharding.headroom import FREE_SHARE, usual_headroom
from shardplan.simulator.simulation import Simulation

NOTABLE_WASTE = 0.05
NEAR_THE_LIMIT = "It is near the limit"


def cautions(simulation: Simulation, baselines: Sequence[Baseline], solver: SolverReport) -> Iterator[str]:
    config = simulation.config
    workload = config.workload
    yield from workload.graph.warnings
    if config.limit_bytes > (real := config.mesh.cluster.device.memory_bytes):
        yield f"The memory limit is above the {format_bytes(real)} that each device has."
    if workload.pins and any(baseline.recipe for baseline in baselines):
        yield "The pins hold in the baselines too, so these are not quite their recipes."
    analysis = workload.analysis
    products = [
        analysis.nodes[i]
        for i in analysis.operators
        if analysis.rows[i].kernel == "matmul" and any(analysis.facts[i].weight_operands)
    ]
    if workload.options.precision != "fp32" and (
        wide := [node for node in products if node.dtype not in HALF]
    ):
        yield f"{len(wide)} of {len(products)} products, such as '{wide[0].name}', are {wide[0].dtype} in the graph."
    yield from _kernels(simulation)
    yield from _without_rules(simulation)
    yield from _repeated_products(simulation)
    yield from _memory(simulation)
    ranks = config.mesh.size(config.data_axes)
    if workload.batch % ranks:
        yield f"The batch of {workload.batch} splits unevenly over {ranks} data-parallel ranks, so some wait."
    if config.passes > 1 and workload.pooling.obstacle and workload.pooling.shares:
        yield (
            f"The auxiliary loss is the mean of {config.passes} passes', each of which balances its own tokens. "
            "The rest of the loss is that of the whole batch."
        )
    elif config.passes > 1 and (node := workload.pooling.obstacle):
        place = f"{node.kind} in '{node.module}'" if node.module else node.kind
        yield f"{place} mixes samples, so {config.passes} passes may not compute what one over the whole batch would."
    if config.passes < (stages := config.mesh.stages):
        bubble = simulation.timing.bubble_seconds / simulation.step_seconds
        advice = "More passes would fill the pipeline."
        if workload.pooling.obstacle and not workload.options.micro_batch:
            advice = "Its samples affect each other, so it takes more passes only with --micro-batch."
        yield (
            f"With {config.passes} pass{'es' * (config.passes > 1)} for {stages} stages, even the "
            f"busiest waits for {bubble:.0%} of the step. {advice}"
        )
    if workload.options.recompute in ("selective", "full") and not workload.structure.blocks:
        yield "The model has no layers to recompute, so recompute changes nothing."
    if solver.interrupted:
        yield "The search was interrupted" + (
            ", so a faster plan may exist." if solver.undecided else " after its answer was known."
        )
    elif solver.timed_out:
        yield "The time limit ended the search, so a faster plan may exist. Raise --time-limit."
    faster = [
        (b.step_seconds, b.name)
        for b in baselines
        if b.fits and b.step_seconds and b.step_seconds < 0.99 * simulation.step_seconds
    ]
    if faster:
        asked = "this recipe" if workload.options.recipe is not None else "what was asked for"
        yield f"{min(faster)[1]} would be faster than {asked}: {format_seconds(min(faster)[0])} a step."
    if reasons := unchecked(simulation):
        yield f"Predictions were not checked against published runs for {'; '.join(reasons)}. The range is wider."


def _memory(simulation: Simulation) -> Iterator[str]:
    config, peak = simulation.config, simulation.peak.nbytes
    workload, device = config.workload, config.mesh.cluster.device
    if not simulation.fits:
        yield f"It does not fit: each device needs {format_bytes(peak - config.tensor_limit_bytes)} more."
        return
    spare, wanted = device.memory_bytes - device.reserve_bytes - peak, usual_headroom(workload, device)
    if 0 <= spare < wanted:
        near = f"{NEAR_THE_LIMIT}: only {format_bytes(spare)} is spare on the fullest device"
        yield f"{near}, where {format_bytes(wanted)} is safe. " + (
            "No plan found for this request leaves that."
            if workload.options.memory_limit is None
            else "Without --memory-limit, a plan leaves that if it can."
        )
    if (cache := workload.profile.cache) and 0 <= spare < wanted - FREE_SHARE * device.memory_bytes:
        yield (
            f"It may not fit: in a quarter of this launcher's published runs, {cache:.0%} or more of the reserved "
            "memory was beyond the predicted tensors."
        )


def _kernels(simulation: Simulation) -> Iterator[str]:
    workload, device = simulation.config.workload, simulation.config.mesh.cluster.device
    required = requirements(workload)
    if idle := [name for name in asked_for(workload.options) if name not in required]:
        yield f"The model has no operators for {spell(idle)} to act on, so nothing is gained."
    if "float8" in required and device.peak_flops("float8") <= device.peak_flops("bfloat16"):
        yield f"The device {device.name} is no faster in float8, so fp8 only adds conversions."


def _without_rules(simulation: Simulation) -> Iterator[str]:
    routes = simulation.routes
    found: dict[str, list[int]] = defaultdict(list)
    for index in routes.analysis.operators:
        if routes.analysis.rows[index] is NO_RULE:
            found[routes.analysis.nodes[index].op].append(index)
    for op, indices in found.items():
        seconds = sum(routes.cost(i).forward_seconds + routes.cost(i).backward_seconds for i in indices)
        seconds += sum(
            step.seconds
            for i in indices
            for route in routes.into(i)
            for step in route.forward + route.backward
        )
        module = routes.analysis.nodes[indices[0]].module
        yield (
            f"{op} has no sharding rule, so it runs replicated ({len(indices)} in the graph"
            f"{f', first in {module}' if module else ''}): {format_seconds(seconds * routes.config.passes)} a step."
        )


def _repeated_products(simulation: Simulation) -> Iterator[str]:
    routes, mesh = simulation.routes, simulation.config.mesh
    wasted: dict[int, float] = {}
    for index, count in sorted(zip(routes.structure.decisions, routes.structure.copies, strict=True)):
        row, is_operator = routes.analysis.rows[index], not routes.analysis.nodes[index].is_source
        if row.kernel in ("matmul", "attention") or (row.is_counted and is_operator):
            splitting = routes.sharding.strategy(index).axes_of(*routes.prices.factoring(index).sizes)
            seconds = routes.cost(index).forward_seconds + routes.cost(index).backward_seconds
            wasted[index] = count * seconds * (1 - mesh.size(splitting) / mesh.devices)
    share = sum(wasted.values()) * routes.config.passes / simulation.step_seconds
    if share > NOTABLE_WASTE:
        node = routes.analysis.nodes[max(wasted, key=wasted.__getitem__)]
        yield (
            f"{share:.0%} of the step is work that several devices repeat, "
            f"most of all {node.kind} in '{node.module or node.name}'."
        )
