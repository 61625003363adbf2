"""Counting forwards in the search and the plan: their price, their bounds, and who goes without them."""

import random

import pytest

import shardplan
from shardplan.cluster import load_cluster
from shardplan.reports.replay import replay
from shardplan.search.bounds.lower_bounds import lower_bounds
from shardplan.search.candidates.recipes import completions
from shardplan.search.objective.formulation import TIE_BREAK, formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate, simulate_program
from shardplan.solver import solve
from shardplan.step.lower import lower
from tests.launchers.jobs import graph, planned

LONG = {"batch": 16, "seq": 4096}


def test_the_bounds_and_the_objective_stay_below_the_simulator():
    workload, rng = make_workload(graph("qwen3_moe"), Options(**LONG)), random.Random(0)
    for family in rng.sample(completions({}, workload, load_cluster("l40s:4"), None, [1, 2]), 6):
        row = rng.randrange(not family.pipeline, len(family.micro_batches))
        (bound,), prices = lower_bounds(family, [row]), Searcher(60, silent).prices(family.config(row, 0))
        formulation = formulate(prices, limit=1e15)
        solution = solve(formulation.problem, gap=0.01)
        run = simulate(prices, formulation.sharding(solution.choice))
        assert 0 < run.counting_seconds < run.step_seconds / 2
        assert (
            max(bound.seconds[0], bound.host_seconds[0], solution.cost / (1 + TIE_BREAK)) <= run.step_seconds
        )
        unfolded, _ = simulate_program(lower(run.routes, folded=False))
        assert unfolded[0].step_seconds == pytest.approx(run.step_seconds)


def test_the_search_counts_only_where_one_micro_batch_does_not_fit():
    roomy = planned("shard=4", "qwen3_moe", "h100:4", micro_batch=None, **LONG)
    assert roomy.passes == 1 and "counting-forward" not in roomy.requires
    limit = roomy.memory.reserve_bytes + int(0.7 * roomy.memory.peak_bytes)
    tight = planned("shard=4", "qwen3_moe", "h100:4", micro_batch=None, memory_limit=limit, **LONG)
    assert tight.fits and tight.passes == 2 and "counting-forward" in tight.requires
    assert any("1 of the 2 passes" in each and "--micro-batch 2" in each for each in tight.warnings)
    given = planned("shard=4", "qwen3_moe", "h100:4", micro_batch=2, **LONG)
    assert "counting-forward" not in given.requires
    counting, *others = replay(tight).phases
    assert counting.name == "counting forwards"
    assert counting.seconds == pytest.approx(tight.step_seconds - given.step_seconds)
    forward = next(each for each in others if each.name == "first forward")
    assert 0.5 * forward.seconds < counting.seconds < forward.seconds  # it leaves out the head
    assert (
        "counting forwards" in shardplan.export(tight.model_copy(update={"fits": False}), "megatron").notes[0]
    )


def test_a_launcher_gets_micro_batches_and_no_counting_forward():
    own, theirs = (
        planned("pp=2,replicate=2", "qwen3_moe", "h100:4", micro_batch=None, launcher=launcher)
        for launcher in (None, "megatron")
    )
    assert own.passes > 1 and "counting-forward" in own.requires
    assert theirs.passes > 1 and "counting-forward" not in theirs.requires
    assert any("balances its own tokens" in each for each in theirs.warnings)
    shown = replay(own)
    assert all(shown.phases[stage.runs[0][0]].name == "counting forwards" for stage in shown.pipeline.stages)
    ends = [
        stage.runs[-1][2] / 1e9 + shown.phases[stage.runs[-1][0]].seconds for stage in shown.pipeline.stages
    ]
    assert max(ends) == pytest.approx(own.step_seconds, rel=1e-5)
