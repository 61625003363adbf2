"""Whether there is memory for a call that cannot run as it was planned."""

from collections.abc import Sequence

import torch

from shardplan.errors import InputError
from shardplan.graph.passes.routers import find_routers
from shardplan.inputs.units import format_bytes
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import micro_batch_size
from shardplan.runtime.executor.engine import Engine
from shardplan.runtime.module.variants import Variant
from shardplan.sharding.workload import KernelName

_STATE = ("weights", "gradients", "optimizer")


def fits_eagerly(reading: Reading) -> bool:
    """Whether an eager call fits, in which every rank has the activations of all ranks and micro-batches."""
    plan, memory = reading.plan, reading.plan.memory
    if "eager" in reading.graph.origin or not plan.fits:
        return True
    state = sum(memory.breakdown.get(kind, 0) for kind in _STATE)
    shares = plan.passes * reading.routes().config.devices
    activations = min(memory.breakdown.get("activations", 0), memory.peak_bytes - state)
    return memory.peak_bytes + (shares - 1) * activations + memory.reserve_bytes <= memory.limit_bytes


def require_room(
    planned: Plan, variant: Variant, shapes: Sequence[tuple[int, ...]], *, is_step: bool
) -> None:
    """Refuses a call whose graph needs more memory than the plan's limit."""
    assert isinstance(variant.engine, Engine)
    live = variant.engine.reading.plan
    # The figure is that of training, and without gradients nothing is saved.
    if not planned.fits or not (torch.is_grad_enabled() or planned.inference):
        return
    peak, limit = live.memory.peak_bytes, live.memory.limit_bytes - live.memory.reserve_bytes
    if peak + variant.unplanned_bytes > limit and not is_step:
        # It may be much smaller than a planned micro-batch.
        peak, limit = variant.peak_and_limit(variant.sizes(shapes))
    if peak + variant.unplanned_bytes <= limit:
        return
    advice = ""
    if not is_step and planned.passes > 1:
        advice += " One call is one micro-batch, so give a whole batch to shardplan.accumulate."
    if variant.unplanned_bytes:
        advice += " Its frozen weights are float32; build it in bfloat16 to store them so."
    if KernelName.FUSED_LOSS in planned.requires and KernelName.FUSED_LOSS not in live.requires:
        advice += (
            " The plan counts on a fused loss, which this call cannot use; --no-fused-loss leaves it out."
        )
    raise InputError(
        f"As it is called here, the model no longer fits its plan: it needs "
        f"{format_bytes(peak + variant.unplanned_bytes)} on a device, where {format_bytes(planned.memory.peak_bytes)} "
        f"was planned. Capture it with these arguments and plan again.{advice}"
    )


def mixes_in_micro_batches(planned: Reading) -> bool:
    """Whether `--micro-batch` asked for micro-batches that each normalise, or balance experts, by themselves."""
    node = planned.routes().config.workload.pooling.obstacle
    if planned.plan.passes == 1 or node is None:
        return False
    return node.kind == "batch_norm" or node.name in find_routers(planned.graph).statistics


def needs_whole_batch(planned: Reading, variant: Variant, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether micro-batches would compute something else than the whole batch does. Raises if that does not fit."""
    engine, plan = variant.engine, planned.plan
    assert isinstance(engine, Engine)
    graph, mixing = engine.graph, engine.pooling.obstacle
    sizes = variant.sizes(shapes)
    total, size = next((shape[0] for shape in shapes if shape), 0), micro_batch_size(planned)
    if total <= size:
        return True
    counts = size, total % size or size
    splits = "batch" in sizes and not any(graph.broken_guard(sizes | {"batch": count}) for count in counts)
    if splits and (mixing is None or mixes_in_micro_batches(planned)):
        return False
    peak, limit = variant.peak_and_limit(sizes)
    if peak <= limit or not plan.fits:
        return True
    if splits and plan.passes > 1 and planned.routes().config.workload.pooling.obstacle is not None:
        return False  # the plan has warned of this
    cause = "The model's code fixes its batch"
    if mixing:
        cause = f"{mixing.kind} in '{mixing.module or 'forward'}' mixes samples"
    raise InputError(
        f"{cause}, so these {total} samples must take one pass, which needs {format_bytes(peak)} on a device and does "
        "not fit. Capture the model as it is now, and plan it for this batch."
    )
