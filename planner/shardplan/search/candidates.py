"""The settings that the outer search tries: meshes, data axes, recipes, micro-batches and recompute."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping

from shardplan.cluster import Cluster, Mesh, format_shape
from shardplan.errors import InputError
from shardplan.plans.recipe import DEGREES, Recipe, divisors, factorings, spell
from shardplan.plans.recompute import Recompute
from shardplan.plans.setting import DATA, DATA_ROLES, MODEL, Setting, per_rank
from shardplan.plans.workload import Workload

MAX_AXES = 3
MAX_MODEL_AXES = 2


def level_sizes(cluster: Cluster) -> tuple[int, ...]:
    """The cluster's own levels as a mesh; beyond three, the outer ones merge."""
    sizes = [level.size for level in cluster.levels if level.size > 1] or [1]
    return (
        (math.prod(sizes[: 1 - MAX_AXES]), *sizes[1 - MAX_AXES :]) if len(sizes) > MAX_AXES else tuple(sizes)
    )


def given_mesh(workload: Workload, cluster: Cluster) -> Mesh | None:
    """Pins name mesh axes, so with pins and no mesh the axes are the cluster's levels."""
    shape = workload.options.mesh
    if shape is None and workload.pins and workload.options.recipe is None:
        levels = tuple(level.size for level in cluster.levels)
        shape = levels if 0 < len(levels) <= MAX_AXES else level_sizes(cluster)
    return None if shape is None else Mesh(shape, cluster)


