"""Sizes the prefetch, and the gradients in flight, to the link's idle time and the spare memory."""

from dataclasses import replace

from shardplan.pricing.prices import Prices
from shardplan.search.searcher import GAP, Found, Searcher
from shardplan.simulator.simulation import Simulation, simulate

DISTANCES = (2, 4, 8, 16)


def tune_background(searcher: Searcher, best: Found) -> Found:
    """Doubles each for as long as that fits and a wait is left to gain, and keeps the shortest that is as good."""
    run, budget = best.simulation, searcher.budget(best.family)
    if not run.config.workload.profile.overlaps_stages or run.config.workload.options.launcher:
        return best
    for name in ("prefetch", "reducing"):
        for distance in (each for each in DISTANCES if each < 2 * len(run.routes.structure.groups)):
            if run.timing.exposed_seconds < GAP * run.step_seconds or searcher.is_late():
                break
            tried = _with(run, name, distance)
            if tried.charged_bytes > budget:
                break
            if tried.step_seconds < run.step_seconds * (1 - GAP):
                run = tried
    return best.improved(run)


def _with(run: Simulation, name: str, distance: int) -> Simulation:
    config = (
        replace(run.config, prefetch=distance)
        if name == "prefetch"
        else replace(run.config, reducing=distance)
    )
    return simulate(Prices(config, run.routes.prices.tables), replace(run.routes.sharding, config=config))
