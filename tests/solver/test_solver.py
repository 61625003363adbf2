import itertools
import math
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from shardplan.solver import best_with, close_gap, regrets_of, relax, solve, solving
from shardplan.solver.dual import oracle
from shardplan.solver.network import Network
from shardplan.solver.primal import branching
from shardplan.solver.primal.ilp import solve_ilp
from shardplan.solver.standing import Standing
from tests.solver.puzzles import clocked, every_cost, timed


@pytest.fixture(params=["exact", "split", "rough", "messages"])
def way(request, monkeypatch):
    """Shrinks the budgets, so that small problems take the way of large ones."""
    if request.param != "exact":
        for name in ("TABLE", "TRIPLE_TABLE", "ROUGH_TABLE"):
            monkeypatch.setattr(oracle, name, 9)
        monkeypatch.setattr(oracle, "FEW_SPLITS", 99 if request.param == "split" else 0)
        monkeypatch.setattr(oracle, "MAX_ROUGH_NODES", 0 if request.param == "messages" else 99)
        monkeypatch.setattr(oracle, "_CACHES", {})
        monkeypatch.setattr(solving, "FIRST_WORK", 1e-5)
        monkeypatch.setattr(solving, "LATE_ROUND", 2)
        monkeypatch.setattr(branching, "REBUILD_WORK", 0)
    return request.param


@pytest.mark.parametrize("make", [clocked, timed])
def test_the_solver_equals_brute_force_and_its_bound_is_always_true(make, way):
    outcomes = set()
    for seed in range(70 if way == "exact" else 10):
        problem, heard = make(seed), []
        costs = every_cost(problem)
        best, relaxation = costs.min(), relax(problem)
        for solution in (solve(problem, progress=heard.append), close_gap(relaxation)):
            assert solution.cost == pytest.approx(best, rel=1e-8), seed
            assert solution.lower_bound == pytest.approx(best, rel=1e-8, abs=problem.whole_costs), seed
            assert not solution.timed_out
            heard.append(solution)
        for solution in (*heard, relaxation.best):
            assert solution.lower_bound <= best * (1 + 1e-10), seed
            assert solution.choice is None or costs[solution.choice] == pytest.approx(solution.cost)
        outcomes.add("none" if best == math.inf else relaxation.best.lower_bound < best * 0.99)
    assert outcomes >= ({"none", True, False} if way == "exact" else {True})


def test_any_starting_prices_give_a_true_bound_and_good_ones_exclude_at_once():
    rng = np.random.default_rng(0)
    for problem in map(clocked, range(25)):
        best, first = every_cost(problem).min(), relax(problem)
        wild = rng.normal(size=5) * [9, 9, 9, 1e-11, 1e-11]
        assert relax(problem, prices=wild, deadline=0).best.lower_bound <= best * (1 + 1e-10)
        if best < math.inf:
            cutoff = first.best.lower_bound * 0.999
            assert relax(problem, prices=first.prices, cutoff=cutoff, deadline=0).best.lower_bound >= cutoff


def test_a_cutoff_or_a_gap_ends_the_search_with_a_true_bound():
    for problem in map(clocked, range(25)):
        if (best := every_cost(problem).min()) < math.inf:
            assert (
                best * 0.99 <= close_gap(relax(problem), cutoff=best * 0.99).lower_bound <= best * (1 + 1e-10)
            )
            rough = solve(problem, gap=0.05)
            assert rough.cost * 0.95 <= rough.lower_bound <= best * (1 + 1e-10)


def test_the_alternatives_at_a_node_equal_brute_force():
    for problem in map(clocked, range(10)):
        true = every_cost(problem).reshape(len(problem.nodes[0]), -1).min(axis=1)
        assert (regrets_of(problem, solve(problem), 0) <= true * (1 + 1e-10)).all()
        assert [best_with(problem, 0, option, gap=0).cost for option in range(len(true))] == pytest.approx(
            true
        )
        free = replace(problem, clocks=[(0,)], limits={})
        true = every_cost(free).reshape(len(true), -1).min(axis=1)
        assert regrets_of(free, solve(free), 0) == pytest.approx(true)


@pytest.mark.parametrize(
    "problem", [clocked(0), clocked(3), timed(1), timed(5), replace(clocked(0), limits={3: 1.0})]
)
def test_the_ilp_alone_equals_brute_force(problem):
    standing = Standing(network := Network.of(problem))
    solve_ilp(standing, network, network.allowed & (network.amounts[:, 0] < 1e9), [])
    best = every_cost(problem).min()
    assert standing.best.cost == pytest.approx(best)
    assert standing.best.lower_bound == pytest.approx(best, abs=problem.whole_costs, rel=1e-6)


def test_the_ilp_finishes_what_the_branches_leave(monkeypatch):
    problem = next(p for p in map(clocked, range(99)) if 0.03 < relax(p).best.gap < 1)
    monkeypatch.setattr(solving, "WORK_BEFORE_ILP", 0)
    monkeypatch.setattr(solving.Tree, "grow", lambda *_, **__: None)
    solution, best = solve(problem, time_limit=120), every_cost(problem).min()
    assert (solution.cost, solution.lower_bound) == pytest.approx((best, best), rel=1e-7)


def test_the_ilp_is_killed_at_the_deadline():
    network = Network.of(replace(clocked(0, nodes=60, options=8, edges=300), limits={}))
    network = replace(network, amounts=np.nan_to_num(network.amounts, posinf=1.0))
    before = set(psutil.Process().children())
    standing = Standing(network, deadline=time.monotonic() + 0.5)
    solve_ilp(standing, network, network.allowed, [])
    assert standing.over and not standing.settled
    assert set(psutil.Process().children()) <= before


def test_a_search_that_runs_out_of_time_says_so_and_keeps_a_true_bound(monkeypatch):
    problem = next(p for p in map(clocked, range(99)) if 0.03 < relax(p).best.gap < 1)
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    solution = solve(problem, time_limit=0.5)
    assert solution.timed_out
    assert solution.lower_bound < every_cost(problem).min() <= solution.cost


def test_equal_problems_give_equal_answers_however_fast_the_clock_runs(monkeypatch):
    first = solve(timed(4, nodes=30, edges=45), time_limit=1e9)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=100).__next__)
    assert first.choice is not None
    assert solve(timed(4, nodes=30, edges=45), time_limit=1e9) == first


def test_importing_the_solver_loads_no_linear_programming():
    code = "import sys, shardplan.solver; sys.exit(bool({'pulp', 'highspy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
