"""Whether there is memory for a call that cannot run as it was planned."""

from collections.abc import Sequence

from shardplan.errors import InputError
from shardplan.graph.passes.routers import find_routers
from shardplan.inputs.units import format_bytes
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import pass_size, sizes_of
from shardplan.runtime.executor.engine import Engine
from shardplan.runtime.module.variants import Variant
from shardplan.simulator.simulation import simulate_routes

_STATE = ("weights", "gradients", "optimizer")


def fits_eagerly(reading: Reading) -> bool:
    """Every rank then has the activations of all ranks and passes."""
    plan, memory = reading.plan, reading.plan.memory
    if "eager" in reading.graph.origin or not plan.fits:
        return True
    state = sum(memory.breakdown.get(kind, 0) for kind in _STATE)
    shares = plan.passes * reading.routes().config.devices
    peak = memory.peak_bytes + (shares - 1) * min(
        memory.breakdown.get("activations", 0), memory.peak_bytes - state
    )
    return peak + memory.reserve_bytes <= memory.limit_bytes


def mixes_in_passes(planned: Reading) -> bool:
    """Whether `--micro-batch` asked for passes that each normalise, or balance their experts, by themselves."""
    pooling = planned.routes().config.workload.pooling
    if planned.plan.passes == 1 or pooling.obstacle is None:
        return False
    return (
        pooling.obstacle.kind == "batch_norm"
        or pooling.obstacle.name in find_routers(planned.graph).statistics
    )


def needs_one_pass(planned: Reading, variant: Variant, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether passes of the plan's size would compute something else than the whole batch does."""
    engine = variant.engine
    assert isinstance(engine, Engine)
    graph, reading = engine.graph, engine.reading
    sizes = sizes_of(graph, {node.name: s for node, s in zip(graph.sources("input"), shapes, strict=True)})
    total, size = next((shape[0] for shape in shapes if shape), 0), pass_size(planned)
    if "batch" in sizes and not graph.broken_guard(sizes | {"batch": size}) and total > size:
        splits = not graph.broken_guard(sizes | {"batch": total % size or size})
    else:
        splits = False
    if splits and engine.pooling.obstacle is None:
        return False
    obstacle = planned.routes().config.workload.pooling.obstacle
    is_asked = splits and planned.plan.passes > 1 and obstacle is not None
    if splits and mixes_in_passes(planned):
        return False
    if total <= size:
        return True
    if (key := tuple(sizes.items())) not in variant.fitting:
        variant.fitting[key] = simulate_routes(reading.routes(sizes)).peak.nbytes
    peak, memory = variant.fitting[key], planned.plan.memory
    if peak + memory.reserve_bytes <= memory.limit_bytes or not planned.plan.fits:
        return True
    if is_asked:
        return False
    node = engine.pooling.obstacle
    cause = (
        f"{node.kind} in '{node.module or 'forward'}' mixes samples"
        if node
        else "The model's code fixes its batch"
    )
    raise InputError(
        f"{cause}, so these {total} samples must take one pass, which needs {format_bytes(peak)} on a device and does "
        "not fit. Capture the model as it is now, and plan it for this batch."
    )
