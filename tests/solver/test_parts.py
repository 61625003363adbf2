import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from shardplan.solver.dual import elimination, master
from shardplan.solver.dual.crossing import crossed
from shardplan.solver.dual.messages import Messages
from shardplan.solver.dual.ordering import Ordering
from shardplan.solver.network import Network
from shardplan.solver.presolve import presolve
from tests.solver.puzzles import clocked, every_cost, timed


def choices(network):
    return np.array(list(itertools.product(*map(range, network.sizes))))


def plain(seed):
    """A network with loops and parallel edges, its entries' costs, and the entries of every choice."""
    network = Network.of(clocked(seed, edges=14))
    return network, network.amounts[:, 0].copy(), network.entries(choices(network))


def least_with_each(values, used):
    least = np.full(len(values), np.inf)
    np.minimum.at(least, used, values[used].sum(axis=1, keepdims=True))
    return least


@pytest.mark.parametrize("small_table", [0, 10**6])
@pytest.mark.parametrize("budget", [9, 10**6])
def test_elimination_is_exact_within_its_budget_and_a_bound_beyond_it(budget, small_table, monkeypatch):
    monkeypatch.setattr(elimination, "SMALL_TABLE", small_table)
    monkeypatch.setattr(elimination, "CHUNK", 8)
    for network, given, used in map(plain, range(15)):
        order = elimination.Elimination(Ordering(network.sizes.tolist(), network.pairs.tolist(), budget))
        values, true = order.forward(given), least_with_each(given, used)
        bounds = order.least(values) + order.regrets(values)
        reached = np.isin(np.arange(len(given)), used)
        assert (bounds <= true + 1e-12).all()
        if budget > 9:
            assert bounds[reached] == pytest.approx(true[reached])
            assert given[network.entries(order.choose(values))].sum() == pytest.approx(true.min())


def test_messages_change_no_choices_cost_and_raise_a_true_bound():
    gains = []
    for seed in range(15):
        network = Network.of(clocked(seed, edges=14))
        network = network.restricted(network.open)
        values, used = np.minimum(network.amounts[:, 0], 1), network.entries(choices(network))
        messages, own, true = Messages(network), values[: network.options], least_with_each(values, used)
        messages.load(values)
        first = messages.least(own, flow := messages.no_flow())
        for _ in range(10):
            messages.sweep(own, flow)
        assert messages.shift(flow)[used].sum(axis=1) == pytest.approx(0, abs=1e-12)
        assert (messages.least(own, flow) + messages.regrets(own, flow) <= true[: len(own)] + 1e-12).all()
        gains.append((messages.least(own, flow) - first) / max(true.min() - first, 1e-9))
    assert np.median(gains) > 0.9


def test_crossing_gives_the_best_of_all_mixes_of_whole_pieces():
    rng, wins = np.random.default_rng(0), 0
    for seed in range(30):
        network = Network.of(clocked(seed, nodes=20, edges=12))
        values, parents = np.minimum(network.amounts[:, 0], 1), rng.integers(network.sizes, size=(2, 20))
        child = crossed(network, values, *parents)
        cost, least = values[network.entries(child)].sum(), values[network.entries(parents)].sum(axis=1).min()
        assert (child == parents).any(axis=0).all()
        assert cost <= least + 1e-15
        wins += cost < least
    assert wins > 20


def test_presolve_keeps_the_optimum_and_every_remaining_choices_cost():
    shrunk = 0
    for problem in [*map(timed, range(60)), *map(clocked, range(10))]:
        costs, network = every_cost(problem), presolve(Network.of(problem), math.inf)
        left = [] if network is None else choices(network)
        originals = [costs[tuple(network.original(choice))] for choice in left]
        assert min(originals, default=math.inf) == costs.min()
        assert [network.cost(choice) for choice in left[:20]] == pytest.approx(originals[:20])
        shrunk += len(left) < costs.size / 4
    assert shrunk > 30


def test_the_master_still_mixes_well_after_it_forgets_old_choices(monkeypatch):
    network = Network.of(replace(clocked(0), limits={}))
    every = [choice for choice in choices(network) if np.isfinite(network.totals(choice)).all()] * 8
    costs = []
    for stored in (10**9, 0):
        monkeypatch.setattr(master, "MAX_STORED", stored)
        mixer = master.Master(network, network.totals(every[0]))
        for choice in every[:300]:
            mixer.add(network, choice, network.totals(choice))
            cost, _ = mixer.prices(np.zeros(5))
        costs.append((cost, len(mixer._choices)))
    assert costs[1][0] == pytest.approx(costs[0][0], rel=0.01)
    assert costs[1][1] < costs[0][1]
