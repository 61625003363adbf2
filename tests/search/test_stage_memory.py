"""Stages that differ: in their devices, in how much they hold, and in how they are sharded."""

import math
import random
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest

import shardplan
from shardplan.cluster import load_cluster
from shardplan.plans.reading import Reading
from shardplan.plans.writing import write_plan
from shardplan.search.bounds.lower_bounds import lower_bounds
from shardplan.search.candidates.cuts import balanced_cuts
from shardplan.search.candidates.pipelines import free_pipelines, has_default_cuts
from shardplan.search.objective.formulation import TIE_BREAK, TIME_ROWS, formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.search.stages.own_shardings import with_own_shardings
from shardplan.search.stages.tune_stages import with_fitting_cuts
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate, simulate_routes
from shardplan.solver import solve
from tests.models import cluster, llama
from tests.training.oracle import NO_SOLVER

ONE_F_ONE_B = {"interleave": 1, "schedule": "1f1b"}


def pool(devices, memory="16 GiB", slower=1):
    device = {"memory": memory, "compute": 100e12 / slower, "memory_bandwidth": 1e12 / slower}
    return cluster(1, devices) | {"device": device | {"name": f"{slower} times slower"}}


@cache
def deep(**options):
    return make_workload(llama(12), Options.read({"batch": 32, "seq": 1024} | options))


def data_parallel_stages(workload, hardware):
    families = free_pipelines(workload, load_cluster(hardware), None, workload.options.stages)
    return [family for family in families if not family.model_axes]


@pytest.mark.parametrize("seed", range(10))
def test_cuts_for_stages_of_different_speeds_are_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    sums = np.cumsum(np.pad(rng.uniform(0.2, 1, 9) * rng.uniform(1, 3, (3, 1)), [(0, 0), (1, 0)]), axis=1)

    def slowest(cuts):
        return max(
            sums[s, b] - sums[s, a] for s, (a, b) in enumerate(zip((0, *cuts), (*cuts, 9), strict=True))
        )

    assert slowest(balanced_cuts(sums, 3, 1)) == pytest.approx(
        min(map(slowest, combinations(range(1, 9), 2)))
    )


def test_each_stage_is_priced_as_on_a_cluster_of_its_own_devices():
    pools = [pool(2), pool(2, slower=3)]
    plan = shardplan.estimate(
        llama(12), cluster={"pools": pools}, recipe="pp=2,tp=2", batch=16, micro_batch=1
    )
    assert plan.pipeline.cuts == [9] and "mixed-cluster" in plan.requires
    assert simulate_routes(Reading(plan).routes()).step_seconds == pytest.approx(plan.step_seconds)
    flops = simulate_routes(Reading(plan).routes()).model_flops
    assert plan.mfu == pytest.approx(flops / plan.step_seconds / (200e12 + 200e12 / 3))
    for stage, own in enumerate(pools):
        alike = plan.model_copy(update={"cluster": cluster(2, 2) | {"device": own["device"]}})
        expected, report = (
            simulate_routes(Reading(alike).routes()).timings[stage],
            plan.pipeline.stages[stage],
        )
        assert report.device == own["device"]["name"]
        for part in ("compute_seconds", "blocking_seconds", "optimizer_seconds"):
            assert getattr(report.time, part) == pytest.approx(getattr(expected, part))


@pytest.mark.parametrize("seed", range(4))
def test_bounds_and_the_objective_stay_below_the_simulator_on_mixed_clusters(seed):
    rng = random.Random(seed)
    pools = rng.sample([pool(2, "8 GiB"), pool(4, "3 GiB", 2.5)], 2)
    families = free_pipelines(deep(stages=3), load_cluster({"pools": pools}), None, 3)
    for family in rng.sample(families, 2):
        row, column = rng.randrange(len(family.micro_batches)), rng.randrange(len(family.recompute_options))
        formulation = formulate(Searcher(1, silent).prices(family.config(row, column)))
        choice = solve(replace(formulation.problem, limits={}), time_limit=60, gap=0.05).choice
        run, (bound,) = (
            simulate(formulation.prices, formulation.sharding(choice)),
            lower_bounds(family, [row]),
        )
        assert bound.seconds[column] <= run.step_seconds and bound.nbytes[column] <= run.charged_bytes
        assert formulation.problem.cost(choice) / (1 + TIE_BREAK) <= run.step_seconds
        assert formulation.problem.totals(choice)[TIME_ROWS:].max() <= run.charged_bytes


