"""How far a prediction may be off, and what about it was never compared with a measured run."""

from shardplan.cluster.fitted import FITTED
from shardplan.cluster.presets import find_preset
from shardplan.plans.simulator import Simulation

MOST_WAITING = 0.5


def unchecked(simulation: Simulation) -> list[str]:
    setting, timing, checked = simulation.setting, simulation.timing, FITTED["checked"]
    workload, device = setting.workload, setting.mesh.cluster.device
    options, program = workload.options, workload.program
    known = find_preset(device.name)
    sites = workload.structure.sites
    is_language_model = any(program.rows[index].kernel == "attention" for index in sites) and not any(
        program.nodes[index].kind.startswith("conv") for index in sites
    )
    trained = sum(
        workload.elements(index)
        for index in sites
        if program.is_parameter(index) and program.facts[index].needs_gradient
    )
    weights = sum(workload.elements(index) for index in sites if program.is_parameter(index))
    waiting = (timing.blocking_seconds + timing.exposed_seconds) / timing.step_seconds
    reasons = {
        f"the device {device.name}": known is None or known.device.name not in checked["devices"],
        f"more than {checked['most_devices']} devices": setting.devices > checked["most_devices"],
        f"more than {checked['most_stages']} stages": setting.mesh.stages > checked["most_stages"],
        f"sequences over {checked['longest']:,} tokens": (workload.tokens_per_sample or 0)
        > checked["longest"],
        "models other than language transformers": not is_language_model,
        "float32": options.precision == "fp32",
        "mixtures of experts": bool(workload.expert_counts),
        "inference": options.inference,
        "mostly frozen weights": not options.inference and 2 * trained < weights,
        f"the launcher {options.launcher}": options.launcher is not None
        and not options.launcher.startswith(tuple(checked["launchers"])),
        "steps that mostly wait for the network": waiting > MOST_WAITING,
    }
    return [reason for reason, holds in reasons.items() if holds]


def step_seconds_range(simulation: Simulation) -> tuple[float, float]:
    """Outside what was checked there are no errors to go by, so the ratios are squared."""
    power = 2 if unchecked(simulation) else 1
    errors = FITTED["pipeline_errors" if simulation.setting.pipeline else "errors"]
    return simulation.step_seconds * errors["low"] ** power, simulation.step_seconds * errors["high"] ** power
