"""The whole solver: presolve, prices, local improvement and branches, then the ILP on what survives."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardplan.solver.dual.ascent import Ascent
from shardplan.solver.dual.master import admissible
from shardplan.solver.dual.oracle import Oracle, Priced, PricePoint
from shardplan.solver.network import Network
from shardplan.solver.presolve import presolve
from shardplan.solver.primal.branching import Tree
from shardplan.solver.primal.neighbourhoods import Neighbourhoods
from shardplan.solver.problem import Floats, Problem, Solution
from shardplan.solver.standing import Standing

CLOSE_ENOUGH = 1e-4
"""The search for prices stops this near their best bound."""
FEW_PRICINGS = 400
"""The work of a search that is not thorough, in pricings of the whole network."""
FIRST_WORK, WORK_BEFORE_ILP = 0.25, 15.0
LATE_ROUND = 16
"""Branches do little for a network too large to eliminate, so there they start only now."""
MAX_VARIABLES = 60_000
"""HiGHS makes no headway on much larger programs."""


@dataclass(frozen=True)
class Relaxation:
    best: Solution
    prices: Floats
    point: PricePoint


def relax(
    problem: Problem, *, cutoff: float = math.inf, deadline: float = math.inf, prices: Floats | None = None
) -> Relaxation:
    """A bound from prices alone. Stops once it reaches `cutoff`. `deadline` is a time of `time.monotonic`.

    `prices`, from a similar problem, are tried first.
    """
    network = Network.of(problem)
    standing = Standing(network, cutoff=cutoff, deadline=deadline)
    top = Ascent(standing, network).climb(_start(network, prices), CLOSE_ENOUGH, whole=True)
    standing.prove(top.bound)
    return Relaxation(standing.best, top.prices, top.point)


def close_gap(
    relaxation: Relaxation,
    *,
    cutoff: float = math.inf,
    deadline: float = math.inf,
    gap: float = 0.0,
    thorough: bool = True,
) -> Solution:
    """Until the best choice is within `gap` of the bound, or the bound reaches `cutoff`.

    If not `thorough`, it stops after a few dozen branches, and never starts the ILP.
    """
    standing = Standing(relaxation.point.network, relaxation.best, cutoff, gap, deadline)
    if not standing.over:
        _search(standing, relaxation.point, thorough)
    return _answer(standing)


def solve(
    problem: Problem,
    *,
    time_limit: float = math.inf,
    gap: float = 0.0,
    progress: Callable[[Solution], None] | None = None,
) -> Solution:
    """`progress` hears of each better choice or bound, so a caller that interrupts still has the best so far."""
    deadline = time.monotonic() + time_limit
    standing = Standing(Network.of(problem), gap=gap, deadline=deadline, progress=progress)
    if (network := presolve(standing.root, deadline)) is None:
        standing.prove(math.inf)
    else:
        _search(standing, _start(network, None), thorough=True)
    return _answer(standing)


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


def _start(network: Network, prices: Floats | None) -> PricePoint:
    if prices is None or len(prices) != len(network.limits):
        prices = np.zeros(len(network.limits))
    return PricePoint(Oracle(network, recurs=True), network, admissible(network, np.array(prices)))


def _answer(standing: Standing) -> Solution:
    return replace(standing.best, timed_out=standing.over and not standing.settled)


def _search(standing: Standing, point: PricePoint, thorough: bool) -> None:
    """Run prices, local search, branching and the ILP in rounds, each with more work than the last."""
    ascent = Ascent(standing, point.network)
    neighbourhoods = Neighbourhoods(ascent)
    budget = math.inf if thorough else FEW_PRICINGS * point.oracle.work
    tree: Tree | None = None
    ilp_tried = False
    for number in itertools.count():
        work = min(max(FIRST_WORK * 1.3**number, 15 * point.oracle.work), budget - standing.work)
        top = ascent.climb(point, min(CLOSE_ENOUGH, max(standing.gap, 1e-7) / 4), work, whole=True)
        standing.prove(top.bound)
        assert ascent.latest is not None
        latest, point = ascent.latest, ascent.latest.point if point.oracle.rough else top.point
        if point.oracle.rough and not standing.over:
            share = min(0.4 + number / 2, 2 if point.oracle.elimination else 1)
            neighbourhoods.search(latest, min(work * share, budget - standing.work))
        if standing.over:
            return
        if point.oracle.rough and (pruned := _pruned(standing, top)):
            point, tree = pruned, None
            continue
        if not point.oracle.rough or (point.oracle.elimination and number >= 2) or number >= LATE_ROUND:
            tree = tree or Tree(ascent, top.point, top.bound)
            tree.grow(work / (1 + 2 * point.oracle.rough) if thorough else budget - standing.work, whole=True)
        if standing.over or standing.work >= budget or (tree and tree.finished):
            return
        if thorough and standing.work >= WORK_BEFORE_ILP and not ilp_tried:
            from shardplan.solver.primal.ilp import solve_ilp  # most problems never need it

            bounds = top.bound + top.entry_regrets
            if (kept := bounds < standing.wanted).sum() <= MAX_VARIABLES:
                ilp_tried = True
                standing.exclude(bounds[~kept].min(initial=math.inf))
                solve_ilp(standing, top.network, kept, ascent.master.moments if ascent.master else [])


def _pruned(standing: Standing, top: Priced) -> PricePoint | None:
    """Without the options that the bound rules out, if that leaves much less."""
    network, bounds = top.network, top.bound + top.regrets
    kept = bounds < standing.wanted
    if network.entries_with(kept) > 0.6 * len(network.amounts):
        return None
    standing.exclude(bounds[~kept].min(initial=math.inf))
    if not network.counts(kept).all():
        standing.prove(math.inf)
        return top.point
    return top.point.restricted(kept)