def test_a_stage_may_fill_a_larger_device_and_no_stage_overfills_its_own():
    hardware = {"pools": [pool(1, "4 GiB"), pool(1, "1.25 GiB", 3)]}
    plan = shardplan.plan(llama(12), cluster=hardware, batch=16, seq=1024, **ONE_F_ONE_B)
    first, last = plan.pipeline.stages
    assert (
        plan.fits
        and last.peak_bytes <= 0.95 * last.limit_bytes < first.peak_bytes <= 0.95 * first.limit_bytes
    )
    swapped = plan.model_copy(update={"cluster": {"pools": hardware["pools"][::-1]}})
    assert not simulate_routes(Reading(swapped).routes()).fits


def test_a_pool_that_is_faster_alone_is_named():
    def warnings(slower):
        hardware = {"pools": [pool(1), pool(1, slower=slower)]}
        return " ".join(shardplan.plan(llama(), cluster=hardware, batch=16, seq=512).warnings)

    assert "1 × 1 times slower alone would be faster" in warnings(100)
    assert "alone" not in warnings(2)


def balanced_and_peaks(**options):
    """The plan with balanced cuts and no limit, and its stages' peaks."""
    hardware = cluster(options["stages"] * options.pop("ranks", 1), bandwidths=("10 GB/s",))
    found = Searcher(60, silent).fastest(data_parallel_stages(deep(**options), hardware), "")
    return hardware, found, [peak.nbytes for peak in found.simulation.peaks]


def test_lean_cuts_fit_where_balanced_cuts_do_not():
    options = {"stages": 4, "micro_batch": 4, "recompute": "none"} | ONE_F_ONE_B
    hardware, _, peaks = balanced_and_peaks(**options)
    limit = int(0.85 * peaks[0])
    families = data_parallel_stages(deep(memory_limit=limit, **options), hardware)
    assert Searcher(60, silent).fastest(list(filter(has_default_cuts, families)), "") is None
    assert Searcher(60, silent).fastest(families, "").peak_bytes <= limit


def own_shardings():
    """The fastest plans under a tight limit with one sharding for all stages, and with one for each."""
    options = {"stages": 2, "micro_batch": 1, "recompute": "none"} | ONE_F_ONE_B
    hardware, _, peaks = balanced_and_peaks(ranks=4, **options)
    families = data_parallel_stages(deep(memory_limit=int(0.8 * peaks[0]), **options), hardware)
    searcher = Searcher(60, silent)
    shared = searcher.fastest(families[:1], "")
    return shared, with_own_shardings(searcher, shared)


def test_only_the_stage_that_is_short_of_memory_pays_for_a_lean_sharding():
    shared, own = own_shardings()
    assert own.step_seconds < 0.99 * shared.step_seconds and own.simulation.fits
    plan = write_plan(own.simulation, "", [], NO_SOLVER)

    def mean_zero(stage):
        held = [each for each in plan.parameters.values() if each.stages == [stage]]
        return np.average([each.zero for each in held], weights=[math.prod(each.shape) for each in held])

    assert mean_zero(0) > mean_zero(1)
    assert simulate_routes(Reading(plan).routes()).step_seconds == pytest.approx(plan.step_seconds)


def test_handing_blocks_on_beats_recomputing_them():
    options = {"batch": 512, "seq": 1024, "stages": 4, "micro_batch": 8} | ONE_F_ONE_B
    hardware, searcher = cluster(4, memory="200 GiB"), Searcher(60, silent)

    def balanced(**limit):
        workload = make_workload(llama(39), Options.read(options | limit))
        return searcher.fastest(list(filter(has_default_cuts, data_parallel_stages(workload, hardware))), "")

    limit = int(0.7 * balanced().peak_bytes)
    fitting = with_fitting_cuts(searcher, tight := balanced(memory_limit=limit))
    assert fitting.config.pipeline.cuts[0] < tight.config.pipeline.cuts[0]
    assert fitting.step_seconds < 0.99 * tight.step_seconds and fitting.peak_bytes <= limit
