"""Which recipes to try: the usual ones as baselines, and all that complete what a user has fixed."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from shardplan.cluster import MAX_AXES, Cluster, Mesh
from shardplan.errors import InputError, spell_choices
from shardplan.inputs.shapes import format_shape
from shardplan.launchers import launcher_named
from shardplan.launchers.job import architecture_of
from shardplan.search.candidates.families import Family, why_no_micro_batches
from shardplan.search.candidates.meshes import group_sizes, level_sizes, respects_levels
from shardplan.search.candidates.pipelines import stage_counts, staged
from shardplan.sharding.recipe import DEGREES, ROLES, Recipe, divisors, factorings, spell
from shardplan.sharding.roles import SEQUENCE_ROLES, AxisRole
from shardplan.sharding.workload import Workload

NODES_TO_A_SHARD_GROUP = (4, 16, 64)
LEAST_CP_TOKENS = 4096
"""On each rank, in a pipeline that was not asked for."""
USUAL_STAGE = {"replicate": 1, "ulysses": 1}
"""Fixed at once, since a device count with many divisors has hundreds of thousands of staged recipes."""


def baseline_recipes(workload: Workload, cluster: Cluster, mesh: Mesh | None) -> dict[str, list[Recipe]]:
    """The usual recipes, each with the degrees over which it is tuned."""
    devices, inner = cluster.devices, group_sizes(mesh.shape if mesh else level_sizes(cluster))
    if mesh is None:
        hybrid = inner[:-1] or divisors(devices)[-2:-1]
        least_tp = devices // math.gcd(workload.batch, devices)
        parallel = sorted({*(size for size in divisors(inner[0]) if size <= 16), least_tp})
    else:
        hybrid, parallel = inner[:-1], inner
    megatron = _megatron_recipes(workload, cluster, mesh)
    recipes = {
        "DDP": [Recipe(replicate=devices)],
        "FSDP": [Recipe(shard=devices)] * (devices > 1),
        "HSDP": [Recipe(replicate=devices // size, shard=size) for size in hybrid if size > 1],
        "FSDP+TP+SP": [Recipe(shard=devices // size, tp=size, sp=1) for size in parallel if size > 1],
        "FSDP+EP": [Recipe(shard=devices, ep=ep) for ep in expert_degrees(workload, devices)[1:]],
        f"PP+{'EP' if workload.expert_counts else 'TP'}+ZeRO-1": megatron,
        "PP+TP+EP+ZeRO-1": _folded_recipes(workload, cluster, megatron),
    }
    return {name: found for name, found in recipes.items() if found}


def _megatron_recipes(workload: Workload, cluster: Cluster, mesh: Mesh | None) -> list[Recipe]:
    """Stages of whole nodes, unless others are asked for, and within a node tensor or expert parallelism."""
    node, recipes = level_sizes(cluster)[-1], []
    for pp in stage_counts(workload, cluster, mesh):
        devices = cluster.devices // pp
        if pp > 1 and (devices % node == 0 or workload.options.asked_stages):
            for tp in [1] if workload.expert_counts else divisors(math.gcd(devices, node, 8)):
                shard, degrees = devices // tp, expert_degrees(workload, devices // tp)
                near = max(ep for ep in degrees if ep <= node)
                plain = Recipe(shard=shard, zero=1 if shard > 1 else 3, tp=tp, sp=int(tp > 1), pp=pp)
                recipes += [replace(plain, ep=ep) for ep in sorted({near, degrees[-1]})]
    return recipes


def _folded_recipes(workload: Workload, cluster: Cluster, unfolded: Sequence[Recipe]) -> list[Recipe]:
    """Megatron's way with a large mixture: pairs of ranks split attention, and `ep` is as wide as it can be."""
    recipes = []
    for pp in dict.fromkeys(recipe.pp for recipe in unfolded):
        shard, ep = cluster.devices // pp // 2, expert_degrees(workload, cluster.devices // pp)[-1]
        if ep % 2 == 0 and shard > 1:
            recipes.append(_folded(Recipe(shard=shard, zero=1, tp=2, sp=1, ep=ep, pp=pp)))
    return recipes


