"""Cuts inside blocks, on real ranks against plain PyTorch, and their memory against the dry run."""

from dataclasses import replace

import pytest

from shardplan.cluster import load_cluster
from shardplan.plans.writing import write_plan
from shardplan.search.candidates.pipelines import free_pipelines
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.search.stages.finer_cuts import parted
from shardplan.sharding.options import Options
from shardplan.sharding.pipeline import Pipeline, Schedule
from shardplan.sharding.workload import make_workload
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.search.test_block_parts import WideTop, wide_top, wide_top_inputs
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
