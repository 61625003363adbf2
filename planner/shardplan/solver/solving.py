"""The whole solver: a bound from prices, then the ILP on the options that the bound cannot rule out."""

import math
import time
from dataclasses import replace

import numpy as np

from shardplan.solver.problem import Problem, Solution
from shardplan.solver.relaxation import Relaxation, relax

FIRST_REACH = 0.005
"""The first ILP sees only options this close to the bound. It is small, and its answer prunes the next."""
MAX_VARIABLES = 40_000
"""HiGHS does not keep its time limit on much larger programs."""


def solve(problem: Problem, *, time_limit: float = math.inf, gap: float = 0.0) -> Solution:
    deadline = time.monotonic() + time_limit
    return close_gap(relax(problem, deadline=deadline), deadline=deadline, gap=gap)


def close_gap(
    relaxation: Relaxation,
    *,
    cutoff: float = math.inf,
    deadline: float = math.inf,
    gap: float = 0.0,
    thorough: bool = True,
    max_variables: int = MAX_VARIABLES,
) -> Solution:
    """Until the best choice is within `gap` of the bound, or the bound reaches `cutoff`.

    If not `thorough`, it stops after the first program that finds a choice.
    """
    best, floor = relaxation.best, relaxation.best.lower_bound

    def wanted() -> float:
        return min(cutoff, best.cost * (1 - max(gap, 1e-9)))

    if floor >= wanted():
        return best
    from shardplan.solver.ilp import solve_ilp  # PuLP is slow to import, and many problems never need it

    regrets = relaxation.regrets()
    ranked = np.sort(np.concatenate([regret.ravel() for regret in regrets]))
    most = float(np.nextafter(ranked[max_variables], -np.inf)) if len(ranked) > max_variables else math.inf
    unit = floor if floor > 0 else 1.0
    reach = FIRST_REACH * unit
    while best.lower_bound < wanted():
        if time.monotonic() >= deadline:
            return replace(best, timed_out=True)
        reach = min(reach, wanted() - floor, most)
        kept = [(regret <= reach + 1e-12 * unit) & np.isfinite(regret) for regret in regrets]
        found = solve_ilp(
            relaxation.problem, kept, unit=unit, gap=gap, seconds=min(deadline - time.monotonic(), 1e6)
        )
        bound = max(best.lower_bound, min(found.lower_bound, floor + reach))
        best = replace(
            found if found.cost < best.cost else best, lower_bound=bound, timed_out=found.timed_out
        )
        if found.timed_out or reach >= min(wanted() - floor, most) or (best.choice and not thorough):
            break
        reach = math.inf if thorough or reach > unit else 8 * reach
    return replace(best, lower_bound=min(best.lower_bound, best.cost))
