"""The whole solver: a bound from prices, then branches, then the ILP on what the bound cannot rule out."""

import math
import time
from dataclasses import replace

import numpy as np

from shardplan.solver.branching import branch_and_bound
from shardplan.solver.network import Network
from shardplan.solver.problem import Edge, Floats, Problem, Solution
from shardplan.solver.relaxation import Ascent, Priced, Relaxation, relax

FEW_BRANCHES, BRANCHES = 40, 1000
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

    If not `thorough`, it stops before the ILP, after a few branches.
    """
    ascent = Ascent(relaxation.best, cutoff, gap, deadline)
    network, floor = relaxation.network, relaxation.best.lower_bound
    if floor >= ascent.wanted:
        return relaxation.best
    bound = branch_and_bound(
        ascent, network, relaxation.prices, floor, BRANCHES if thorough else FEW_BRANCHES
    )
    best = replace(ascent.best, lower_bound=min(bound, ascent.best.cost))
    if bound >= ascent.wanted:
        return best
    if time.monotonic() >= deadline or not thorough:
        return replace(best, timed_out=time.monotonic() >= deadline)
    from shardplan.solver.ilp import solve_ilp  # PuLP is slow to import, and most problems never need it

    problem = network.problem.merged()
    merged = Priced(Network.of(problem), relaxation.prices)
    regrets, floor, unit = merged.regrets, merged.bound, floor if floor > 0 else 1.0
    ranked = np.sort(regrets)
    most = float(np.nextafter(ranked[max_variables], -np.inf)) if len(ranked) > max_variables else math.inf
    reach = min(ascent.wanted - floor, most)
    shapes = [table.shape[:-1] for table in (*problem.nodes, *(edge.costs for edge in problem.edges))]
    masks = np.split((regrets <= reach + 1e-12 * unit) & np.isfinite(regrets), merged.network.starts[1:-1])
    found = solve_ilp(
        problem,
        [mask.reshape(shape) for mask, shape in zip(masks, shapes, strict=True)],
        unit=unit,
        gap=gap,
        seconds=min(deadline - time.monotonic(), 1e6),
    )
    bound = max(best.lower_bound, min(found.lower_bound, floor + reach))
    best = found if found.cost < best.cost else best
    return replace(best, lower_bound=min(bound, best.cost), timed_out=found.timed_out)


def regrets_of(problem: Problem, solution: Solution, node: int) -> Floats:
    """For each option of a node, a cost that no choice with it beats. Infinite where there is no such choice."""
    relaxation = relax(problem)
    first, last = relaxation.network.starts[node : node + 2]
    priced = Priced(relaxation.network, relaxation.prices)
    bounds: Floats = priced.bound + priced.regrets[first:last]
    return np.maximum(bounds, solution.lower_bound)


def best_with(
    problem: Problem, node: int, option: int, *, time_limit: float = 5.0, gap: float = 0.002
) -> Solution:
    """The best choice in which a node takes this option."""
    size, rows = problem.nodes[node].shape
    only = np.full((size, size, rows), np.inf)
    only[option, option] = 0
    return solve(
        replace(problem, edges=[*problem.edges, Edge(node, node, only)]), time_limit=time_limit, gap=gap
    )
