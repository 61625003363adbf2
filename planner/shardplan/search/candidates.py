"""The settings that the outer search tries, in families that share a mesh and the roles of its axes."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from shardplan.cluster import Cluster, Mesh, format_shape
from shardplan.launchers import Launcher
from shardplan.plans.recipe import DEGREES, Recipe, degrees_of, divisors
from shardplan.plans.recompute import Recompute
from shardplan.plans.setting import DATA, DATA_ROLES, MODEL, Setting, per_rank
from shardplan.plans.workload import Workload
from shardplan.search.meshes import all_meshes, level_sizes, likeness

MOST_ALIKE = 2
"""Of the axes with one role, on a mesh that is neither the user's nor the cluster's own."""


@dataclass(frozen=True)
class Family:
    """A grid of settings: a row for each micro-batch, and a column for each recompute."""

    workload: Workload
    mesh: Mesh
    roles: tuple[str, ...]
    recipe: Recipe | None = None
    launcher: Launcher | None = None
    """Only the settings that it can express count."""
    busy: bool = False
    """As in Setting."""

    @cached_property
    def data_ranks(self) -> int:
        return self.mesh.size(axis for axis, role in enumerate(self.roles) if role in DATA_ROLES)

    @cached_property
    def model_axes(self) -> list[int]:
        return [axis for axis, role in enumerate(self.roles) if role not in DATA_ROLES]

    @cached_property
    def rows(self) -> list[tuple[int, int]]:
        kept: dict[int, list[tuple[int, int]]] = self.workload.memo("pass sizes")
        if self.data_ranks not in kept:
            kept[self.data_ranks] = pass_sizes(self.workload, self.data_ranks)
        return kept[self.data_ranks]

    @property
    def columns(self) -> list[Recompute]:
        kept: dict[None, list[Recompute]] = self.workload.memo("recomputes")
        if None not in kept:
            kept[None] = recomputes(self.workload)
        return kept[None]

    def setting(self, row: int, column: int) -> Setting:
        return Setting(
            self.workload,
            self.mesh,
            self.roles,
            self.recipe,
            *self.rows[row],
            self.columns[column],
            busy=self.busy,
        )

    def allowed(self, row: int) -> list[bool]:
        """For each column, whether the launcher can run it. To a launcher, all parts of the blocks are alike."""
        if self.launcher is None:
            return [True] * len(self.columns)
        total, first = len(self.workload.structure.blocks), min(1, len(self.columns) - 1)
        like = [first if 0 < each.blocks < total else column for column, each in enumerate(self.columns)]
        verdicts = {
            column: self.launcher.objection(self.setting(row, column)) is None for column in set(like)
        }
        return [verdicts[column] for column in like]

    def settings(self) -> Iterator[Setting]:
        cells = itertools.product(range(len(self.rows)), range(len(self.columns)))
        return itertools.starmap(self.setting, cells)


def recomputes(workload: Workload) -> list[Recompute]:
    """With `auto`: every number of blocks from none to all, and then selective."""
    wanted = workload.options.recompute
    total = 0 if workload.options.inference else len(workload.structure.blocks)
    if wanted != "auto":
        return [Recompute.read(wanted, total)]
    return [*map(Recompute, range(total + 1)), *[Recompute(total, selective=True)] * (total > 0)]


def free_families(workload: Workload, mesh: Mesh) -> list[Family]:
    """Each way to share this mesh's axes between data and model. Four model axes come only if nothing else will do."""
    ways = itertools.product(*([DATA, MODEL] if size > 1 else [DATA] for size in mesh.shape))
    families = [family for roles in ways if (family := Family(workload, mesh, roles)).rows]
    return [family for family in families if len(family.model_axes) < 4] or families


def all_families(workload: Workload, cluster: Cluster) -> list[Family]:
    """Over all meshes. Of two that are alike, the one that has its model axes nearer stays."""
    levels = level_sizes(cluster)
    families = [
        family
        for mesh in all_meshes(workload, cluster)
        for family in free_families(workload, mesh)
        if mesh.shape == levels or max(map(family.roles.count, (DATA, MODEL))) <= MOST_ALIKE
    ]
    return distinct(sorted(families, key=lambda family: (len(family.roles), family.roles)))


def distinct(families: Iterable[Family]) -> list[Family]:
    kept: dict[Hashable, Family] = {}
    for family in families:
        kept.setdefault(likeness(family.mesh, family.roles), family)
    return list(kept.values())


def recipe_family(workload: Workload, cluster: Cluster, recipe: Recipe, mesh: Mesh | None) -> Family | None:
    """None if the recipe cannot run on this mesh or with this batch."""
    roles = _roles(recipe, mesh) if mesh else tuple(role for role, _ in recipe.axes)
    if roles is None:
        return None
    family = Family(workload, mesh or Mesh(tuple(size for _, size in recipe.axes), cluster), roles, recipe)
    return family if family.rows else None


def _roles(recipe: Recipe, mesh: Mesh) -> tuple[str, ...] | None:
    """The first way to give the mesh's axes the recipe's roles, which puts tensor parallelism nearest."""
    for roles in itertools.product(DEGREES, repeat=len(mesh.shape)):
        sizes = degrees_of(roles, mesh.shape)
        if all(sizes.get(role, 1) == getattr(recipe, role) for role in DEGREES):
            return roles
    return None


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
