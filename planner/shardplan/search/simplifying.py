"""Gives plain recipes their chance against the plans that the solver found.

The solver's time is only a floor: it leaves out the host's work and the latency of odd buckets. So a recipe,
whose options are among the solver's, may still simulate faster. And launchers can run a recipe.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from shardplan.plans.summary import nearest_recipe
from shardplan.search.bounds.family_bounds import rounded
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.recipes import expert_degrees, variants
from shardplan.search.outcomes import Brief
from shardplan.search.searcher import GAP, Found, Searcher, recipe_margin
from shardplan.sharding.config import DATA, DATA_ROLES, MODEL, STAGES
from shardplan.sharding.recipe import EXPERT_ROLES, ROLES, Recipe, degrees_of

LOOSE = 0.03
"""A step this far above its bound gives reason to try more recipes than those near the best free plan."""
FAMILIES_TRIED = 5


def simplified(searcher: Searcher, best: Found) -> Found:
    free = sorted((each for each in searcher.found if not each.family.recipe), key=lambda each: each.standing)
    plain: list[Family] = []
    if free and (nearest := nearest_recipe(free[0].simulation.routes)):
        plain += [replace(free[0].family, roles=nearest[0], recipe=nearest[1])]
        plain += _recipes(free[0].family, nearest[0])
    bounds = {
        family: min(outcome.busy_bounds or outcome.bounds)
        for family, outcome in searcher.outcomes.items()
        if not family.recipe
    }
    hopeful = [family for family, bound in bounds.items() if bound < best.step_seconds * (1 - LOOSE)]
    for family in sorted(hopeful, key=lambda each: (len(each.roles), rounded(bounds[each])))[:FAMILIES_TRIED]:
        plain += (each for roles in _roles(family) for each in _recipes(family, roles))
    fresh = [
        family
        for family in dict.fromkeys(plain)
        if family not in searcher.outcomes and _splits_experts(family)
    ]
    cutoff = (
        best.standing * (1 - GAP) if best.family.recipe else best.standing / (1 - recipe_margin(best.finding))
    )
    searcher.fastest(fresh, "Simplifying", brief=Brief(cutoff, GAP, searcher.deadline))
    recipes = [each for each in searcher.found if each.family.recipe and each.standing < cutoff]
    return min(recipes, key=lambda each: each.standing, default=best)


def _roles(family: Family) -> Iterator[tuple[str, ...]]:
    """Each way to read a family's axes as those of a recipe, in a recipe's order."""
    splits = ("cp", "ulysses", "tp") if family.workload.tokens_per_sample else ("tp",)
    data = [role for role in ROLES if role in DATA_ROLES]
    if not family.workload.expert_counts:
        data = [role for role in data if role not in EXPERT_ROLES]
    ways = {DATA: tuple(data), MODEL: splits, STAGES: (STAGES,)}
    for roles in itertools.product(*(ways[role] for role in family.roles)):
        if list(roles) == sorted(roles, key=ROLES.index) and not {"cp", "ulysses"} <= set(roles):
            yield roles


def _recipes(family: Family, roles: tuple[str, ...]) -> list[Family]:
    return variants(
        replace(family, roles=roles, recipe=Recipe(**degrees_of(roles, family.mesh.full_shape))), {}
    )


def _splits_experts(family: Family) -> bool:
    """Whether its `ep` divides the experts, and lies on the axes on which its recipe would put it."""
    recipe = family.recipe
    assert recipe is not None
    in_order = "replicate_ep" not in family.roles or "shard" not in family.roles
    return in_order and recipe.ep in expert_degrees(family.workload, recipe.ep)
