"""From a workload and a cluster to a Plan."""

import math
import time
from dataclasses import replace

from shardplan.cluster import Cluster, Mesh
from shardplan.errors import InputError, NoFitError
from shardplan.plans.findings import Baseline, SolverReport
from shardplan.plans.plan import Plan
from shardplan.plans.setting import Setting
from shardplan.plans.words import nearest_recipe
from shardplan.plans.workload import Workload
from shardplan.plans.writing import write_plan
from shardplan.search import candidates
from shardplan.search.advice import no_fit_message
from shardplan.search.progress import Progress, silent
from shardplan.search.searcher import RECIPE_MARGIN, Found, Searcher


def find_plan(
    workload: Workload, cluster: Cluster, identity: str, progress: Progress, *, estimate: bool = False
) -> Plan:
    """With `estimate`, the recipe is taken as it is, and is reported even if it does not fit."""
    started = time.monotonic()
    searcher = Searcher(workload.options.time_limit, progress)
    mesh = candidates.given_mesh(workload, cluster)
    settings = _asked_for(workload, cluster, mesh, estimate)
    for index in workload.program.parameters:  # a bad pin is refused before any work
        workload.pinned(index, min(len(setting.mesh.shape) for setting in settings))
    if workload.options.recipe is None:
        baselines, best = _baselines(searcher, workload, cluster, mesh)
        if (
            best
            and mesh is None
            and all(setting.mesh != best.simulation.setting.mesh for setting in settings)
        ):
            settings += candidates.free_settings(workload, best.simulation.setting.mesh)
        found = searcher.fastest(settings, "Searching", best)
        best = found if found is None or found is best else _plainest(searcher, found)
        bounds = dict(searcher.bounds)
    else:
        best = searcher.fastest(settings, "Searching")
        bounds = dict(searcher.bounds)
        pinned_mesh = settings[0].mesh if workload.pins else mesh
        baselines, _ = _baselines(
            Searcher(workload.options.time_limit, silent), workload, cluster, pinned_mesh
        )
    if best is None:
        searcher.say("Nothing fits; looking for what would")
        best = searcher.smallest(settings)
        if not estimate and not best.simulation.fits:
            raise NoFitError(no_fit_message(best.simulation))
    report = _report(searcher, bounds, best, time.monotonic() - started)
    return write_plan(best.simulation, identity, baselines, report)


def _plainest(searcher: Searcher, found: Found) -> Found:
    """The recipe that a plan most resembles, if that is about as fast; else the plan."""
    setting = found.simulation.setting
    nearest = nearest_recipe(found.simulation.routes)
    if nearest is None:
        return found
    plain = searcher.fastest([replace(setting, roles=nearest[0], recipe=nearest[1])], "Simplifying")
    return plain if plain and plain.step_seconds * (1 - RECIPE_MARGIN) <= found.step_seconds else found


def _asked_for(workload: Workload, cluster: Cluster, mesh: Mesh | None, estimate: bool) -> list[Setting]:
    degrees = workload.options.recipe
    if degrees is None:
        meshes = [mesh] if mesh else candidates.usual_meshes(workload, cluster)
        if settings := [setting for each in meshes for setting in candidates.free_settings(workload, each)]:
            return settings
        raise InputError(f"No plan can run: {candidates.why_no_passes(workload, 1)}.")
    if not estimate:
        recipes = candidates.completions(degrees, workload, cluster, mesh)
        return [
            setting
            for recipe in recipes
            for setting in candidates.recipe_settings(workload, cluster, recipe, mesh)
        ]
    recipe = candidates.exact_recipe(degrees, cluster)
    if settings := candidates.recipe_settings(workload, cluster, recipe, mesh):
        return settings
    raise InputError(f"The recipe {recipe} cannot run: {candidates.why_not(workload, recipe, mesh)}.")


def _baselines(
    searcher: Searcher, workload: Workload, cluster: Cluster, mesh: Mesh | None
) -> tuple[list[Baseline], Found | None]:
    """Each usual recipe at its best, under the same mesh, pins and limit as the plan; and the fastest of them."""
    baselines, best = [], None
    for name, recipes in candidates.baseline_recipes(workload, cluster, mesh).items():
        settings = [
            setting
            for recipe in recipes
            for setting in candidates.recipe_settings(workload, cluster, recipe, mesh)
        ]
        if not settings:
            note = candidates.why_not(workload, recipes[-1], mesh)
            baselines.append(Baseline(name=name, step_seconds=None, fits=False, note=note))
            continue
        found = searcher.fastest(settings, name) or searcher.smallest(settings)
        simulation, setting = found.simulation, found.simulation.setting
        baselines.append(
            Baseline(
                name=name,
                step_seconds=simulation.step_seconds,
                fits=simulation.fits,
                peak_bytes=simulation.peak.nbytes,
                recipe=setting.recipe.to_dict() if setting.recipe else None,
                micro_batch=setting.micro_batch,
                recompute=setting.recompute_text,
            )
        )
        if simulation.fits and (best is None or found.step_seconds < best.step_seconds):
            best = found
    return baselines, best


def _report(searcher: Searcher, bounds: dict[Setting, float], best: Found, seconds: float) -> SolverReport:
    chosen, solution = best.simulation.setting, best.solution

    def is_rival(setting: Setting) -> bool:
        """The same choice with more freedom, or one on the same mesh that time did not allow."""
        same = all(
            getattr(setting, name) == getattr(chosen, name) for name in ("data_axes", "passes", "recompute")
        )
        return setting.mesh == chosen.mesh and (
            (same and not setting.recipe) or setting in searcher.unfinished
        )

    least = min([solution.lower_bound, *(bound for setting, bound in bounds.items() if is_rival(setting))])
    return SolverReport(
        gap=max(0.0, 1 - least / solution.cost) if 0 < solution.cost < math.inf else 0.0,
        bound_seconds=min(best.step_seconds, *bounds.values()),
        seconds=seconds,
        candidates=len(bounds),
        timed_out=bool(searcher.unfinished),
    )
