"""Recipes whose `ep` spans the model's ranks: their meshes, their place in the search, and their exports."""

import itertools
import math
import random

import pytest

import shardplan
from shardplan.cluster import load_cluster
from shardplan.search.bounds.lower_bounds import lower_bounds
from shardplan.search.candidates.recipes import baseline_recipes, completions
from shardplan.search.objective.formulation import formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe, parse_recipe
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.solver import solve
from tests.launchers.jobs import graph, groups, planned
from tests.launchers.test_export import objections
from tests.launchers.test_stages_and_experts import EIGHT, flags, titan


@pytest.mark.parametrize(
    ("recipe", "axes"),
    [
        ("shard=4,tp=2,ep=2", {"shard": 2, "shard_ep": 2, "tp": 2}),
        ("shard=4,tp=2,ep=2,etp=1", {"shard": 4, "tp_ep": 2}),
        ("shard=4,cp=2,ep=4,etp=1", {"shard": 2, "shard_ep": 2, "cp_ep": 2}),
        ("shard=2,tp=4,ep=4", {"shard": 2, "tp_ep": 4}),
        ("shard=2,tp=4,ep=4,etp=2", {"shard_ep": 2, "tp_ep": 2, "tp": 2}),
        ("pp=8,shard=16,tp=2,ep=32", {"pp": 8, "shard_ep": 16, "tp_ep": 2}),
    ],
)
def test_ep_takes_data_ranks_if_it_can_and_else_the_nearest(recipe, axes):
    assert Recipe(**parse_recipe(recipe)).axes == tuple(axes.items())


def test_a_mesh_gives_its_recipe_back():
    keys, count = ("replicate", "shard", "cp", "ulysses", "tp", "ep", "etp"), 0
    for sizes in itertools.product((1, 2), (1, 2, 3), (1, 4), (1, 2), (1, 2, 4), (1, 2, 4, 6, 16), (0, 1, 2)):
        if (recipe := Recipe(**dict(zip(keys, sizes, strict=True)))).has_ranks_for_experts:
            roles, shape = zip(*recipe.axes, strict=True)
            again, count = Recipe.of_axes(roles, shape), count + 1
            assert math.prod(shape) == recipe.devices
            assert (again.axes, again.ep, again.expert_tp) == (recipe.axes, recipe.ep, recipe.expert_tp)
    assert count > 500


def test_megatron_and_torchtitan_get_the_folded_groups():
    plan = planned("pp=2,tp=2,sp=1,ep=4,zero=1", "mixtral", **EIGHT)
    assert plan.recipe == Recipe(pp=2, shard=2, tp=2, sp=1, ep=4, zero=1).to_dict()
    assert groups(plan, "_ep") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "Ulysses" not in plan.summary
    given, degrees = flags(plan), titan(plan)
    sizes = [given[f"{kind}-parallel-size"] for kind in ("tensor-model", "expert-model", "expert-tensor")]
    assert sizes == ["2", "4", "1"]
    assert (degrees["tensor_parallel_degree"], degrees["expert_parallel_degree"]) == (2, 4)


def test_torchtitan_takes_no_split_width_and_both_take_a_folded_sequence():
    plan = planned("shard=2,tp=4,sp=1,ep=4,etp=2,zero=1", "mixtral", **EIGHT)
    assert flags(plan)["expert-tensor-parallel-size"] == "2" and "width" in objections(plan)["torchtitan"]
    found = objections(planned("shard=4,cp=2,ep=2,etp=1", "mixtral", **EIGHT))
    assert found["megatron"] is found["torchtitan"] is None


def test_the_search_for_torchtitan_folds_an_ep_that_it_is_given():
    sizes = {"batch": 8, "seq": 16, "recompute": "none", "micro_batch": 4, "stages": 1}
    plan = shardplan.plan(
        graph("mixtral"), "h100:4", recipe="shard=2,tp=2,ep=2", launcher="torchtitan", **sizes
    )
    assert (plan.recipe["etp"], plan.mesh.names) == (1, ["shard", "tp_ep"])


def test_folded_recipes_are_candidates_and_baselines_and_their_bounds_hold():
    workload = make_workload(graph("mixtral"), Options(batch=16, seq=2048))
    hardware, rng = load_cluster("h100:2x4"), random.Random(0)
    usual = baseline_recipes(workload, hardware, None)["PP+TP+EP+ZeRO-1"]
    assert usual == [Recipe(pp=2, shard=2, zero=1, tp=2, sp=1, ep=4)]
    folded = [each for each in completions({}, workload, hardware, None, [1, 2]) if each.recipe.is_folded]
    assert {"tp_ep", "cp_ep", "ulysses_ep"} <= {role for each in folded for role in each.roles}
    for family in rng.sample(folded, 5):
        row = rng.randrange(len(family.micro_batches))
        (bound,), prices = lower_bounds(family, [row]), Searcher(60, silent).prices(family.config(row, 0))
        formulation = formulate(prices, limit=1e15)
        run = simulate(prices, formulation.sharding(solve(formulation.problem, gap=0.01).choice))
        assert max(bound.seconds[0], bound.host_seconds[0]) <= run.step_seconds
        assert bound.nbytes[0] <= run.peak.nbytes


def test_the_embedding_and_the_head_may_be_chunks_of_their_own_in_the_exports():
    plan = planned("pp=4,replicate=2", **EIGHT)
    assert flags(plan)["pipeline-model-parallel-layout"] == "E|t*1|t*1|L"
    chunks = titan(plan)["pipeline_parallel_module_fqns_per_model_part"]
    assert chunks == [["tok_embeddings"], ["layers.0"], ["layers.1"], ["norm", "lm_head"]]
    assert plan.pipeline.stages[0].parameter_count == 101 * 32