def _folded(recipe: Recipe) -> Recipe:
    """With `ep` over the nearest ranks, all of `tp` among them. It has an `etp` only if it needs one to say so."""
    return Recipe.of_axes(*zip(*replace(recipe, etp=1).axes, strict=True), zero=recipe.zero, sp=recipe.sp)


def expert_degrees(workload: Workload, ranks: int) -> list[int]:
    return divisors(math.gcd(ranks, *workload.expert_counts)) if workload.expert_counts else [1]


def check_experts(workload: Workload, cluster: Cluster) -> None:
    ep, name, counts = workload.options.degrees.get("ep", 1), workload.graph.name, workload.expert_counts
    if ep > 1 and not counts:
        raise InputError(f"{name} has no experts for ep={ep} to split. Only ep=1 works for it.")
    if "etp" in workload.options.degrees and not counts:
        raise InputError(f"{name} has no experts, so its recipe takes no etp.")
    if ep not in (degrees := expert_degrees(workload, cluster.devices)):
        raise InputError(
            f"ep={ep} must divide both the {' and '.join(map(str, counts))} experts in a layer of {name} and the "
            f"{cluster.devices:,} devices. It can be {spell_choices(degrees)}."
        )


def recipe_families(
    workload: Workload, cluster: Cluster, recipe: Recipe, mesh: Mesh | None, as_given: bool = False
) -> list[Family]:
    """One, or for a pipeline one for each interleaving. None if it cannot run on this mesh or with this batch."""
    roles = _roles(recipe, mesh) if mesh else tuple(role for role, _ in recipe.axes)
    shape = mesh.shape if mesh else tuple(size for _, size in recipe.axes)
    if roles is None or not recipe.has_ranks_for_experts:
        return []
    if recipe.pp > 1:
        return staged(Family(workload, Mesh.of_stage(shape, cluster), roles, recipe), as_given)
    family = Family(workload, mesh or Mesh(shape, cluster), roles, recipe)
    return [family] if family.micro_batches else []


def _roles(recipe: Recipe, mesh: Mesh) -> tuple[AxisRole, ...] | None:
    """The first way to give the mesh's axes the recipe's roles, which puts tensor parallelism nearest."""
    wanted = dict(recipe.axes)
    usable = [role for role in ROLES[1:] if role in wanted or role is AxisRole.REPLICATE]
    outermost = [AxisRole.PP] if recipe.pp > 1 else usable
    for roles in itertools.product(outermost, *[usable] * (len(mesh.shape) - 1)):
        if recipe.has_axes(roles, mesh.shape):
            return roles
    return None


