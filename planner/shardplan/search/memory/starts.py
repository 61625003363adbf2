"""The shardings from which the choice of saved tensors starts: the plans found, and some that plain recompute lost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardplan.pricing.prices import Prices
from shardplan.pricing.remaking import can_gather_again
from shardplan.search.bounds.lower_bounds import lower_bounds, rounded
from shardplan.search.bucket_small_parameters import simulated
from shardplan.search.candidates.families import Family
from shardplan.search.candidates.pipelines import staged
from shardplan.search.memory.block_options import may_offload
from shardplan.search.objective.amounts import Amounts
from shardplan.search.objective.formulation import Leanest, formulate
from shardplan.search.outcomes import Finding
from shardplan.search.search_family import ROUGH_GAP, SLACK_SHARE, leaves_an_axis_idle
from shardplan.search.searcher import Found, Searcher
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.pipeline import Schedule
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.saved_tensors import possible_fates
from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import Strategy
from shardplan.simulator.simulation import simulate
from shardplan.solver import close_gap, relax

COST_LEFT = 0.3
"""A guess, used only to order the starts: the share of whole blocks' recompute that single tensors still cost."""
OFFLOADED_SHARES = (0.4, 0.7)
"""Where even whole blocks' recompute does not fit, a start is solved as if this share were on the host."""

Cell = tuple[Family, int]
"""A family, and the row of a micro-batch."""


class HopefulCells(NamedTuple):
    """Those in which memory binds and a faster plan may lie, the most hopeful first."""

    own: list[Cell]
    """The best plan's, and the micro-batches beside it."""
    found: list[Cell]
    """Those of the other plans that the search found."""
    every: list[Cell]


def without_recompute(found: Found) -> Found:
    """Its sharding, keeping all that the request allows. It also keeps the gathers that a block's policy can repeat."""
    routes, config = found.simulation.routes, found.config
    if config.workload.options.recompute != "auto":
        return found
    may, choices = possible_fates(config.workload).remade, list(routes.sharding.choices)
    for decision, index in enumerate(routes.structure.decisions):
        is_open = index in may and index in routes.structure.block_of
        if is_open and isinstance(choice := choices[decision], Strategy) and choice.regather:
            choices[decision] = replace(
                choice, regather=not can_gather_again(routes, index, routes.into(index)[0])
            )
    pipeline = config.pipeline and config.pipeline.recomputing(Recompute(), tapered=False)
    return _resimulated(found, replace(config, recompute=Recompute(), pipeline=pipeline), choices)


def under_other_schedules(start: Found) -> Iterator[Found]:
    """A split backward or more chunks hold more, so they may fit only now. Fewer leave more to keep."""
    family, size = start.family, (start.config.micro_batch, start.config.passes)
    if not (pipeline := family.pipeline) or family.workload.options.schedule != "auto":
        return
    if start.config.workload is not family.workload:  # its stages are sharded for their own blocks
        return
    for schedule in (each for each in Schedule if each in family.workload.profile.schedules):
        every = staged(replace(family, pipeline=None), schedule=schedule)
        distances = {each: abs(math.log2(_interleave(each) / pipeline.interleave)) for each in every}
        runnable = [each for each in every if size in each.micro_batches and each != family]
        for other in sorted(runnable, key=distances.__getitem__)[: 1 if schedule.splits_backward else 2]:
            row = other.micro_batches.index(size)
            moved = Found(other, replace(start.finding, row=row), start.searcher, start.simulation)
            yield _resimulated(moved, other.config(row, 0), start.finding.choices)


def _interleave(family: Family) -> int:
    return family.pipeline.interleave if family.pipeline else 1


def _resimulated(found: Found, config: ParallelConfig, choices: Sequence[Strategy | Storage]) -> Found:
    old, sharding = found.simulation.routes, Sharding(config, choices)
    if sharding == old.sharding:
        return found
    return found.improved(simulate(Prices(config, old.prices.tables), sharding))


