"""The factor on all times that makes one plan's prediction equal to its observed step."""

import math
from dataclasses import replace

from shardplan.calibration.levels import node_size, resized, units_of
from shardplan.calibration.timings import Fit
from shardplan.cluster import Cluster, load_cluster
from shardplan.errors import InputError
from shardplan.inputs.units import format_seconds
from shardplan.plans.needs import priced_routes
from shardplan.plans.plan import Plan
from shardplan.simulator.simulation import step_seconds_of

STEP = "the observed step"
STEP_NOTES = ("The step took ", "The plan was made for ")
"""How the notes on a step begin."""
MOST_CORRECTION = 10
_DOUBTFUL_CORRECTION = 1.5


def correct(cluster: Cluster, plan: Plan, seconds: float, notes: list[str]) -> tuple[Cluster, Fit]:
    """The plan ran with its own launcher and kernels, perhaps on a part of the cluster."""
    ran_on = load_cluster(plan.cluster, allow_files=False)
    per_node = node_size(ran_on)
    try:
        part = resized(cluster, units_of(cluster, ran_on.devices // per_node, per_node))
    except InputError as error:
        raise InputError(f"The plan is for other hardware: {error}") from error
    if ran_on.device.name != cluster.device.name:
        notes.append(f"The plan was made for {ran_on.device.name}, and is taken to have run on this device.")

    def predicted(correction: float) -> float:
        moved = plan.model_copy(update={"cluster": with_correction(part, correction).to_dict()})
        return step_seconds_of(priced_routes(moved))

    plain = predicted(1)
    factor = seconds / plain
    took, expected = format_seconds(seconds), format_seconds(plain)
    subject = f"The step took {took}, {factor:.3g} times the predicted {expected}."
    if abs(math.log(factor)) > math.log(MOST_CORRECTION):
        raise InputError(f"{subject} Check the unit, and that it is one optimizer step of this plan.")
    if abs(math.log(factor)) > math.log(_DOUBTFUL_CORRECTION):
        notes.append(
            f"{subject} One factor cannot say what is off, so plans may be misranked. Measure the links."
        )
    before = predicted(cluster.device.correction)
    fit = Fit(STEP, 1, abs(before / seconds - 1), abs(predicted(factor) / seconds - 1))
    return with_correction(cluster, factor), fit


def with_correction(cluster: Cluster, correction: float) -> Cluster:
    return replace(cluster, device=replace(cluster.device, correction=correction))
