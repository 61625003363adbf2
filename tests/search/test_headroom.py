"""A default plan leaves memory free, and is lean where that costs next to nothing. The oracle is --memory-limit."""

from dataclasses import replace
from functools import partial

import pytest

import shardplan
from shardplan import Graph
from shardplan.cluster import load_cluster
from shardplan.costs.launcher_profiles import profile_of
from shardplan.plans.reading import Reading
from shardplan.search import planning
from shardplan.search.bounds import lower_bounds as bounds
from shardplan.search.refitting import refit
from shardplan_service.batch_results import as_csv
from shardplan_workers.kinds.batch_jobs import Batch, Row
from shardplan_workers.store.job_model import Figures
from tests.models import MLP, cluster, llama, mlp

MIB = 2**20
WORK = {"batch": 4, "seq": 4096, "stages": 1}


def plan_in(nbytes, **options):
    return shardplan.plan(llama(), cluster(2, memory=f"{nbytes} B"), **WORK, **options)


def is_near(plan):
    return any("near the limit" in warning for warning in plan.warnings)


@pytest.fixture(scope="module")
def least_bytes():
    recipe = {"recipe": "tp=2,sp=1", "recompute": "full", "micro_batch": 1}
    return shardplan.estimate(llama(), cluster(2), **WORK, **recipe).memory.peak_bytes


@pytest.mark.parametrize("mebibytes", [900, 1150, 1400, 1700])
def test_a_twentieth_of_the_device_stays_free_and_the_rest_is_well_used(mebibytes):
    plan = plan_in(mebibytes * MIB)
    exact = plan_in(mebibytes * MIB, memory_limit=int(0.95 * mebibytes * MIB))
    assert plan.fits and not is_near(plan)
    assert plan.memory.peak_bytes <= 0.95 * mebibytes * MIB
    assert plan.step_seconds <= exact.step_seconds * 1.015
    assert all(each.peak_bytes <= 0.95 * mebibytes * MIB for each in plan.alternatives + plan.tradeoff)
    assert all(each.peak_bytes <= 0.95 * mebibytes * MIB for each in plan.baselines if each.fits)


def test_a_limit_is_exact_and_a_plan_at_the_brim_says_so():
    same_loss = partial(plan_in, fused_loss=True)  # unasked, it would depend on the device's memory
    fastest = same_loss(16 * 2**30, memory_limit="16 GiB")
    brim = fastest.memory.peak_bytes + MIB
    exact, default = same_loss(brim, memory_limit=brim), same_loss(brim)
    assert exact.step_seconds == pytest.approx(fastest.step_seconds, rel=0.003)
    assert exact.memory.peak_bytes > 0.95 * brim >= default.memory.peak_bytes
    assert (is_near(exact), is_near(default)) == (True, False)


def test_it_goes_closer_only_if_nothing_else_fits_and_says_so(least_bytes):
    device = int(least_bytes * 1.02)
    with pytest.raises(shardplan.NoFitError):
        plan_in(device, memory_limit=int(0.95 * device))
    plan = plan_in(device)
    assert plan.fits and plan.memory.peak_bytes <= least_bytes + 0.011 * device
    assert any("near the limit" in warning and "No plan found" in warning for warning in plan.warnings)
    rows = [
        Row(model="", cluster="", options={}, figures=Figures.of(each))
        for each in (plan, plan_in(2 * device))
    ]
    table = as_csv(Batch(id="", owner="", created_at=0, total=2, rows=rows)).splitlines()
    assert ["near the limit" in line for line in table[1:]] == [True, False]


def test_a_launcher_s_allocator_cache_stays_free_too():
    cache, device = profile_of("torchtitan").cache, load_cluster("h100").device
    plan = shardplan.plan("llama3-8b", "h100:2x8", batch=64, seq=8192, launcher="torchtitan", stages=1)
    assert cache > 0.1
    assert plan.memory.peak_bytes / (1 - cache) + device.reserve_bytes <= 0.95 * device.memory_bytes


def test_the_leaner_plan_is_taken_where_the_times_are_within_a_hundredth(monkeypatch):
    """Keeping the weights gathered for a whole step gains little on fast links."""
    monkeypatch.setattr("shardplan.search.hedging.GAIN_FOR_MEMORY", 1)  # or a slower network would undo it
    hardware = load_cluster("h100:8x8").to_dict()
    hardware["device"]["overlap"] = 0.18
    request = {"cluster": hardware, "mesh": "64"}
    plan, fastest = (shardplan.plan("llama3-8b", **request, memory_limit=most) for most in (None, "75.1 GiB"))
    assert fastest.step_seconds < plan.step_seconds <= 1.01 * fastest.step_seconds
    assert plan.memory.peak_bytes <= 0.95 * fastest.memory.peak_bytes
    assert plan.alternatives[0].step_seconds == fastest.step_seconds
    # A limit also sets off the choice of saved tensors and of ZeRO by layer, which the leaner plan is not sought among.
    monkeypatch.setattr(planning, "tune_memory", lambda searcher, best: best)
    less = int(0.9 * plan.memory.peak_bytes) + plan.memory.reserve_bytes
    assert (
        shardplan.plan("llama3-8b", **request, memory_limit=less).step_seconds > 1.01 * fastest.step_seconds
    )


@pytest.mark.parametrize(("name", "gibibytes"), [("h100", 79.1), ("h200", 139.8), ("b200", 178.3)])
def test_a_preset_has_the_memory_that_cuda_offers(name, gibibytes):
    device = load_cluster(name).device
    assert device.memory_bytes == pytest.approx(gibibytes * 2**30, abs=MIB)
    assert device.reserve_bytes >= 0.7 * 2**30


def test_past_the_time_limit_no_bound_is_worked_out_for_candidates_that_will_not_be_solved(monkeypatch):
    asked, communication_bound = set(), bounds.communication_bound
    monkeypatch.setattr(
        bounds, "communication_bound", lambda family: asked.add(family) or communication_bound(family)
    )
    monkeypatch.setenv("SHARDPLAN_SEARCH_PROCESSES", "1")
    plan = shardplan.plan(MLP, "h100:630x8", time_limit=1e-6)
    assert plan.fits and plan.solver.timed_out and plan.solver.candidates > 1000
    assert len(asked) < 10
    assert 0 < plan.solver.bound_seconds <= plan.step_seconds


def test_nodes_that_a_plan_has_not_seen_leave_its_headroom_free_if_they_can():
    """On slow links, the new nodes would rather gather whole weights than exchange activations."""
    asked = {"cluster": cluster(2, bandwidths=("10 MB/s",)), "recipe": "tp=2", "recompute": "none"}
    plan = shardplan.estimate(mlp(256, 1024, 65536), **asked)
    graph = Graph.from_dict(plan.graph)
    live = replace(graph, nodes=tuple(replace(node, module=f"live.{node.module}") for node in graph.nodes))

    def refitted(limit, headroom):
        memory = plan.memory.model_copy(update={"limit_bytes": limit, "headroom_bytes": headroom})
        reading = Reading(plan.model_copy(update={"memory": memory}))
        return refit(reading, live, {name: reading.storage(name) for name in plan.parameters})

    limit = refitted(2**40, 0).memory.peak_bytes
    assert refitted(limit, limit // 10).memory.peak_bytes <= 0.9 * limit
    assert refitted(limit, limit - 1).fits
