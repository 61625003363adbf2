"""For a mixture of experts on a large cluster: the plainest meshes first, and then only those near the best.

Its best plans trade dispatch against weight traffic and recompute, and lie far above their lower bounds. So the bounds
exclude few families, and solving them all would take many minutes for a gain of a percent or two.
"""

import math
from collections.abc import Sequence

from shardplan.search.candidates.families import Family
from shardplan.search.candidates.meshes import group_sizes, level_sizes
from shardplan.sharding.roles import AxisRole

MOST_FAMILIES = 100
"""Up to so many are all searched."""
NEIGHBOURS = 12
ROUNDS = 2


def plainest(families: Sequence[Family]) -> list[Family]:
    if len(families) <= MOST_FAMILIES or not families[0].workload.expert_counts:
        return list(families)
    return [family for family in families if _is_plain(family)] or list(families)


def _is_plain(family: Family) -> bool:
    """Two axes, of which a model axis is the nearer. In a stage they are the nodes and their devices."""
    live = [(role, size) for role, size in zip(family.roles, family.mesh.shape, strict=True) if size > 1]
    if len(live) > 2 or any(role.plain in (AxisRole.MODEL, AxisRole.CP) for role, _ in live[:-1]):
        return False
    levels = level_sizes(family.mesh.cluster)
    return not family.pipeline or len(levels) == 1 or (len(live) == 2 and live[-1][1] == levels[-1])


def neighbours(best: Family, families: Sequence[Family]) -> list[Family]:
    """With as many stages, those whose mesh differs least."""

    def distance(family: Family) -> float:
        cuts = set(group_sizes(family.mesh.shape)) ^ set(group_sizes(best.mesh.shape))
        doublings = abs(math.log2(family.data_ranks / best.data_ranks))
        return len(cuts) + doublings + (family.pipeline != best.pipeline)

    alike = [each for each in families if each.mesh.stages == best.mesh.stages and len(each.model_axes) < 2]
    return sorted(alike, key=distance)[:NEIGHBOURS]
