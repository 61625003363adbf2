"""When attention is a ring, when experts run in halves, and what the bounds make of both."""

import itertools
import random
from collections import Counter

import pytest

import shardplan
from shardplan.api import graph_of
from shardplan.cluster import load_cluster
from shardplan.graph.nodes import Call
from shardplan.graph.ops.ring_steps import Ring
from shardplan.graph.ops.shape_rules import attention
from shardplan.plans.needs import priced_routes
from shardplan.reports.explain import explain
from shardplan.search.bounds.lower_bounds import lower_bounds
from shardplan.search.candidates.recipes import recipe_families
from shardplan.search.objective.formulation import formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe, parse_recipe
from shardplan.sharding.strategy import RING, derive
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.solver import solve
from tests.models import cluster, llama, llama_config
from tests.plans.test_experts import mixture

SLOW_LINKS = cluster(4, bandwidths=("2 GB/s",))


@pytest.mark.parametrize("members", range(2, 10))
def test_a_causal_ring_computes_each_visible_pair_of_halves_once_and_shares_them_evenly(members):
    ring, everyone, seen = Ring(members, is_causal=True), range(members), Counter()
    for member, step in itertools.product(everyone, everyone):
        owner = ring.behind(member, step)
        assert owner == ring.behind(ring.behind(member, 1), step - 1)
        queries, keys = ((2 * each, 2 * ring.mirror(each) + 1) for each in (member, owner))
        seen.update((queries[row], keys[column]) for row, column in ring.pairs(member, step))
    halves = range(2 * members)
    assert seen == Counter((query, key) for query in halves for key in halves if query // 2 > key // 2)
    most = [max(len(ring.pairs(member, step)) for member in everyone) for step in everyone]
    assert most == [ring.most_pairs(step) for step in everyone]
    assert sum(most) == seen.total() // members + members % 2


@pytest.mark.parametrize(
    ("changes", "uses", "runs"),
    [
        ({}, (RING, RING), True),
        ({}, (RING, "h"), True),
        ({"window": 16}, (RING, "b"), True),
        ({"window": 15}, (RING, "b"), False),
        ({"dropout_p": 0.1}, (RING, "b"), False),
        ({"softcap": 30.0}, (RING, "b"), False),
        ({"unfused": True}, (RING, "b"), False),
        ({"mask": (2, 1, 1, 16)}, (RING, "b"), False),
        ({"length": 12}, (RING, RING), False),
        ({"length": 12, "is_causal": False}, (RING, RING), True),
        ({}, (RING, "s"), False),
        ({}, (RING, "g"), False),
    ],
)
def test_a_ring_is_a_strategy_only_where_it_is_exact(changes, uses, runs):
    attrs = {"is_causal": True} | changes
    length, mask = attrs.pop("length", 16), attrs.pop("mask", None)
    query, key = (2, 4, length, 8), (2, 2, length, 8)
    factoring = attention(Call((query, key, key, mask), ("float32",) * 4, query, "float32", attrs))
    strategy = derive(factoring, uses, (2, 2)) if factoring.ring_length else None
    assert (strategy is not None) == runs
    assert not runs or not any(layout.pending for layout in (strategy.output, *strategy.input_gradients[:3]))


def test_long_sequences_on_slow_links_take_a_ring_which_is_named():
    asked = {"batch": 1, "seq": 65536, "recipe": "cp=4", "recompute": "none"}
    ring, gathered = (
        shardplan.estimate(llama(), SLOW_LINKS, overlap=way, **asked) for way in ("auto", "none")
    )
    assert "ring" in ring.requires and "(ring attention)" in ring.summary
    assert "ring" not in gathered.requires and "(ring attention)" not in gathered.summary
    assert ring.step_seconds < gathered.step_seconds and ring.memory.peak_bytes < gathered.memory.peak_bytes
    routes = priced_routes(shardplan.Plan.from_dict(ring.to_dict()))
    assert simulate(routes.prices, routes.sharding).step_seconds == pytest.approx(ring.step_seconds)
    choices = [each.choice for each in explain(ring, "layers.1.self_attn").decisions]
    assert sum(choice.endswith("as a ring") for choice in choices) == 1


def test_halves_are_taken_only_where_they_gain():
    def cost(seq, hardware, **options):
        graph = mixture(d=1024, f=4096, seq=seq)
        plan = shardplan.estimate(graph, hardware, recipe="replicate=4,ep=4", micro_batch=2, **options)
        routes = priced_routes(plan)
        return routes.cost(routes.analysis.index["y"]).pieces, plan.step_seconds

    (pieces, overlapped), (whole, plain) = cost(8192, SLOW_LINKS), cost(8192, SLOW_LINKS, overlap="none")
    assert (pieces, whole) == (2, 1) and overlapped < plain
    assert cost(4, "h100:4")[0] == 1


@pytest.mark.parametrize(
    ("recipe", "schedule"),
    [
        ("cp=4,shard=2,ep=2", "auto"),
        *itertools.product(
            ["pp=2,shard=4,ep=2,zero=1", "pp=4,shard=2,ep=2,zero=2"], ["1f1b", "zero-bubble", "dualpipe-v"]
        ),
    ],
)
def test_the_bounds_stay_below_rings_halves_and_split_schedules(recipe, schedule):
    rng, degrees = random.Random(recipe + schedule), parse_recipe(recipe)
    graph = graph_of(llama_config(layers=8) | {"model_type": "mixtral", "num_local_experts": 4})
    for speed in ("0.2 GB/s", "20 GB/s"):
        options = {
            "batch": 32,
            "seq": rng.choice([128, 8192]),
            "schedule": schedule,
            "stages": degrees.get("pp"),
        }
        workload, searcher = make_workload(graph, Options.read(options)), Searcher(60, silent)
        hardware = load_cluster(cluster(8, bandwidths=(speed,)))
        family = rng.choice(recipe_families(workload, hardware, Recipe(**degrees), None))
        row = rng.randrange(len(family.micro_batches))
        (bound,), prices = lower_bounds(family, [row]), searcher.prices(family.config(row, 0))
        assert not family.pipeline or family.pipeline.schedule.value == schedule
        formulation = formulate(prices, limit=1e15)
        run = simulate(prices, formulation.sharding(solve(formulation.problem, gap=0.01).choice))
        assert 0.1 * run.step_seconds < bound.seconds[0] <= run.step_seconds


@pytest.mark.parametrize(("members", "seq"), list(itertools.product((4, 8), (384, 49152))))
def test_the_solver_lies_between_the_bound_and_the_simulator_of_a_ring(members, seq):
    workload = make_workload(llama(), Options.read({"batch": 1, "seq": seq, "recompute": "none"}))
    hardware = load_cluster(cluster(members, bandwidths=("5 GB/s",), latency="0 s"))
    (family,) = recipe_families(workload, hardware, Recipe(cp=members), None)
    (bound,), prices = lower_bounds(family, [0]), Searcher(60, silent).prices(family.config(0, 0))
    formulation = formulate(prices, limit=1e15)
    solution = solve(formulation.problem, gap=0.001)
    run = simulate(prices, formulation.sharding(solution.choice))
    assert seq < 1000 or any(RING in run.routes.sharding.strategy(i).uses for i in prices.analysis.operators)
    assert bound.seconds[0] <= solution.cost <= run.step_seconds * 1.001
