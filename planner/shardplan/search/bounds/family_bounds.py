"""A family's cheap bounds, put together: its floor, its toll, and what its experts add."""

import math
import time
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from shardplan.search.bounds.communication_bounds import toll_of
from shardplan.search.bounds.expert_bounds import with_experts
from shardplan.search.bounds.lower_bounds import Floor, floor_of
from shardplan.search.bounds.stage_bounds import stage_floor, stage_toll
from shardplan.search.candidates.families import Family


def first_bound(family: Family, deadline: float) -> float:
    """For the whole family, without building its tables. Past the deadline no new toll is worked out."""
    kept: dict[Hashable, float] = family.workload.memo("first bounds")
    tolled = (family, True) in kept or time.monotonic() < deadline
    if (family, tolled) not in kept:
        # Without a pipeline or experts, the first row is the quickest.
        is_monotone = not (family.pipeline or family.workload.expert_counts)
        limit = math.inf if is_monotone else family.config(0, 0).tensor_limit_bytes
        kept[family, tolled] = min(
            float(
                np.maximum(each.seconds, each.host_seconds).min(initial=math.inf, where=each.nbytes <= limit)
            )
            for each in floors_of(family, range(1 if is_monotone else len(family.rows)), tolled=tolled)
        )
    return kept[family, tolled]


def floors_of(family: Family, rows: Iterable[int], *, tolled: bool = True) -> list[Floor]:
    toll, floors = 0.0, []
    if tolled:
        toll = stage_toll(family) if family.pipeline else toll_of(family)
    for row in rows:
        floor = stage_floor(family, row) if family.pipeline else floor_of(family, row)
        chains = floor.seconds.reshape(len(family.columns), -1)
        if tolled and family.workload.expert_counts:
            seconds = with_experts(family, row, chains, toll)
        else:  # a toll may fall on any stage, so it adds only to the mean of their times
            seconds = np.maximum(chains.max(axis=1), chains.mean(axis=1) + toll)
        floors.append(replace(floor, seconds=seconds))
    return floors


def rounded(number: float) -> float:
    """Bounds that differ only by rounding keep their order, which is from plain to intricate."""
    return float(f"{number:.6e}")
