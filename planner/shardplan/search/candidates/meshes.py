"""The meshes that the search tries, and when two of them are the same."""

import itertools
import math
import operator
from collections.abc import Hashable, Sequence

from shardplan.cluster import Cluster, Mesh
from shardplan.cluster.mesh import stage_cluster
from shardplan.sharding.recipe import divisors
from shardplan.sharding.workload import Workload

MOST_AXES = 3


def level_sizes(cluster: Cluster) -> tuple[int, ...]:
    """The cluster's own levels as a mesh; beyond three, the outer ones merge."""
    sizes = [level.size for level in cluster.levels if level.size > 1] or [1]
    outer, inner = sizes[: 1 - MOST_AXES], sizes[1 - MOST_AXES :]
    return (math.prod(outer), *inner) if outer else tuple(inner)


def given_mesh(workload: Workload, cluster: Cluster) -> Mesh | None:
    """Pins name mesh axes, so with pins and no mesh the axes are the cluster's levels, or a stage's."""
    shape = workload.options.mesh
    if shape is None and workload.pins and workload.options.recipe is None:
        levels = tuple(level.size for level in cluster.levels)
        shape = levels if 0 < len(levels) <= MOST_AXES else level_sizes(cluster)
        if (stages := workload.options.stages or 1) > 1 and cluster.devices % stages == 0:
            shape = (stages, *level_sizes(stage_cluster(cluster, stages)))
    return None if shape is None else Mesh(shape, cluster)


def group_sizes(shape: Sequence[int]) -> list[int]:
    """The sizes of groups of neighbours, such as a node and a rack, up to the whole."""
    return sorted(set(itertools.accumulate(reversed(shape), operator.mul)))


def respects_levels(shape: Sequence[int], cluster: Cluster) -> bool:
    """Whether each group of neighbours on the mesh lies within one unit of every level, or is made of whole ones."""
    units = group_sizes([level.size for level in cluster.levels])
    return all(size % unit == 0 or unit % size == 0 for size in group_sizes(shape) for unit in units)


def all_meshes(workload: Workload, cluster: Cluster) -> list[Mesh]:
    """Those that respect the levels, plainest first; and for a small batch, that with the most data ranks."""
    devices = cluster.devices
    cuts = [size for size in divisors(devices)[1:-1] if respects_levels([devices // size, size], cluster)]
    shapes = [(devices,), level_sizes(cluster), *((devices // size, size) for size in cuts)]
    ranks = math.gcd(workload.batch // (workload.options.micro_batch or 1), devices)
    if 1 < ranks < devices:
        shapes.append((ranks, devices // ranks))
    shapes += [(devices // b, b // a, a) for a, b in itertools.combinations(cuts, 2) if b % a == 0]
    return [Mesh(shape, cluster) for shape in dict.fromkeys(shapes)]


def likeness(mesh: Mesh, roles: Sequence[str]) -> Hashable:
    """Equal where two meshes differ only in the order of axes that use the same links."""
    if not respects_levels(mesh.shape, mesh.cluster):
        return mesh.shape, tuple(roles)
    units = group_sizes([level.size for level in mesh.cluster.levels])
    axes, stride = [], 1
    for size, role in zip(reversed(mesh.shape), reversed(roles), strict=True):
        axes.append((role, tuple(min(size, max(unit // stride, 1)) for unit in units)))
        stride *= size
    return tuple(sorted(axes))
