"""Gives plain recipes their chance against the plans that the solver found.

The solver's time is a lower bound: it leaves out part of the host's work, and the latency of odd buckets. So a recipe,
whose options are among the solver's, may still simulate faster. And launchers can run a recipe.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardplan.plans.summary import Technique, axis_uses, expert_axes
from shardplan.search.bounds.lower_bounds import rounded
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.recipes import expert_degrees, variants
from shardplan.search.outcomes import SearchLimits
from shardplan.search.searcher import GAP, Found, Searcher, recipe_margin
from shardplan.sharding.recipe import ROLES, Recipe
from shardplan.sharding.roles import DATA_ROLES, EXPERT_ROLES, SEQUENCE_ROLES, WITH_EXPERTS, AxisRole

LOOSE = 0.03
"""A step this far above its bound gives reason to try more recipes than those near the best free plan."""
FAMILIES_TRIED = 5
_AS_RECIPE: dict[Technique, tuple[AxisRole, dict[str, int]]] = {
    Technique.DDP: (AxisRole.REPLICATE, {}),
    Technique.ZERO_1: (AxisRole.SHARD, {"zero": 1}),
    Technique.ZERO_2: (AxisRole.SHARD, {"zero": 2}),
    Technique.FSDP: (AxisRole.SHARD, {"zero": 3}),
    Technique.TP: (AxisRole.TP, {}),
    Technique.TP_SP: (AxisRole.TP, {"sp": 1}),
    Technique.CP: (AxisRole.CP, {}),
    Technique.ULYSSES: (AxisRole.ULYSSES, {}),
}


def simplified(searcher: Searcher, best: Found) -> Found:
    free = [each for each in searcher.found if not each.family.recipe]
    fastest = min(free, key=lambda each: each.ranking_seconds, default=None)
    plain = _nearest_recipes(fastest) if fastest else []
    bounds = {
        family: min(outcome.busy_bounds or outcome.bounds)
        for family, outcome in searcher.outcomes.items()
        if not family.recipe
    }
    hopeful = [family for family, bound in bounds.items() if bound < best.step_seconds * (1 - LOOSE)]
    for family in sorted(hopeful, key=lambda each: (len(each.roles), rounded(bounds[each])))[:FAMILIES_TRIED]:
        plain += (each for roles in _roles(family) for each in variants(_with_roles(family, roles), {}))
    fresh = [each for each in dict.fromkeys(plain) if each not in searcher.outcomes and _splits_experts(each)]
    cutoff = best.ranking_seconds * (1 - GAP if best.family.recipe else 1 / (1 - recipe_margin(best.finding)))
    searcher.fastest(fresh, "Simplifying", limits=SearchLimits(cutoff, GAP, searcher.deadline))
    recipes = [each for each in searcher.found if each.family.recipe and each.ranking_seconds < cutoff]
    return min(recipes, key=lambda each: each.ranking_seconds, default=best)


def _nearest_recipes(found: Found) -> list[Family]:
    """The recipe of the roles that a plan's axes mostly play, and its variants."""
    routes = found.simulation.routes
    config, experts, roles = routes.config, expert_axes(routes), []
    keys: dict[str, int] = {}
    for axis, size in enumerate(config.mesh.shape):
        technique = axis_uses(routes, axis)[0][0].technique if size > 1 else Technique.DDP
        if technique not in _AS_RECIPE:
            return []
        role, more = _AS_RECIPE[technique]
        if config.roles[axis] is AxisRole.PP:
            role = AxisRole.PP
        elif axis in experts:
            role = WITH_EXPERTS[role]
        roles.append(role)
        keys |= more
    if not _splits_experts(_with_roles(found.family, roles)):
        roles = [role if role in DATA_ROLES else role.plain for role in roles]
    return [_with_roles(found.family, roles, **keys), *variants(_with_roles(found.family, roles), {})]


def _roles(family: Family) -> Iterator[tuple[AxisRole, ...]]:
    """Each way to read a family's axes as those of a recipe, in a recipe's order."""
    splits = [*SEQUENCE_ROLES, AxisRole.TP] if family.workload.tokens_per_sample else [AxisRole.TP]
    data = [role for role in ROLES if role in DATA_ROLES]
    if family.workload.expert_counts:
        splits.append(AxisRole.TP_EP)
    else:
        data = [role for role in data if role not in EXPERT_ROLES]
    ways: dict[AxisRole, Sequence[AxisRole]] = {AxisRole.DATA: data, AxisRole.MODEL: splits}
    for roles in itertools.product(*(ways.get(role, [role]) for role in family.roles)):
        if list(roles) == sorted(roles, key=ROLES.index) and not set(SEQUENCE_ROLES) <= set(roles):
            yield roles


def _with_roles(family: Family, roles: Sequence[AxisRole], **keys: int) -> Family:
    recipe = Recipe.of_axes(roles, family.mesh.full_shape, **keys)
    return replace(family, roles=tuple(roles), recipe=recipe)


def _splits_experts(family: Family) -> bool:
    """Whether its `ep` divides the experts, and lies on the axes on which its recipe would put it."""
    recipe = family.recipe
    assert recipe is not None
    in_order = recipe.has_axes(family.roles, family.mesh.full_shape)
    return in_order and recipe.ep in expert_degrees(family.workload, recipe.ep)