def why_not(workload: Workload, recipe: Recipe, mesh: Mesh | None) -> str:
    """Why a recipe has no config at all."""
    ranks = recipe.replicate * recipe.shard
    if recipe.tp % recipe.expert_tp:
        return f"etp={recipe.etp} must divide tp={recipe.tp}, of which it is a part"
    if recipe.ep % (spanned := recipe.tp // recipe.expert_tp):
        return f"with etp={recipe.etp}, ep spans {spanned} ranks of tp={recipe.tp}, and must be a multiple of that"
    if not recipe.has_ranks_for_experts:
        free = recipe.devices // recipe.pp // (recipe.etp or 1)
        return (
            f"ep={recipe.ep} must divide the {free} rank{'s' * (free > 1)}{' of a stage' * (recipe.pp > 1)}"
            f"{f' that etp={recipe.etp} leaves' * (recipe.etp > 1)}; "
            f"with them it can be {spell_choices(expert_degrees(workload, free))}"
        )
    if mesh is not None and _roles(recipe, mesh) is None:
        return f"its degrees are not products of the axes of the mesh {format_shape(mesh.shape)}"
    return why_no_micro_batches(workload, ranks, recipe.pp)


def exact_recipe(degrees: Mapping[str, int], cluster: Cluster) -> Recipe:
    """An `ep` that the other degrees leave devices for is taken as more shards, less the model's ranks in it."""
    recipe = Recipe(**degrees)
    rest, left = divmod(cluster.devices, recipe.devices)
    spans = divisors(recipe.tp * recipe.cp * recipe.ulysses)
    if not left and any(recipe.ep == rest * spanned for spanned in spans):
        return replace(recipe, shard=recipe.shard * rest)
    if recipe.devices != cluster.devices:
        mended = {**degrees, "shard": recipe.shard * rest}
        if recipe.ep > 1:
            mended["ep"] = math.gcd(recipe.ep, cluster.devices // recipe.pp)
        raise InputError(
            f"The recipe {spell(degrees)} takes {recipe.devices} device{'s' * (recipe.devices > 1)}, but "
            f"{cluster.name} has {cluster.devices}. "
            f"The degrees must multiply to that{'' if left else f', as in {spell(mended)}'}."
        )
    return recipe


def completions(
    degrees: Mapping[str, int], workload: Workload, cluster: Cluster, mesh: Mesh | None, stages: Sequence[int]
) -> list[Family]:
    """The recipes with these keys and one of these numbers of stages. Of pipelines unasked, the usual ones."""

    def found(in_stages: Mapping[str, int]) -> tuple[list[Family], list[InputError]]:
        families, errors = [], []
        for pp in stages:
            fixed = {**in_stages, **degrees, "pp": pp} if pp > 1 else degrees
            try:
                families += _completions(fixed, workload, cluster, mesh)
            except InputError as error:
                errors.append(error)
        return families, errors

    if len(stages) > 1:
        families, _ = found(USUAL_STAGE)
        if kept := [each for each in families if not each.pipeline or _is_usual_stage(each, degrees)]:
            return kept
    families, errors = found({})
    if not families:
        raise errors[0]
    return families


def _is_usual_stage(family: Family, degrees: Mapping[str, int]) -> bool:
    """But for the keys given: ZeRO-1, and tensor and sequence parallelism within a node."""
    recipe = family.recipe
    assert recipe is not None
    holds = {
        "zero": recipe.zero == 1 or recipe.shard == 1,
        "cp": recipe.cp == 1 or (family.workload.tokens_per_sample or 0) >= recipe.cp * LEAST_CP_TOKENS,
        "tp": recipe.tp <= max(level_sizes(family.cluster)[-1], 8),
        "sp": recipe.sp == 1 or recipe.tp == 1,
    }
    return all(held or key in degrees for key, held in holds.items())


def _completions(
    degrees: Mapping[str, int], workload: Workload, cluster: Cluster, mesh: Mesh | None
) -> list[Family]:
    """Plainest first. They respect the cluster's levels, if any that does can run."""
    rest, left = divmod(cluster.devices, Recipe(**degrees).devices)
    open_keys = [key for key in DEGREES[1:] if key not in degrees]
    if left or (rest > 1 and not open_keys):
        degrees, rest = {**degrees, "shard": exact_recipe(degrees, cluster).shard}, 1
    every = []
    for sizes in factorings(rest, len(open_keys)):
        if sum(size > 1 for size in sizes) <= MAX_AXES:
            recipe = Recipe(**degrees, **dict(zip(open_keys, sizes, strict=True)))
            every += _with_experts(recipe, degrees, workload, cluster)
    sensible = [
        recipe
        for recipe in sorted(every, key=lambda recipe: (len(recipe.axes), recipe.replicate))
        if len(recipe.axes) <= MAX_AXES + (recipe.pp > 1) and _is_sensible(recipe, degrees, workload)
    ]

    def families(recipes: Iterable[Recipe]) -> list[Family]:
        return [family for recipe in recipes for family in recipe_families(workload, cluster, recipe, mesh)]

    runnable = families(each for each in sensible if _may_launch(each, workload)) or families(sensible)
    if not runnable:
        raise InputError(f"No recipe with {spell(degrees)} can run: {why_not(workload, every[-1], mesh)}.")
    aligned = [family for family in runnable if respects_levels(family.mesh.full_shape, cluster)]
    return [each for family in aligned or runnable for each in variants(family, degrees)]


def _with_experts(
    recipe: Recipe, degrees: Mapping[str, int], workload: Workload, cluster: Cluster
) -> list[Recipe]:
    """With each `ep` over data ranks, and folded with the widest of all and the widest within a node.

    An `ep` that is given keeps its meaning, unless the plan is for a launcher, which may have only the folded one.
    """
    if not workload.expert_counts or ("ep" in degrees and not workload.options.launcher):
        return [recipe]
    eps = [recipe.ep] if "ep" in degrees else expert_degrees(workload, recipe.devices // recipe.pp)
    every = [replace(recipe, ep=ep) for ep in eps]
    if recipe.etp:
        return every
    near = [each for each in every if each.ep <= level_sizes(cluster)[-1]]
    widest = (each for each in near[-1:] + every[-1:] if replace(each, etp=1).has_ranks_for_experts)
    folded = list(map(_folded, widest))
    return list(dict.fromkeys([each for each in every if "ep" in degrees or not each.is_folded] + folded))


def variants(family: Family, fixed: Mapping[str, int]) -> list[Family]:
    """Its recipe at each ZeRO stage, and with and without sequence parallelism, unless those are fixed."""
    recipe = family.recipe
    assert recipe is not None
    return [
        replace(family, recipe=replace(recipe, zero=zero, sp=sp))
        for zero in ([3, 2, 1] if recipe.shard > 1 and "zero" not in fixed else [recipe.zero])
        for sp in ([1, 0] if recipe.tp > 1 and "sp" not in fixed else [recipe.sp])
    ]


def _is_sensible(recipe: Recipe, degrees: Mapping[str, int], workload: Workload) -> bool:
    """Unasked, a sequence is split only if there is one, and in one way."""
    ways = [key for key in SEQUENCE_ROLES if getattr(recipe, key) > 1]
    return all(key in degrees for key in ways) or (len(ways) == 1 and bool(workload.tokens_per_sample))


def _may_launch(recipe: Recipe, workload: Workload) -> bool:
    """A quick test, before each config is put to the launcher: none splits heads or the sequence unevenly."""
    if workload.options.launcher is None:
        return True
    decoder = architecture_of(workload).decoder
    heads = decoder.heads if decoder else 0
    return heads % (recipe.tp * recipe.ulysses) == 0 and (workload.seq or 0) % recipe.cp == 0


def usual(families: Sequence[Family]) -> list[Family]:
    """Those that people run, if there are any: tensor parallelism within a node, and few shard degrees."""
    inner = group_sizes(level_sizes(families[0].cluster))
    groups = [*inner, *(inner[0] * nodes for nodes in NODES_TO_A_SHARD_GROUP)]

    def is_usual(recipe: Recipe) -> bool:
        group = recipe.devices // recipe.replicate // recipe.pp
        aligned = recipe.shard == 1 or group in groups
        return aligned and recipe.ulysses == 1 and recipe.tp <= max(inner[0], 8) and recipe.zero != 2

    return [family for family in families if family.recipe and is_usual(family.recipe)] or list(families)


def expressible(families: Sequence[Family]) -> list[Family]:
    """Those with a config that the workload's launcher can run, held to such configs."""
    if not families or (name := families[0].workload.options.launcher) is None:
        return list(families)
    held = [replace(family, launcher=launcher_named(name)) for family in families]
    return [each for each in held if any(any(each.allowed(row)) for row in range(len(each.micro_batches)))]


def objection(family: Family) -> str | None:
    """Why the workload's launcher cannot run a family's plainest config."""
    name = family.workload.options.launcher
    return name and launcher_named(name).objection(family.config(0, 0))
