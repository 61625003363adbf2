import itertools
import math
import time

import numpy as np
import pytest

from shardplan.solver import Edge, Problem, relax, solve
from shardplan.solver.elimination import Elimination
from shardplan.solver.ilp import solve_ilp
from shardplan.solver.ordering import Ordering


def random_problem(seed, nodes=6, options=4, edges=9):
    """Two clocks and two limits; with loops, parallel edges, forbidden pairs and nodes that have no choice."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, options + 1, nodes)
    scale = np.array([1e-3, 1e-3, 1e-4, 1e9, 1e9])
    links = []
    for first, second in rng.integers(nodes, size=(edges, 2)).tolist():
        costs = rng.random((sizes[first], sizes[second], 5)) * scale
        costs[rng.random(costs.shape[:2]) < 0.05] = np.inf
        links.append(Edge(first, second, costs))
    limits = {row: (nodes + edges) * rng.uniform(0.38, 0.6) * 1e9 for row in (3, 4)}
    return Problem([rng.random((size, 5)) * scale for size in sizes], links, [(0, 1), (2,)], limits)


def brute_force(problem):
    best = math.inf
    for choice in itertools.product(*(range(len(node)) for node in problem.nodes)):
        rows = sum(node[option] for node, option in zip(problem.nodes, choice, strict=True))
        rows = rows + sum(edge.costs[choice[edge.first], choice[edge.second]] for edge in problem.edges)
        if all(rows[row] <= limit for row, limit in problem.limits.items()):
            best = min(best, max(rows[0], rows[1]) + rows[2])
    return best


def test_the_solver_equals_brute_force():
    outcomes = set()
    for seed in range(120):
        problem = random_problem(seed)
        best, solution = brute_force(problem), solve(problem)
        assert solution.cost == pytest.approx(best, rel=1e-7), seed
        assert solution.lower_bound == pytest.approx(best, rel=1e-6), seed
        bound = relax(problem).best.lower_bound
        assert bound <= best * (1 + 1e-9), seed
        if solution.choice is not None:
            assert problem.cost(solution.choice) == pytest.approx(best, rel=1e-7)
        outcomes.add(
            "infeasible" if best == math.inf else "needs the ILP" if bound < best * 0.999 else "tight"
        )
    assert outcomes == {"infeasible", "needs the ILP", "tight"}


@pytest.mark.parametrize("seed", range(15))
def test_the_ilp_alone_equals_brute_force(seed):
    problem = random_problem(seed).merged()
    kept = [np.isfinite(table).all(-1) for table in (*problem.nodes, *(edge.costs for edge in problem.edges))]
    found = solve_ilp(problem, kept, unit=0.01, gap=0, seconds=60)
    assert found.cost == pytest.approx(brute_force(problem), rel=1e-7)


@pytest.mark.parametrize("budget", [9, 10**6])
@pytest.mark.parametrize("seed", range(5))
def test_elimination_is_exact_within_its_budget_and_a_bound_beyond_it(seed, budget):
    rng = np.random.default_rng(seed)
    pairs = list(itertools.combinations(range(5), 2))
    terms = [rng.random(3) for _ in range(5)] + [rng.random((3, 3)) for _ in pairs]
    scopes = [(node,) for node in range(5)] + pairs
    total = sum(
        term.reshape([3 if n in scope else 1 for n in range(5)])
        for term, scope in zip(terms, scopes, strict=True)
    )
    elimination = Elimination(Ordering([3] * 5, pairs, budget))
    values = elimination.forward(np.concatenate([term.ravel() for term in terms]))
    least, choice = elimination.least(values), tuple(elimination.choose(values))
    regrets = np.split(elimination.regrets(values), np.cumsum([term.size for term in terms])[:-1])
    for regret, scope in zip(regrets, scopes, strict=True):
        true = total.min(axis=tuple(n for n in range(5) if n not in scope)).ravel()
        assert (least + regret <= true + 1e-9).all()
        assert budget == 9 or np.allclose(least + regret, true)
    assert budget == 9 or total[choice] == pytest.approx(total.min())


def test_a_search_that_runs_out_of_time_says_so_and_keeps_a_true_bound(monkeypatch):
    problem = next(
        p
        for p in map(random_problem, range(99))
        if relax(p).best.lower_bound < 0.99 * brute_force(p) < math.inf
    )
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    solution = solve(problem, time_limit=0.5)
    assert solution.timed_out
    assert solution.lower_bound < brute_force(problem) <= solution.cost
