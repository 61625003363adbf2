"""The search for a mixture of experts: its bound, its narrowing, and what is refused."""

import random
from functools import cache

import pytest

import shardplan
from shardplan import InputError
from shardplan.api import graph_of
from shardplan.cluster import load_cluster
from shardplan.search.bounds.lower_bounds import lower_bounds
from shardplan.search.candidates import narrowing
from shardplan.search.candidates.families import all_families
from shardplan.search.candidates.pipelines import free_pipelines
from shardplan.search.candidates.recipes import completions
from shardplan.search.objective.formulation import formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.solver import solve
from tests.models import cluster, llama_config


@cache
def mixture():
    return graph_of(llama_config(layers=4) | {"model_type": "mixtral", "num_local_experts": 4})


@pytest.mark.parametrize("seed", range(8))
def test_no_bound_exceeds_a_setting_that_it_covers(seed):
    rng = random.Random(seed)
    hardware = load_cluster(
        rng.choice(["h100:2x4", "l40s:8", cluster(4, 2, bandwidths=("1 GB/s", "100 GB/s"))])
    )
    options = {"batch": rng.choice([8, 32]), "seq": rng.choice([128, 4096])}
    workload, searcher = make_workload(mixture(), Options.read(options)), Searcher(60, silent)
    for families in (
        all_families(workload, hardware) + free_pipelines(workload, hardware, None, 2),
        completions({}, workload, hardware, None, [1, 2]),
    ):
        family = rng.choice([each for each in families if len(each.model_axes) < 2])
        row, column = rng.randrange(len(family.micro_batches)), rng.randrange(len(family.recompute_options))
        (bound,), prices = lower_bounds(family, [row]), searcher.prices(family.config(row, column))
        formulation = formulate(prices, limit=1e15)
        run = simulate(prices, formulation.sharding(solve(formulation.problem, gap=0.01).choice))
        assert (
            0.1 * run.step_seconds
            < max(bound.seconds[column], bound.host_seconds[column])
            <= run.step_seconds
        )
        assert bound.nbytes[column] <= run.peak.nbytes


def test_a_narrowed_search_is_about_as_good_as_a_full_one(monkeypatch):
    def search(most):
        monkeypatch.setattr(narrowing, "MOST_FAMILIES", most)
        monkeypatch.setattr(narrowing, "NEIGHBOURS", 3)
        return shardplan.plan(mixture(), "h100:2x4", batch=16, seq=4096)

    narrow, full = search(0), search(1000)
    assert narrow.solver.candidates < full.solver.candidates
    assert narrow.step_seconds == pytest.approx(full.step_seconds, rel=0.02)
    assert narrow.requires[0] == "experts"
    assert "FSDP+EP" in [baseline.name for baseline in narrow.baselines]


def test_a_router_with_fewer_rows_than_shards_is_not_turned_on_its_way():
    plan = shardplan.estimate(mixture(), "h100:2x8", batch=16, seq=4096, recipe="shard=16", recompute="none")
    assert "all_to_all" not in {each.kind for each in plan.collectives}


def test_ep_is_a_part_of_the_data_ranks_or_fills_what_is_left():
    def axes(recipe):
        plan = shardplan.estimate(mixture(), "h100:4", batch=4, seq=128, recipe=recipe, recompute="none")
        return dict(zip(plan.mesh.names, plan.mesh.shape, strict=True))

    assert axes("ep=4") == {"shard_ep": 4}
    assert axes("replicate=2,shard=2,ep=4") == {"replicate_ep": 2, "shard_ep": 2}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("shard=8,ep=8", "ep=8 must divide both the 4 experts in a layer of .* It can be 1, 2 or 4"),
        ("pp=4,tp=2,ep=4", "ep=4 must divide the 2 ranks of a stage.* it can be 1 or 2"),
        ("shard=2,tp=4,ep=2,etp=1", "ep spans 4 ranks of tp=4, and must be a multiple of that"),
        ("shard=2,tp=4,ep=2,etp=3", "etp=3 must divide tp=4"),
        ("shard=2,tp=4,ep=4,etp=4", "ep=4 must divide the 2 ranks that etp=4 leaves"),
    ],
)
@pytest.mark.parametrize("ask", [shardplan.plan, shardplan.estimate])
def test_a_degree_that_cannot_split_the_experts_is_named(ask, recipe, message):
    with pytest.raises(InputError, match=message):
        ask(mixture(), "h100:8", batch=8, recipe=recipe)