def usual_meshes(workload: Workload, cluster: Cluster) -> list[Mesh]:
    """The cluster's levels, the flat mesh and, for a small batch, the one with as many data ranks as it allows."""
    shapes = [level_sizes(cluster), (cluster.devices,)]
    ranks = math.gcd(workload.batch // (workload.options.micro_batch or 1), cluster.devices)
    if 1 < ranks < cluster.devices:
        shapes.append((ranks, cluster.devices // ranks))
    return [Mesh(shape, cluster) for shape in dict.fromkeys(shapes)]


def free_settings(workload: Workload, mesh: Mesh) -> list[Setting]:
    """Each way to share the axes between data and model. Three model axes come only when nothing else will do."""
    ways = itertools.product(*([DATA, MODEL] if size > 1 else [DATA] for size in mesh.shape))
    settings = [setting for roles in ways for setting in _settings(workload, mesh, roles, None)]
    return [setting for setting in settings if setting.roles.count(MODEL) <= MAX_MODEL_AXES] or settings


def recipe_settings(workload: Workload, cluster: Cluster, recipe: Recipe, mesh: Mesh | None) -> list[Setting]:
    roles = _roles(recipe, mesh) if mesh else tuple(role for role, _ in recipe.axes)
    if roles is None:
        return []
    return list(
        _settings(workload, mesh or Mesh(tuple(size for _, size in recipe.axes), cluster), roles, recipe)
    )


def _roles(recipe: Recipe, mesh: Mesh) -> tuple[str, ...] | None:
    """The first way to give the mesh's axes the recipe's roles, which puts tensor parallelism nearest."""
    for roles in itertools.product(DEGREES, repeat=len(mesh.shape)):
        sizes = {
            role: mesh.size(axis for axis, given in enumerate(roles) if given == role) for role in DEGREES
        }
        if all(size == getattr(recipe, role) for role, size in sizes.items()):
            return roles
    return None


def _settings(
    workload: Workload, mesh: Mesh, roles: tuple[str, ...], recipe: Recipe | None
) -> Iterator[Setting]:
    ranks = mesh.size(axis for axis, role in enumerate(roles) if role in DATA_ROLES)
    wanted = workload.options.recompute
    total = 0 if workload.options.inference else len(workload.structure.blocks)
    words = ["none", "selective", "full"] if wanted == "auto" else [wanted]
    recomputes = dict.fromkeys(Recompute.read(word, total) for word in words)
    for (micro_batch, passes), recompute in itertools.product(pass_sizes(workload, ranks), recomputes):
        yield Setting(workload, mesh, roles, recipe, micro_batch, passes, recompute)


def pass_sizes(workload: Workload, ranks: int) -> list[tuple[int, int]]:
    """The micro-batches that this many data ranks can use, each with its number of passes, fewest passes first."""
    batch, given, graph = workload.batch, workload.options.micro_batch, workload.graph
    if "batch" not in graph.symbols:
        fixed = workload.program.example_batch
        possible = ranks <= fixed and (given is None or given * ranks == fixed)
        return [(per_rank(fixed, ranks), batch // fixed)] if possible else []
    share = per_rank(batch, ranks)
    if given is not None:
        sizes = [given] * (batch % (given * ranks) == 0)
    else:
        sizes = [] if ranks > batch else [share] if workload.pooling.obstacle else divisors(share)[::-1]
    return [
        (size, share // size)
        for size in sizes
        if not graph.broken_guard(workload.sizes(min(size * ranks, batch)))
    ]


def why_not(workload: Workload, recipe: Recipe, mesh: Mesh | None) -> str:
    """Why a recipe has no setting at all."""
    if mesh is not None and _roles(recipe, mesh) is None:
        return f"its degrees are not products of the axes of the mesh {format_shape(mesh.shape)}"
    return why_no_passes(workload, recipe.replicate * recipe.shard)


def why_no_passes(workload: Workload, ranks: int) -> str:
    batch, micro_batch = workload.batch, workload.options.micro_batch
    if micro_batch and batch % micro_batch:
        return f"the example's batch of {batch} is not a multiple of {micro_batch}; give --batch"
    if ranks > batch:
        return f"a batch of {batch} cannot feed {ranks} data-parallel ranks"
    if "batch" not in workload.graph.symbols:
        return f"the graph is fixed to passes of {workload.program.example_batch} samples over all ranks"
    if micro_batch and batch % (micro_batch * ranks):
        return f"a batch of {batch} is not a multiple of {micro_batch} samples on each of {ranks} data-parallel ranks"
    return f"the graph holds only while {' and '.join(workload.graph.guards)}"


def _inner_sizes(cluster: Cluster, mesh: Mesh | None) -> list[int]:
    """The sizes of groups of neighbours: a node, a rack, and so on up to the whole."""
    return sorted(
        set(itertools.accumulate(reversed(mesh.shape if mesh else level_sizes(cluster)), operator.mul))
    )


def baseline_recipes(workload: Workload, cluster: Cluster, mesh: Mesh | None) -> dict[str, list[Recipe]]:
    """The usual recipes, each with the degrees over which it is tuned."""
    devices, inner = cluster.devices, _inner_sizes(cluster, mesh)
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
) -> list[Recipe]:
    """Recipes with these keys. Of the open degrees, the usual ones are tried; all, if none of those can run."""
    rest, left = divmod(cluster.devices, Recipe(**degrees).devices)
    open_keys = [key for key in DEGREES if key not in degrees]
    if left or (rest > 1 and not open_keys):
        exact_recipe(degrees, cluster)
    every = [
        Recipe(**degrees, **dict(zip(open_keys, sizes, strict=True)))
        for sizes in factorings(rest, len(open_keys))
    ]
    runnable = [r for r in every if len(r.axes) <= 4 and recipe_settings(workload, cluster, r, mesh)]
    if not runnable:
        raise InputError(f"No recipe with {spell(degrees)} can run: {why_not(workload, every[-1], mesh)}.")
    inner = _inner_sizes(cluster, mesh)

    def is_usual(recipe: Recipe) -> bool:
        aligned = recipe.shard == 1 or recipe.devices // recipe.replicate in inner
        rules = {"cp": recipe.cp == 1, "ulysses": recipe.ulysses == 1, "tp": recipe.tp <= inner[0]}
        return all(holds or key in degrees for key, holds in rules.items()) and (
            aligned or bool({"shard", "replicate"} & degrees.keys())
        )

    return [
        Recipe(**{**recipe.to_dict(), "zero": zero, "sp": sp})
        for recipe in list(filter(is_usual, runnable)) or runnable
        for zero in ([3, 2, 1] if recipe.shard > 1 and "zero" not in degrees else [recipe.zero])
        for sp in ([1, 0] if recipe.tp > 1 and "sp" not in degrees else [recipe.sp])
    ]
