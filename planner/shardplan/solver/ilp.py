"""The integer program, through PuLP and HiGHS, over the options that are still worth trying."""

import math
from collections.abc import Sequence
from typing import Any

import highspy
import numpy as np
import pulp
from numpy.typing import NDArray

from shardplan.solver.problem import Problem, Solution

Mask = NDArray[np.bool_]
_TOLERANCE = 1e-7


def solve_ilp(problem: Problem, kept: Sequence[Mask], *, unit: float, gap: float, seconds: float) -> Solution:
    """`kept` marks the options of each node and then the pairs of each edge; `unit` is a typical cost.

    The problem must be merged. The bound that comes back holds for choices among the kept options only.
    """
    nodes, pairs = _consistent(problem, list(kept[: len(problem.nodes)]), list(kept[len(problem.nodes) :]))
    if not all(mask.any() for mask in nodes):
        return Solution(None, math.inf, math.inf)
    model = pulp.LpProblem("strategies", pulp.LpMinimize)
    variables: list[Any] = []
    amounts = []

    def new_variables(values: NDArray[np.float64], category: str) -> list[Any]:
        made = [model.add_variable(f"x{len(variables) + n:07}", 0, 1, category) for n in range(len(values))]
        variables.extend(made)
        amounts.append(values)
        return made

    def require(terms: list[tuple[Any, float]], sense: int, value: float) -> None:
        model.addConstraint(pulp.LpConstraint(pulp.LpAffineExpression(terms), sense, rhs=value))

    picks = []
    for values, mask in zip(problem.nodes, nodes, strict=True):
        picks.append(
            dict(zip(np.flatnonzero(mask).tolist(), new_variables(values[mask], "Integer"), strict=True))
        )
        require([(variable, 1) for variable in picks[-1].values()], pulp.LpConstraintEQ, 1)
    for edge, mask in zip(problem.edges, pairs, strict=True):
        both = new_variables(edge.costs[mask], "Continuous")  # whole numbers once the nodes' are
        for node, options in zip((edge.first, edge.second), np.nonzero(mask), strict=True):
            for option, pick in picks[node].items():
                require(
                    [(pick, -1), *((both[n], 1) for n in np.flatnonzero(options == option))],
                    pulp.LpConstraintEQ,
                    0,
                )
    table = np.concatenate(amounts)

    def total(row: int, scale: float) -> list[tuple[Any, float]]:
        return [(variables[n], float(table[n, row]) / scale) for n in np.flatnonzero(table[:, row])]

    # In thousandths, so that small terms stay clear of HiGHS's tolerances.
    times = [model.add_variable(f"t{number}", 0) for number in range(len(problem.clocks))]
    for variable, clock in zip(times, problem.clocks, strict=True):
        for row in clock:
            require([*total(row, unit / 1000), (variable, -1)], pulp.LpConstraintLE, 0)
    for row, limit in problem.limits.items():
        require(total(row, limit / 1000 if limit > 0 else 1), pulp.LpConstraintLE, 1000 if limit > 0 else 0)
    model.setObjective(pulp.lpSum(times))
    model.solve(
        pulp.HiGHS(
            msg=False,
            timeLimit=max(seconds, 0.05),
            gapRel=gap,
            gapAbs=0,
            mip_feasibility_tolerance=_TOLERANCE,
        )
    )

    highs = model.solverModel  # PuLP calls a run that timed out "Optimal", so ask HiGHS itself
    status, info = highs.getModelStatus(), highs.getInfo()
    if status == highspy.HighsModelStatus.kInfeasible:
        return Solution(None, math.inf, math.inf)
    bound, stopped = info.mip_dual_bound * unit / 1000, status != highspy.HighsModelStatus.kOptimal
    if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return Solution(None, math.inf, bound, stopped)
    choice = tuple(max(pick, key=lambda option: pick[option].varValue) for pick in picks)
    cost = problem.cost(choice)
    return Solution(choice if cost < math.inf else None, cost, bound, stopped)


def _consistent(problem: Problem, nodes: list[Mask], pairs: list[Mask]) -> tuple[list[Mask], list[Mask]]:
    """Drops options that have no partner left on some edge, and pairs with a dropped option."""
    changed = True
    while changed:
        changed = False
        for number, edge in enumerate(problem.edges):
            pairs[number] = pairs[number] & nodes[edge.first][:, None] & nodes[edge.second]
            for node, partnered in ((edge.first, pairs[number].any(1)), (edge.second, pairs[number].any(0))):
                changed |= bool((nodes[node] != partnered).any())
                nodes[node] = np.asarray(partnered)
    return nodes, pairs
