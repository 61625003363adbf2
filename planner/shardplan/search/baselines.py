"""What a plan is shown beside: the usual recipes, other ways to shard, and leaner plans."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from shardplan.cluster import Cluster, Mesh
from shardplan.plans.findings import Alternative, Baseline
from shardplan.search.bounds.lower_bounds import family_bound, rounded
from shardplan.search.candidates import recipes
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.pipelines import has_default_cuts
from shardplan.search.leaner import LEANER_BY
from shardplan.search.outcomes import SearchLimits
from shardplan.search.search_family import ROUGH_GAP
from shardplan.search.searcher import Found, Searcher
from shardplan.search.tuning.split_schedules import with_split_schedules
from shardplan.sharding.pipeline import Schedule
from shardplan.sharding.workload import Workload

MAX_ALTERNATIVES = 3
WITHIN = 1.5
"""A plan slower than this multiple of the best is no alternative."""
LEANER_SHARES = (0.75, 0.5, 0.25)
LEANER_WITHIN = 3
COARSE_GAP = 0.03


def baselines(
    searcher: Searcher, workload: Workload, cluster: Cluster, mesh: Mesh | None, *, counts: bool
) -> Iterator[Baseline]:
    """Each usual recipe at its best, under the same mesh, pins, limit and launcher as the plan."""
    for name, tuned in recipes.baseline_recipes(workload, cluster, mesh).items():
        every = []
        for recipe in tuned:  # of a pipeline's interleavings, the least and the most
            ways = list(filter(has_default_cuts, recipes.recipe_families(workload, cluster, recipe, mesh)))
            every += ways[:1] + ways[1:][-1:]
        if not (families := recipes.expressible(every)):
            note = recipes.objection(every[-1]) if every else recipes.why_not(workload, tuned[-1], mesh)
            yield Baseline(name=name, step_seconds=None, fits=False, note=note)
            continue
        limits = SearchLimits(math.inf, ROUGH_GAP, searcher.deadline) if families[0].pipeline else None
        plain = searcher.fastest(families, name, counts=counts, limits=limits)
        searcher.plain += [plain] if plain else []
        found = with_split_schedules(searcher, families, plain, counts=counts, limits=limits)
        found = found or searcher.smallest(families)
        fits = found.peak_bytes <= searcher.budget(found.family)
        is_close = not fits and found.peak_bytes <= found.config.tensor_limit_bytes
        note = "it leaves less memory free than the plan must" if is_close else None
        yield Baseline(name=name, fits=fits, note=note, **_figures(found))


def look_around(searcher: Searcher, families: Sequence[Family], best: Found) -> None:
    """Roughly solves the families with the lowest bounds, and under smaller limits those of two plans.

    The search itself drops a candidate as soon as it cannot win, so it would leave little to compare.
    """
    if searcher.is_late():
        return
    seen = {_kind(found.family) for found in searcher.found}
    runners_up: dict[Hashable, Family] = {}
    bounds = {family: rounded(family_bound(family, searcher.deadline)) for family in families}
    for family in sorted(families, key=lambda family: (bounds[family], len(family.roles))):
        if (family.recipe or len(family.model_axes) < 2) and not family.busy and _kind(family) not in seen:
            runners_up.setdefault(_kind(family), family)
    budget, multipliers = searcher.budget(best.family), best.finding.multipliers
    limits = SearchLimits(best.step_seconds * WITHIN, COARSE_GAP, searcher.deadline, budget, multipliers)
    most = 2 * MAX_ALTERNATIVES if families[0].recipe else MAX_ALTERNATIVES
    tasks = [(family, limits) for family in list(runners_up.values())[:most]]
    fitting = searcher.counted()
    leanest = min(fitting, key=lambda found: found.peak_bytes, default=best)
    tries = [*((best.family, share) for share in LEANER_SHARES), (leanest.family, LEANER_SHARES[1])]
    for family, share in dict.fromkeys(tries):
        limit = share * best.peak_bytes
        known = [found.step_seconds for found in fitting if found.peak_bytes <= limit]
        cutoff = min(known, default=best.step_seconds * LEANER_WITHIN)
        tasks.append((family, SearchLimits(cutoff, COARSE_GAP, searcher.deadline, limit)))
    searcher.sample(tasks, "Looking for alternatives and leaner plans")


def alternatives(found: Sequence[Found], best: Found, fastest: Found) -> list[Alternative]:
    """The plan that a leaner one was preferred to, and the fastest of each other way to shard."""
    kinds, summaries = {_kind(best.family), _kind(fastest.family)}, {best.summary, fastest.summary}
    listed = [] if fastest is best else [described(fastest)]
    for each in sorted(found, key=lambda each: each.step_seconds):
        if len(listed) == MAX_ALTERNATIVES or each.step_seconds > WITHIN * best.step_seconds:
            break
        if _kind(each.family) not in kinds and each.summary not in summaries:
            listed.append(described(each))
            kinds.add(_kind(each.family))
            summaries.add(each.summary)
    return listed


def tradeoff(found: Sequence[Found], best: Found) -> list[Alternative]:
    """The best plan, and then the fastest found that is clearly leaner than the one before."""
    front, lightest = [], math.inf
    for each in [best, *sorted(found, key=lambda each: each.step_seconds)]:
        if each.peak_bytes < lightest * (1 - LEANER_BY):
            front.append(each)
            lightest = each.peak_bytes
    return [described(each) for each in front]


def _kind(family: Family) -> Hashable:
    """Ways to shard differ in how they split the model, or in a recipe's degrees."""
    if family.recipe:
        return family.recipe.axes
    return family.mesh.stages, *sorted(family.mesh.shape[axis] for axis in family.model_axes)


def described(found: Found) -> Alternative:
    mesh, figures = found.family.mesh, _figures(found)
    return Alternative(summary=found.summary, mesh=list(mesh.full_shape), stages=mesh.stages, **figures)


def _figures(found: Found) -> dict[str, Any]:
    """The fields that a Baseline and an Alternative share."""
    config = found.config
    return {
        "step_seconds": found.step_seconds,
        "peak_bytes": found.finding.peak_bytes,
        "recipe": config.recipe.to_dict() if config.recipe else None,
        "micro_batch": config.micro_batch,
        "recompute": config.recompute_text,
        "interleave": config.pipeline.interleave if config.pipeline else 1,
        "schedule": (config.pipeline.schedule if config.pipeline else Schedule.ONE_F_ONE_B).value,
    }
