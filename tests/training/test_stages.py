"""Stages that differ, on real ranks against plain PyTorch, and their memory against the dry run."""

import random
from dataclasses import replace

import pytest

import shardplan
from shardplan.cluster import load_cluster
from shardplan.plans.writing import write_plan
from shardplan.search.candidates.pipelines import free_pipelines
from shardplan.search.objective.space import decision_options
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.search.stages.finer_cuts import parted
from shardplan.search.stages.own_shardings import by_stage_kind
from shardplan.sharding.config import Sharding
from shardplan.sharding.options import Options
from shardplan.sharding.pipeline import Pipeline, Schedule
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.search.test_block_parts import WideTop, wide_top, wide_top_inputs
from tests.search.test_stage_memory import own_shardings
from tests.training.oracle import NO_SOLVER, assert_step_matches


def cut_at(graph, cuts, cluster="cpu:2", schedule=Schedule.ONE_F_ONE_B, **options):
    options = {"precision": "fp32", "stages": 2, "micro_batch": 1, "recompute": "none"} | options
    workload = parted(make_workload(graph, Options.read(options)))
    pipeline = Pipeline(2, cuts, len(workload.structure.blocks), schedule=schedule)
    family = replace(free_pipelines(workload, load_cluster(cluster), None, 2)[-1], pipeline=pipeline)
    return write_plan(Searcher(60, silent).fastest([family], "").simulation, str(cuts), [], NO_SOLVER)


def steps_match(cases):
    for model, plan, inputs in cases:
        assert_step_matches(model, plan, inputs)


def assert_peaks_are_predicted(plan):
    stages = dry_run(plan)["stages"]
    assert stages
    for stage in stages:
        assert stage["peak_bytes"] == pytest.approx(stage["predicted_peak_bytes"], rel=0.03)


def test_cuts_inside_blocks_give_plain_gradients():
    decoder = zoo.model("llama"), zoo.graph("llama"), zoo.inputs("llama")
    top = WideTop(), wide_top(), wide_top_inputs()
    cases = [
        (decoder, (1,), {}),
        (decoder, (1, 2, 3), {"schedule": Schedule.ZERO_BUBBLE, "recompute": "full"}),
        (top, (6,), {"recompute": "full"}),
        (top, (1, 2, 7), {"schedule": Schedule.DUAL_PIPE_V}),
    ]
    runs = [(model, cut_at(graph, cuts, **more), inputs) for (model, graph, inputs), cuts, more in cases]
    on_ranks(steps_match, 2, runs)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_peaks_of_a_cut_inside_a_block_are_predicted(recompute):
    assert_peaks_are_predicted(cut_at(llama(), (3,), "cpu:4", batch=4, seq=512, recompute=recompute))


def mixed_cpus(processes):
    levels = [{"size": processes, "bandwidth": "1.5 GB/s", "latency": "10 ms"}]
    slow = {
        "preset": "cpu",
        "memory": "2 GiB",
        "compute": "20 GFLOP/s",
        "memory_bandwidth": "2 GB/s",
        "launch": "40 us",
    }
    return {"pools": [f"cpu:{processes}", {"device": slow, "levels": levels}]}


def randomly_by_stage(graph, seed):
    """Any option at each decision node of each stage, whose pools price paths differently."""
    rng, options = random.Random(seed), {"precision": "fp32", "stages": 2, "micro_batch": 1, "interleave": 1}
    families = free_pipelines(
        make_workload(graph, Options.read(options)), load_cluster(mixed_cpus(2)), None, 2
    )
    config = by_stage_kind(families[seed % len(families)]).config(0, 0)
    prices = Searcher(1, silent).prices(config)
    choices = [rng.choice(options) for options in decision_options(prices)]
    return write_plan(simulate(prices, Sharding(config, choices)), f"random {seed}", [], NO_SOLVER)


def test_mixed_pools_with_a_sharding_for_each_stage_give_plain_gradients():
    model, graph, inputs = zoo.model("llama"), zoo.graph("llama"), zoo.inputs("llama")
    searched = shardplan.plan(graph, cluster=mixed_cpus(2), precision="fp32", stages=2, micro_batch=1)
    assert [stage.limit_bytes for stage in searched.pipeline.stages] == [8 << 30, 2 << 30]
    plans = [searched, *(randomly_by_stage(graph, seed) for seed in range(2))]
    on_ranks(steps_match, 4, [(model, plan, inputs) for plan in plans])


def test_the_peaks_of_stages_with_their_own_shardings_are_predicted():
    assert_peaks_are_predicted(write_plan(own_shardings()[1].simulation, "", [], NO_SOLVER))


def test_the_peaks_on_a_mixed_cluster_are_predicted():
    plan = shardplan.estimate(
        llama(), cluster=mixed_cpus(2), recipe="pp=2,shard=2", batch=8, seq=512, micro_batch=1
    )
    assert_peaks_are_predicted(plan)
