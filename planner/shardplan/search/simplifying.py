"""Gives plain recipes their chance against the plans that the solver found.

The solver's time is only a floor: it leaves out the host's work and the latency of odd buckets. So a recipe,
whose options are among the solver's, may still simulate faster. And launchers can run a recipe.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from shardplan.plans.recipe import DEGREES, Recipe, degrees_of
from shardplan.plans.setting import DATA, DATA_ROLES
from shardplan.plans.words import nearest_recipe
from shardplan.search.candidates import Family
from shardplan.search.exploring import rounded
from shardplan.search.outcomes import Brief
from shardplan.search.searcher import GAP, Found, Searcher, recipe_margin

LOOSE = 0.03
"""A step this far above its bound gives reason to try more recipes than those near the best free plan."""
FAMILIES_TRIED = 5


def simplified(searcher: Searcher, best: Found) -> Found:
    free = sorted(
        (each for each in searcher.found if not each.family.recipe), key=lambda each: each.step_seconds
    )
    plain: list[Family] = []
    if free and (nearest := nearest_recipe(free[0].simulation.routes)):
        plain += [replace(free[0].family, roles=nearest[0], recipe=nearest[1])]
        plain += _stages(free[0].family, nearest[0])
    bounds = {
        family: min(outcome.busy_bounds or outcome.bounds)
        for family, outcome in searcher.outcomes.items()
        if not family.recipe
    }
    hopeful = [family for family, bound in bounds.items() if bound < best.step_seconds * (1 - LOOSE)]
    for family in sorted(hopeful, key=lambda each: (len(each.roles), rounded(bounds[each])))[:FAMILIES_TRIED]:
        plain += (each for roles in _roles(family) for each in _stages(family, roles))
    fresh = [family for family in dict.fromkeys(plain) if family not in searcher.outcomes]
    cutoff = (
        best.step_seconds * (1 - GAP)
        if best.family.recipe
        else best.step_seconds / (1 - recipe_margin(best.finding))
    )
    searcher.fastest(fresh, "Simplifying", brief=Brief(cutoff, GAP, searcher.deadline))
    recipes = [each for each in searcher.found if each.family.recipe and each.step_seconds < cutoff]
    return min(recipes, key=lambda each: each.step_seconds, default=best)


def _roles(family: Family) -> Iterator[tuple[str, ...]]:
    """Each way to read a family's axes as those of a recipe, in a recipe's order."""
    splits = ("cp", "ulysses", "tp") if family.workload.tokens_per_sample else ("tp",)
    for roles in itertools.product(*(DATA_ROLES[1:] if role == DATA else splits for role in family.roles)):
        if list(roles) == sorted(roles, key=DEGREES.index) and not {"cp", "ulysses"} <= set(roles):
            yield roles


def _stages(family: Family, roles: tuple[str, ...]) -> Iterator[Family]:
    degrees = degrees_of(roles, family.mesh.shape)
    zeros, parallels = (3, 2, 1) if degrees.get("shard", 1) > 1 else (3,), (1, 0) if "tp" in degrees else (0,)
    for zero, sp in itertools.product(zeros, parallels):
        yield replace(family, roles=roles, recipe=Recipe(**degrees, zero=zero, sp=sp))
