"""Where memory binds, tries single saved tensors and each layer's ZeRO stage on the most hopeful shardings."""

import math
from collections.abc import Sequence

from shardplan.cluster import Cluster
from shardplan.errors import InputError
from shardplan.search.candidates.families import Family
from shardplan.search.memory.block_options import may_offload
from shardplan.search.memory.fit_blocks import BlockFit
from shardplan.search.memory.offload_blocks import offload_blocks
from shardplan.search.memory.starts import (
    Cell,
    HopefulCells,
    hopeful_cells,
    recipe_like,
    solved_leanly,
    under_other_schedules,
    without_recompute,
)
from shardplan.search.search_family import SLACK_SHARE
from shardplan.search.searcher import GAP, RECIPE_MARGIN, Found, Searcher
from shardplan.sharding.config import Sharding
from shardplan.sharding.workload import Workload

MARGIN = 0.02
"""No launcher can run such a plan, so it must be faster by this than every recipe that was found."""
LEFT_FREE = 0.005
"""Of a limit with no headroom. Single tensors would fill it to the brim, and small buffers are not priced."""
FOUND_TRIED, OTHERS_TRIED, MOST_FAILURES = 2, 3, 8
DROPPED_SHARES = (0.55, 0.8, 1.0)
"""A start is solved as if this share of the blocks kept nothing, for free: the first share at which it fits."""
CAUTIOUS_SHARES = (0.3,)
"""The best is solved once more, so that the solver leaves more of the memory to activations."""


def check_offload(workload: Workload, cluster: Cluster) -> None:
    if workload.options.offload != "activations":
        return
    if (launcher := workload.options.launcher) and not workload.profile.offloads_blocks:
        raise InputError(
            f"Only shardplan's own runtime and Megatron offload activations, so a plan for {launcher} cannot."
        )
    if not cluster.device.host_bytes_per_second:
        raise InputError(
            f"{cluster.name} has no link to its hosts' memory, so nothing can be offloaded. "
            "Give `host_bandwidth` and `host_memory` for the device in a cluster file."
        )
    if not cluster.host_share_bytes(workload.options.host_memory):
        raise InputError(
            f"The hosts of {cluster.name} have no memory to offload to. Give --host-memory, as in 256GiB."
        )


def tune_memory(searcher: Searcher, best: Found, *, widely: bool = True) -> Found:
    """A faster plan that fits, or else `best`, which need not fit. Unless `widely`, its sharding is the only start."""
    workload, options = best.config.workload, best.config.workload.options
    if options.offload == "activations" and workload.profile.offloads_blocks:
        return offload_blocks(searcher, best)
    has_choices = options.recompute == "auto" or may_offload(best.config)
    if options.launcher or options.inference or not (workload.structure.blocks and has_choices):
        return best
    tuning = _Tuning(searcher, best)
    if tuning.is_late() or best.peak_bytes <= SLACK_SHARE * searcher.budget(best.family):
        return best
    cells = hopeful_cells(searcher, best, tuning.cutoff) if widely else HopefulCells([], [], [])
    if widely and not cells.every and tuning.cutoff < math.inf:
        return best
    searcher.say("Choosing what to keep, recompute and offload")
    tuning.start_from(without_recompute(best))
    for cell in cells.own:
        tuning.solve_and_start(cell, DROPPED_SHARES)
    tuning.start_from_others(cells.found, FOUND_TRIED)
    tuning.start_from_others(cells.every, OTHERS_TRIED)
    if widely and (leader := tuning.leader):
        tuning.solve_and_start((leader.family, leader.finding.row), CAUTIOUS_SHARES)
    if widely and (leader := tuning.leader):
        plans, alike = [leader], recipe_like(leader, cells.every)
        if alike and (by_recipe := tuning.solve_and_start(alike, DROPPED_SHARES)):
            plans.append(by_recipe)
        for plan in plans:
            for start in under_other_schedules(plan):
                tuning.start_from(start)
    return tuning.best


def _worthwhile_seconds(searcher: Searcher, best: Found) -> float:
    """The step to beat. The whole margin is held against recipes only, since no launcher runs the other plans."""
    recipes = [each.ranking_seconds for each in (best, *searcher.counted()) if each.family.recipe]
    plain = max(min(recipes), best.ranking_seconds) if recipes else best.ranking_seconds
    return min(plain * (1 - MARGIN), best.ranking_seconds * (1 - RECIPE_MARGIN))


class _Tuning:
    def __init__(self, searcher: Searcher, best: Found) -> None:
        self._searcher, self.best = searcher, best
        fits = best.peak_bytes <= searcher.budget(best.family)
        self.cutoff = _worthwhile_seconds(searcher, best) if fits else math.inf
        self.leader: Found | None = None
        """The start that gave the best plan so far."""
        self._tried: list[Sharding] = []
        self._kinds: set[tuple[int, int]] = set()

    def is_late(self) -> bool:
        """Haste never says that nothing fits."""
        return self.cutoff < math.inf and self._searcher.is_late()

    def start_from_others(self, cells: Sequence[Cell], most: int) -> None:
        """So many of these, each with other numbers of stages and data ranks than any before."""
        solved, failed = 0, set[Family]()
        for family, row in cells:
            if solved == most or len(failed) == MOST_FAILURES:
                return
            if family in failed or (family.mesh.stages, family.data_ranks) in self._kinds:
                continue
            if self.solve_and_start((family, row), DROPPED_SHARES):
                solved += 1
            else:
                failed.add(family)

    def solve_and_start(self, cell: Cell, shares: Sequence[float]) -> Found | None:
        if self.is_late() or not (solved := solved_leanly(self._searcher, cell, self.cutoff, shares)):
            return None
        self._kinds.add((solved.family.mesh.stages, solved.family.data_ranks))
        self.start_from(start := without_recompute(solved))
        return start

    def start_from(self, start: Found) -> None:
        sharding, cutoff = (
            start.simulation.routes.sharding,
            self.cutoff * start.step_seconds / start.ranking_seconds,
        )
        if sharding in self._tried or self.is_late():
            return
        self._tried.append(sharding)
        budget = self._searcher.budget(start.family)
        usual = budget if self._searcher.headroom else int(budget * (1 - LEFT_FREE))
        run = BlockFit(start.simulation, usual).fastest(cutoff)
        if run is None and cutoff == math.inf and usual < budget:
            run = BlockFit(start.simulation, budget).fastest(cutoff)
        if run is not None:
            self.best, self.leader = start.improved(run), start
            self.cutoff = self.best.ranking_seconds * (1 - GAP)
