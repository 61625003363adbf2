"""How far a prediction may be off, by the errors on published runs of its kind."""

from enum import StrEnum

from shardplan.cluster.fitted import FITTED
from shardplan.cluster.hardware import Device
from shardplan.cluster.presets import find_preset
from shardplan.costs.number_formats import has_float4
from shardplan.graph.analysis.pooling import COUNTED_LOSSES
from shardplan.graph.dtypes import FLOATING
from shardplan.sharding.workload import Workload
from shardplan.simulator.simulation import Simulation

NOTABLE_WAITING = 0.2
MOST_WAITING = 0.5
"""Shares of a step in which the device waits for the network or the host."""
MOST_PEAK_RATIO = 1.5
"""A published H100 has 1.4 times less memory bandwidth than the preset."""
_LANGUAGE_PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "einsum", "experts"})


class RunKind(StrEnum):
    """Runs whose errors are alike. From `MEGATRON` on, they are all that launcher's."""

    ANY = "any"
    MIXTURE = "mixture"
    FROZEN = "frozen"
    FSDP = "fsdp"
    PYTORCH = "pytorch"
    MEGATRON = "megatron"
    BLACKWELL = "megatron-blackwell"
    UNFUSED = "megatron-unfused"
    BLOCKING_NODE = "megatron-blocking-node"
    BLOCKING = "megatron-blocking"
    WAITING = "megatron-blocking-waiting"


_MAY_WAIT = (RunKind.MIXTURE, RunKind.UNFUSED, RunKind.BLOCKING_NODE, RunKind.WAITING)
"""The kinds with published runs that mostly wait."""


def kind_of(simulation: Simulation) -> RunKind:
    config = simulation.config
    workload, options = config.workload, config.workload.options
    if workload.expert_counts:
        return RunKind.MIXTURE
    if _is_mostly_frozen(workload):
        return RunKind.FROZEN
    if workload.profile.name != "megatron":
        is_plain = workload.profile.is_own and config.mesh.size(config.data_axes) == config.devices
        return RunKind.FSDP if is_plain else RunKind.PYTORCH
    if options.attention == "unfused":
        return RunKind.UNFUSED
    if options.overlap == "auto":
        return RunKind.BLACKWELL if has_float4(config.mesh.device) else RunKind.MEGATRON
    if config.cluster.nodes == 1:
        return RunKind.BLOCKING_NODE
    return RunKind.WAITING if _waiting_share(simulation) > NOTABLE_WAITING else RunKind.BLOCKING


def step_seconds_range(simulation: Simulation) -> tuple[float, float]:
    """Unlike any published run, it also spans the errors on runs of all kinds together."""
    ranges, kind = FITTED["ranges"], kind_of(simulation)
    spanned = [ranges.get(kind, ranges[RunKind.ANY]), *[ranges[RunKind.ANY]] * bool(unchecked(simulation))]
    low, high = min(each["low"] for each in spanned), max(each["high"] for each in spanned)
    return simulation.step_seconds * min(low, 1), simulation.step_seconds * max(high, 1)


def unchecked(simulation: Simulation) -> list[str]:
    """What about a prediction was never compared with a measured run."""
    config, checked = simulation.config, FITTED["checked"]
    workload, device = config.workload, config.mesh.cluster.device
    options, tokens = workload.options, workload.tokens_per_sample or 0
    waits = _waiting_share(simulation) > MOST_WAITING
    reasons = {
        f"the device {device.name}": not _is_checked(device),
        f"more than {checked['most_devices']:,} devices": config.devices > checked["most_devices"],
        f"more than {checked['most_stages']} stages": config.mesh.stages > checked["most_stages"],
        f"sequences over {checked['longest']:,} tokens": tokens > checked["longest"],
        "models other than language models": not _is_language_model(workload),
        "float32": options.precision == "fp32",
        "inference": options.inference,
        f"the launcher {options.launcher}": options.launcher is not None
        and not options.launcher.startswith(tuple(checked["launchers"])),
        "steps that mostly wait for the network or the host": waits and kind_of(simulation) not in _MAY_WAIT,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _is_checked(device: Device) -> bool:
    """Whether it is a preset with published runs, and still has about that one's peaks."""
    known = find_preset(device.name)
    if known is None or known.device.name not in FITTED["checked"]["devices"]:
        return False
    ratios = (
        device.peak_flops("bfloat16") / known.device.peak_flops("bfloat16"),
        device.memory_bytes_per_second / known.device.memory_bytes_per_second,
    )
    return all(1 / MOST_PEAK_RATIO <= ratio <= MOST_PEAK_RATIO for ratio in ratios)


def _waiting_share(simulation: Simulation) -> float:
    timing = simulation.timing
    return (timing.blocking_seconds + timing.exposed_seconds + timing.host_seconds) / timing.step_seconds


def _is_mostly_frozen(workload: Workload) -> bool:
    analysis = workload.analysis
    weights = {
        index: workload.elements(index)
        for index in workload.structure.decisions
        if analysis.is_parameter(index)
    }
    trained = sum(count for index, count in weights.items() if analysis.facts[index].needs_gradient)
    return 2 * trained < sum(weights.values())


def _is_language_model(workload: Workload) -> bool:
    """Whether it is like the models of the published runs: from tokens alone, through attention, to classes."""
    analysis, decisions = workload.analysis, workload.structure.decisions
    nodes, rows = [analysis.nodes[i] for i in decisions], [analysis.rows[i] for i in decisions]
    kinds = {node.kind for node in nodes}
    products = {node.kind for node, row in zip(nodes, rows, strict=True) if row.kernel == "matmul"}
    losses = {node.kind for node, row in zip(nodes, rows, strict=True) if row.is_loss}
    return (
        {"embedding", "scaled_dot_product_attention"} <= kinds
        and products <= _LANGUAGE_PRODUCTS
        and losses <= {*COUNTED_LOSSES}
        and not any(node.op == "input" and node.dtype in FLOATING and len(node.shape) > 2 for node in nodes)
        and not any(
            row.is_counted and any(analysis.facts[i].weight_operands)
            for i, row in zip(decisions, rows, strict=True)
        )
    )
