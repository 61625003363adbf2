"""Which recipes to try: the usual ones as baselines, and all that complete what a user has fixed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardplan.cluster import MAX_AXES, Cluster, Mesh
from shardplan.errors import InputError
from shardplan.launchers import launcher_named
from shardplan.plans.recipe import DEGREES, Recipe, divisors, factorings, spell
from shardplan.plans.workload import Workload
from shardplan.search.candidates import Family, recipe_family, why_not
from shardplan.search.meshes import group_sizes, level_sizes, respects_levels

NODES_TO_A_SHARD_GROUP = (4, 16, 64)


def baseline_recipes(workload: Workload, cluster: Cluster, mesh: Mesh | None) -> dict[str, list[Recipe]]:
    """The usual recipes, each with the degrees over which it is tuned."""
    devices, inner = cluster.devices, group_sizes(mesh.shape if mesh else level_sizes(cluster))
    if mesh is None:
        hybrid = inner[:-1] or divisors(devices)[-2:-1]
        least_tp = devices // math.gcd(workload.batch, devices)
        parallel = sorted({*(size for size in divisors(inner[0]) if size <= 16), least_tp})
    else:
        hybrid, parallel = inner[:-1], inner
    recipes = {
        "DDP": [Recipe(replicate=devices)],
        "FSDP": [Recipe(shard=devices)] * (devices > 1),
        "HSDP": [Recipe(replicate=devices // size, shard=size) for size in hybrid if size > 1],
        "FSDP+TP+SP": [Recipe(shard=devices // size, tp=size, sp=1) for size in parallel if size > 1],
    }
    return {name: found for name, found in recipes.items() if found}


def exact_recipe(degrees: Mapping[str, int], cluster: Cluster) -> Recipe:
    recipe = Recipe(**degrees)
    if recipe.devices != cluster.devices:
        rest, left = divmod(cluster.devices, recipe.devices)
        mended = {**degrees, "shard": recipe.shard * rest}
        raise InputError(
            f"The recipe {spell(degrees)} takes {recipe.devices} devices, but {cluster.name} has {cluster.devices}. "
            f"The degrees must multiply to that{'' if left else f', as in {spell(mended)}'}."
        )
    return recipe


def completions(
    degrees: Mapping[str, int], workload: Workload, cluster: Cluster, mesh: Mesh | None
) -> list[Family]:
    """The recipes with these keys, plainest first. They respect the cluster's levels, if any that does can run."""
    rest, left = divmod(cluster.devices, Recipe(**degrees).devices)
    open_keys = [key for key in DEGREES if key not in degrees]
    if left or (rest > 1 and not open_keys):
        exact_recipe(degrees, cluster)
    every = [
        Recipe(**degrees, **dict(zip(open_keys, sizes, strict=True)))
        for sizes in factorings(rest, len(open_keys))
    ]
    runnable = [
        family
        for recipe in sorted(every, key=lambda recipe: (len(recipe.axes), recipe.replicate))
        if len(recipe.axes) <= MAX_AXES and _is_sensible(recipe, degrees, workload)
        if (family := recipe_family(workload, cluster, recipe, mesh))
    ]
    if not runnable:
        raise InputError(f"No recipe with {spell(degrees)} can run: {why_not(workload, every[-1], mesh)}.")
    aligned = [family for family in runnable if respects_levels(family.mesh.shape, cluster)]
    return [
        Family(workload, family.mesh, family.roles, Recipe(**{**recipe.to_dict(), "zero": zero, "sp": sp}))
        for family in aligned or runnable
        if (recipe := family.recipe)
        for zero in ([3, 2, 1] if recipe.shard > 1 and "zero" not in degrees else [recipe.zero])
        for sp in ([1, 0] if recipe.tp > 1 and "sp" not in degrees else [recipe.sp])
    ]


def _is_sensible(recipe: Recipe, degrees: Mapping[str, int], workload: Workload) -> bool:
    """Unasked, a sequence is split only if there is one, and in one way."""
    ways = [key for key in ("cp", "ulysses") if getattr(recipe, key) > 1]
    return all(key in degrees for key in ways) or (len(ways) == 1 and bool(workload.tokens_per_sample))


def usual(families: Sequence[Family]) -> list[Family]:
    """Those that people run, if there are any: tensor parallelism within a node, and few shard degrees."""
    cluster = families[0].mesh.cluster
    inner = group_sizes(level_sizes(cluster))

    def is_usual(recipe: Recipe) -> bool:
        group = recipe.devices // recipe.replicate
        aligned = recipe.shard == 1 or group in (
            *inner,
            *(inner[0] * nodes for nodes in NODES_TO_A_SHARD_GROUP),
        )
        return aligned and recipe.ulysses == 1 and recipe.tp <= max(inner[0], 8) and recipe.zero != 2

    return [family for family in families if family.recipe and is_usual(family.recipe)] or list(families)


def expressible(families: Sequence[Family]) -> list[Family]:
    """Those with a setting that the workload's launcher can run, held to such settings."""
    if not families or (name := families[0].workload.options.launcher) is None:
        return list(families)
    held = [replace(family, launcher=launcher_named(name)) for family in families]
    return [family for family in held if any(any(family.allowed(row)) for row in range(len(family.rows)))]


def objection(family: Family) -> str | None:
    """Why the workload's launcher cannot run a family's plainest setting."""
    name = family.workload.options.launcher
    return name and launcher_named(name).objection(family.setting(0, 0))
