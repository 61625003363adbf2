"""What it would cost to choose otherwise at one node."""

import time
from dataclasses import replace

import numpy as np

from shardplan.solver.dual.oracle import Priced
from shardplan.solver.problem import Floats, Problem, Solution
from shardplan.solver.solving import close_gap, relax


def regrets_of(problem: Problem, solution: Solution, node: int) -> Floats:
    """For each option of a node, a cost that no choice with it beats. Infinite where it is surely impossible."""
    priced = Priced(relax(problem).point)
    first, last = priced.network.starts[node : node + 2]
    return np.maximum(priced.bound + priced.regrets[first:last], solution.lower_bound)


def best_with(
    problem: Problem, node: int, option: int, *, time_limit: float = 5.0, gap: float = 0.002
) -> Solution:
    """The best choice in which a node takes this option."""
    deadline, nodes = time.monotonic() + time_limit, list(problem.nodes)
    nodes[node] = np.full(nodes[node].shape, np.inf)
    nodes[node][option] = problem.nodes[node][option]
    return close_gap(relax(replace(problem, nodes=nodes), deadline=deadline), deadline=deadline, gap=gap)
