"""How far a prediction may be off, and what about it was never compared with a measured run."""

from shardplan.cluster.fitted import FITTED
from shardplan.cluster.presets import find_preset
from shardplan.simulator.simulation import Simulation

MOST_WAITING = 0.5


def unchecked(simulation: Simulation) -> list[str]:
    config, timing, checked = simulation.config, simulation.timing, FITTED["checked"]
    workload, device = config.workload, config.mesh.cluster.device
    options, analysis = workload.options, workload.analysis
    known = find_preset(device.name)
    decisions = workload.structure.decisions
    is_language_model = any(analysis.rows[index].kernel == "attention" for index in decisions) and not any(
        analysis.nodes[index].kind.startswith("conv") for index in decisions
    )
    weights = {index: workload.elements(index) for index in decisions if analysis.is_parameter(index)}
    trained = sum(count for index, count in weights.items() if analysis.facts[index].needs_gradient)
    waiting = (timing.blocking_seconds + timing.exposed_seconds) / timing.step_seconds
    reasons = {
        f"the device {device.name}": known is None or known.device.name not in checked["devices"],
        f"more than {checked['most_devices']} devices": config.devices > checked["most_devices"],
        f"more than {checked['most_stages']} stages": config.mesh.stages > checked["most_stages"],
        f"sequences over {checked['longest']:,} tokens": (workload.tokens_per_sample or 0)
        > checked["longest"],
        "models other than language transformers": not is_language_model,
        "float32": options.precision == "fp32",
        "mixtures of experts": bool(workload.expert_counts),
        "inference": options.inference,
        "mostly frozen weights": not options.inference and 2 * trained < sum(weights.values()),
        f"the launcher {options.launcher}": options.launcher is not None
        and not options.launcher.startswith(tuple(checked["launchers"])),
        "steps that mostly wait for the network": waiting > MOST_WAITING,
    }
    return [reason for reason, holds in reasons.items() if holds]


def step_seconds_range(simulation: Simulation) -> tuple[float, float]:
    """Outside what was checked there are no errors to go by, so the ratios are squared."""
    power = 2 if unchecked(simulation) else 1
    errors = FITTED["pipeline_errors" if simulation.config.pipeline else "errors"]
    return simulation.step_seconds * errors["low"] ** power, simulation.step_seconds * errors["high"] ** power
