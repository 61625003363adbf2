"""What a reader should know before trusting a plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardplan.costs.kernel_time import ALIGNMENT
from shardplan.costs.number_formats import NVFP4, required_format
from shardplan.graph.dtypes import HALF
from shardplan.graph.ops.operators import NO_RULE
from shardplan.graph.ops.work import skipped_share
from shardplan.graph.prediction_layers import added_layers, added_parameters, describe_missing
from shardplan.inputs.units import format_bytes, format_seconds
from shardplan.plans.error_range import unchecked
from shardplan.plans.findings import Baseline, SolverReport
from shardplan.plans.needs import requirements, spell
from shardplan.plans.plan import Plan
from shardplan.pricing.attention_calls import is_masked_densely
from shardplan.pricing.routes import Routes
from shardplan.sharding.headroom import FREE_SHARE, usual_headroom
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.workload import Workload, asked_for
from shardplan.simulator.simulation import Simulation

NOTABLE_WASTE = 0.05
NOTABLE_SKIPPING = 0.1
NEAR_THE_LIMIT = "It is near the limit"

_MODULES = {
    "core_attn": "attention",
    "layernorm": "the norm before latent attention",
    "mla_up_proj": "its up-projections",
    "mlp": "dense MLPs",
    "moe_act": "the experts' activation",
}
_INTERRUPTED = "The search was interrupted, so a faster plan may exist."
_TIMED_OUT = "The time limit ended the search, so a faster plan may exist. Raise --time-limit."


def cut_short(plan: Plan, *, interrupted: bool) -> Plan:
    """For a plan whose own search finished, but not a later one that might have beaten it."""
    solver = plan.solver.model_copy(update={"interrupted": interrupted, "timed_out": not interrupted})
    warning = _INTERRUPTED if interrupted else _TIMED_OUT
    return plan.model_copy(update={"solver": solver, "warnings": [*plan.warnings, warning]})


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
    wide = [node for node in products if node.dtype not in HALF]
    if wide and workload.options.precision != "fp32":
        yield f"{len(wide)} of {len(products)} products, such as '{wide[0].name}', are {wide[0].dtype} in the graph."
    yield from _prediction_layers(workload)
    yield from _kernels(simulation)
    yield from _without_rules(simulation)
    yield from _repeated_products(simulation)
    yield from _misaligned_products(simulation)
    yield from _memory(simulation)
    yield from _skipped_attention(simulation)
    ranks = config.mesh.size(config.data_axes)
    if workload.batch % ranks:
        yield f"The batch of {workload.batch} splits unevenly over {ranks} data-parallel ranks, so some wait."
    if config.counting_passes:
        seconds = simulation.counting_seconds
        yield (
            f"The balancing loss needs each expert's tokens in the whole batch, so {config.counting_passes} of the "
            f"{config.passes} passes first run forward to count them. That takes {format_seconds(seconds)}, or "
            f"{seconds / simulation.step_seconds:.0%} of the step. With --micro-batch {config.micro_batch} they do "
            "not, and each pass balances its own tokens, as under gradient accumulation."
        )
    elif config.passes > 1 and workload.pooling.obstacle and workload.pooling.shares:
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
    if config.recompute_text == "selective":
        every = Recompute(len(workload.structure.blocks), selective=True)
        if modules := workload.replays(every).modules:
            again = ", ".join(f"{_MODULES[name]} ({name})" for name in modules)
            yield f"For Megatron, selective recompute keeps everything but these, which run again: {again}."
    if solver.interrupted:
        yield _INTERRUPTED if solver.undecided else "The search was interrupted after its answer was known."
    elif solver.timed_out:
        yield _TIMED_OUT
    if reasons := unchecked(simulation):
        yield f"Predictions were not checked against published runs for {'; '.join(reasons)}. The range is wider."


def _prediction_layers(workload: Workload) -> Iterator[str]:
    graph, options = workload.graph, workload.options
    if count := added_layers(graph):
        yield (
            f"The plan counts the config's {count} multi-token prediction layer{'s' * (count > 1)}, with "
            f"{sum(added_parameters(graph).values()):,} parameters and a loss through the head. transformers' class "
            "trains without that: for it, plan with --no-mtp."
        )
    elif (
        options.mtp is None and not (options.inference or options.lora) and (text := describe_missing(graph))
    ):
        yield f"The config has {text}, which transformers' class does not build. To count that, plan with --mtp."


def _memory(simulation: Simulation) -> Iterator[str]:
    config, peak = simulation.config, simulation.peak.nbytes
    workload, device = config.workload, simulation.fullest_device
    if not simulation.fits:
        which = f"{device.name} of stage {simulation.fullest}" if config.mesh.is_mixed else "device"
        yield f"It does not fit: each {which} needs {format_bytes(peak - config.tensor_limit_on(device))} more."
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
    workload, device = simulation.config.workload, simulation.config.cluster.device
    required = requirements(workload)
    if idle := [name for name in asked_for(workload.options) if name not in required]:
        yield f"The model has no operators for {spell(idle)} to act on, so nothing is gained."
    if (quantized := required_format(required)) is None:
        return
    name, is_own = quantized.precision, workload.profile.is_own
    if is_own and quantized is NVFP4:
        yield "shardplan's runtime cannot run nvfp4. To train in it, plan --for megatron or --for torchtitan."
    if device.peak_flops(quantized.dtype) <= device.peak_flops("bfloat16"):
        yield f"The device {device.name} is no faster in {quantized.dtype}, so {name} only adds conversions."
        if is_own and quantized is not NVFP4:
            yield "shardplan's runtime emulates float8 on it, which is slower and larger than predicted."
    if is_own and workload.expert_counts:
        yield f"shardplan's runtime multiplies experts in bfloat16, so {name} acts only on the other linear layers."


def _without_rules(simulation: Simulation) -> Iterator[str]:
    routes = simulation.routes
    found: dict[str, list[int]] = defaultdict(list)
    for index in routes.analysis.operators:
        if routes.analysis.rows[index] is NO_RULE:
            found[routes.analysis.nodes[index].op].append(index)
    for op, indices in found.items():
        seconds = sum(routes.cost(i).forward_seconds + routes.cost(i).backward_seconds for i in indices)
        moves = [route.forward + route.backward for i in indices for route in routes.into(i)]
        seconds += sum(step.seconds for steps in moves for step in steps)
        module = routes.analysis.nodes[indices[0]].module
        yield (
            f"{op} has no sharding rule, so it runs replicated ({len(indices)} in the graph"
            f"{f', first in {module}' if module else ''}): {format_seconds(seconds * routes.config.passes)} a step."
        )


def _skipped_attention(simulation: Simulation) -> Iterator[str]:
    routes, config, skipped = simulation.routes, simulation.config, 0.0
    for index, count in zip(routes.structure.decisions, routes.structure.copies, strict=True):
        if (row := routes.analysis.rows[index]).kernel == "attention" and not row.scan:
            call, trains = routes.prices.call(index), routes.analysis.facts[index].needs_gradient
            if is_masked_densely(call, routes.profile):
                yield "This launcher computes the scores outside a window too. With --for torch they are skipped."
                return
            skipped += count * (3 if trains else 1) * row.flops(call) * skipped_share(call)
    skipped *= config.workload.batch / config.sizes.get("batch", routes.analysis.example_batch)
    if skipped and (share := skipped / simulation.model_flops) > NOTABLE_SKIPPING:
        yield (
            f"MFU counts attention over whole sequences, so {share:.0%} of its FLOPs lie outside the windows or "
            "documents and are never computed. The causal MFU leaves them out."
        )


def _product_seconds(routes: Routes) -> dict[int, float]:
    """By decision node that multiplies: its time in a micro-batch, with that of all its copies."""
    found = {}
    for index, count in sorted(zip(routes.structure.decisions, routes.structure.copies, strict=True)):
        row, is_operator = routes.analysis.rows[index], not routes.analysis.nodes[index].is_source
        if row.kernel in ("matmul", "attention") or (row.is_counted and is_operator):
            found[index] = count * (routes.cost(index).forward_seconds + routes.cost(index).backward_seconds)
    return found


def _repeated_products(simulation: Simulation) -> Iterator[str]:
    routes, mesh = simulation.routes, simulation.config.mesh
    wasted: dict[int, float] = {}
    for index, seconds in _product_seconds(routes).items():
        splitting = routes.sharding.strategy(index).axes_of(*routes.prices.factoring(index).sizes)
        wasted[index] = seconds * (1 - mesh.size(splitting) / mesh.devices)
    share = sum(wasted.values()) * routes.config.passes / simulation.step_seconds
    if share > NOTABLE_WASTE:
        node = routes.analysis.nodes[max(wasted, key=wasted.__getitem__)]
        yield (
            f"{share:.0%} of the step is work that several devices repeat, "
            f"most of all {node.kind} in '{node.module or node.name}'."
        )


def _is_misaligned_layer(routes: Routes, index: int) -> bool:
    row = routes.analysis.rows[index]
    if row.kernel != "matmul" or row.is_routed or not any(routes.analysis.facts[index].weight_operands):
        return False
    call = routes.prices.local_call(index, routes.sharding.strategy(index))
    return routes.prices.kernels.misalignment(row, call, routes.prices.call(index)) > 1


def _misaligned_products(simulation: Simulation) -> Iterator[str]:
    routes = simulation.routes
    products = {
        key: each for key, each in _product_seconds(routes).items() if _is_misaligned_layer(routes, key)
    }
    seconds = sum(products.values()) * routes.config.passes / routes.config.mesh.stages
    if seconds > 2 * NOTABLE_WASTE * simulation.step_seconds:
        node = routes.analysis.nodes[max(products, key=products.__getitem__)]
        yield (
            f"Layers whose widths on a device are no multiples of {ALIGNMENT} take {format_seconds(seconds)} a step, "
            f"most of all {node.kind} in '{node.module or node.name}'. "
            "Padding the widths would make them up to three times as fast."
        )