def hopeful_cells(searcher: Searcher, best: Found, cutoff: float) -> HopefulCells:
    promises: dict[Cell, float] = {}
    known = {
        family: outcome.bounds for family, outcome in searcher.outcomes.items() if len(family.model_axes) < 2
    }
    for family, bounds in ({best.family: [math.inf] * len(best.family.micro_batches)} | known).items():
        promises |= _promises(family, bounds, searcher.budget(family), cutoff)
    own = [
        (best.family, row)
        for row in (best.finding.row, best.finding.row - 1, best.finding.row + 1)
        if (best.family, row) in promises
    ]
    found = {
        (each.family, each.finding.row): each.step_seconds
        - _saving(each.family, each.finding.row, each.finding.column)
        for each in sorted(searcher.counted(), key=lambda each: -each.step_seconds)
    }
    near = sorted(
        (cell for cell in found if found[cell] < cutoff and cell in promises), key=found.__getitem__
    )
    return HopefulCells(own, near, sorted(promises, key=promises.__getitem__))


def recipe_like(found: Found, cells: Sequence[Cell]) -> Cell | None:
    """A recipe on a free plan's mesh and micro-batch. The solver may have bought speed with memory that is now dear."""
    size = found.family.micro_batches[found.finding.row]
    alike = (
        (family, row)
        for family, row in cells
        if family.recipe
        and (family.mesh, family.data_ranks) == (found.family.mesh, found.family.data_ranks)
        and family.micro_batches[row] == size
    )
    return None if found.family.recipe else next(alike, None)


def _saving(family: Family, row: int, column: int) -> float:
    seconds = lower_bounds(family, [row], communication=False)[0].seconds
    return (1 - COST_LEFT) * float(seconds[column] - seconds[0])


def _promises(family: Family, known: Sequence[float], budget: int, cutoff: float) -> dict[Cell, float]:
    """A guess at the step of each row in which memory binds. `known` are the search's bounds, with plain recompute."""
    promises, reach = {}, budget / (1 - OFFLOADED_SHARES[0] * may_offload(family.config(0, 0)))
    for row, bound in enumerate(lower_bounds(family, range(len(family.micro_batches)))):
        if bound.nbytes.min() > reach or (bound.nbytes[0] < SLACK_SHARE * budget and row):
            continue
        fitting = bound.nbytes <= budget
        plain = float(bound.seconds[fitting].min() if fitting.any() else bound.seconds.max())
        saving = (1 - COST_LEFT) * (plain - float(bound.seconds[0]))
        least = max(plain - saving, float(bound.host_seconds[0]))
        if least < cutoff:
            likely = max(least, known[row] - saving) if np.isfinite(known[row]) else least
            promises[family, row] = rounded((least + likely) / 2)
    return promises


def solved_leanly(searcher: Searcher, cell: Cell, cutoff: float, dropped: Sequence[float]) -> Found | None:
    """The best sharding if a share of the blocks kept nothing, for free: the first `dropped` at which one fits."""
    family, row = cell
    prices, is_auto = searcher.prices(family.config(row, 0)), family.workload.options.recompute == "auto"
    ends = [(round(share * family.blocks), 1.0) for share in dropped] if is_auto else []
    ends += [(family.blocks * is_auto, 1 - share) for share in OFFLOADED_SHARES if may_offload(prices.config)]
    amounts, needs = Amounts(prices), lower_bounds(family, [row], communication=False)[0].nbytes
    for column, share in dict.fromkeys(ends):
        if share * needs[column] > searcher.budget(family):
            continue
        leanest = Leanest(family.recompute_options[column], share, family.pipeline_at(column))
        formulation = formulate(prices, amounts, searcher.budget(family), leanest)
        relaxation = relax(formulation.problem, cutoff=cutoff)
        solution = close_gap(relaxation, cutoff=cutoff, gap=ROUGH_GAP, thorough=False)
        if solution.choice is not None and solution.cost < cutoff:
            run = simulated(formulation, solution.choice, math.inf, hasty=True)
            found = Found(family, Finding.of(run, row, 0, solution.cost, None), searcher, run)
            return None if leaves_an_axis_idle(run) else found
    return None
