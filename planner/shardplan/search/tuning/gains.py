"""What each technique gained: the steps from the best plain recipe to the plan."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardplan.costs.launcher_profiles import profile_of
from shardplan.plans.findings import Baseline, Gain
from shardplan.pricing.prices import Prices
from shardplan.search.searcher import Found, Searcher
from shardplan.simulator.simulation import simulate

NOTABLE = 0.001


def gains(searcher: Searcher, baselines: Sequence[Baseline]) -> list[Gain]:
    """The first is the fastest baseline, under 1F1B and without overlap. None if no baseline fits."""
    if not (plain := searcher.plain) or not any(each.fits for each in baselines):
        return []
    start = min(plain, key=lambda each: each.step_seconds)
    steps = [("overlap", start.step_seconds)]
    steps.append(
        ("schedule", min(each.step_seconds for each in baselines if each.fits and each.step_seconds))
    )
    before = math.inf
    for each in sorted(plain, key=lambda each: each.step_seconds):
        if each.step_seconds < before:  # no plan gets faster without overlap
            before = min(before, _without_overlap(each))
    listed = [Gain(technique="best plain recipe", step_seconds=before, speedup=1)]
    for technique, seconds in steps + searcher.credits:
        if abs(before / seconds - 1) > NOTABLE:
            listed.append(Gain(technique=technique, step_seconds=seconds, speedup=before / seconds))
            before = seconds
    return listed


def _without_overlap(found: Found) -> float:
    routes, workload = found.simulation.routes, found.config.workload
    if (profile := profile_of(workload.options.launcher, "none")) == workload.profile:
        return found.step_seconds
    config = replace(found.config, workload=replace(workload, profile=profile))
    return simulate(
        Prices(config, routes.prices.tables), replace(routes.sharding, config=config)
    ).step_seconds
