"""Gives up a little speed for less memory: a gain of 1% is within the prediction's error, and gigabytes are not."""

import math
from collections.abc import Sequence

from shardplan.plans.findings import Baseline
from shardplan.search.candidates.families import Family
from shardplan.search.outcomes import SearchLimits
from shardplan.search.searcher import GAP, Found, Searcher

SLOWER_BY = 0.01
LEANER_BY = 0.05
"""Of a plan's peak; a smaller difference counts as none."""
LEAST_SAVING = 0.01
"""Of the device's memory."""
FIRST_STEP, LONGEST_STEP = 0.9, 0.5
FAMILIES_TRIED = 3


def leanest_near(searcher: Searcher, best: Found, baselines: Sequence[Baseline]) -> Found:
    """The leanest plan within 1% of `best` and the baselines, or `best` if that saves little. Of equals, a recipe."""
    least_saving = LEAST_SAVING * best.family.cluster.device.memory_bytes
    if best.peak_bytes <= least_saving:
        return best
    slowest = min(best.step_seconds, fastest_baseline(baselines)) * (1 + SLOWER_BY)

    def near() -> list[Found]:
        """A pipeline must still win by its margin."""
        most = best.ranking_seconds * (1 + SLOWER_BY)
        fast = (each for each in searcher.counted() if each.step_seconds <= slowest)
        return [best, *(each for each in fast if each.ranking_seconds <= most)]

    def least_bytes() -> int:
        return min(each.peak_bytes for each in near())

    step, families = FIRST_STEP, _families(near())
    while (peak := least_bytes()) > least_saving and not searcher.is_late():
        cutoff = slowest * best.ranking_seconds / best.step_seconds
        limits = SearchLimits(cutoff, GAP, searcher.deadline, min(step * peak, peak - least_saving))
        for family in families:
            if least_bytes() == peak:
                searcher.fastest([family], "Looking for a leaner plan", counts=False, limits=limits)
        if least_bytes() < peak:
            step = max(step**2, LONGEST_STEP)
        elif step < FIRST_STEP:
            step = FIRST_STEP
        else:
            break
    leanest = [each for each in near() if each.peak_bytes * (1 - LEANER_BY) <= least_bytes()]
    chosen = min(leanest, key=lambda each: (each is not best, not each.family.recipe, each.ranking_seconds))
    return chosen if best.peak_bytes - chosen.peak_bytes >= least_saving else best


def fastest_baseline(baselines: Sequence[Baseline]) -> float:
    return min((each.step_seconds for each in baselines if each.fits and each.step_seconds), default=math.inf)


def is_passed_over(seconds: float, peak_bytes: int, *, chosen_seconds: float, chosen_bytes: int) -> bool:
    """Whether a plan is faster than the chosen one, but by too little to be worth its larger peak."""
    return seconds < chosen_seconds <= seconds * (1 + SLOWER_BY) and peak_bytes > chosen_bytes


def _families(near: Sequence[Found]) -> list[Family]:
    """Those of the best plan and of the leanest others, recipes first."""
    best, *others = near
    ordered = [best, *sorted(others, key=lambda each: each.peak_bytes)]
    families = list(dict.fromkeys(each.family for each in ordered))[:FAMILIES_TRIED]
    return sorted(families, key=lambda family: not family.recipe)
