"""The choice of saved tensors and of each layer's ZeRO stage, against brute force and the dry run."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import shardplan
from benchmarks.slow_network.models import llama as small_llama
from shardplan.cluster import load_cluster
from shardplan.plans.reading import Reading
from shardplan.search.memory.block_policies import BlockTensors
from shardplan.search.memory.fit_blocks import BlockFit
from shardplan.search.memory.knapsack import Item, Knapsack
from shardplan.sharding.recipe import Recipe
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.saved_tensors import SavedTensors, possible_fates
from shardplan.simulator.simulation import simulate_program, simulate_routes
from shardplan.step.lower import lower
from tests.models import llama
from tests.saved_tensors import random_fates, with_saved

JOB = {
    "batch": 4,
    "seq": 8192,
    "stages": 1,
    "memory_limit": load_cluster("h100:4").device.reserve_bytes + 2 * 10**9,
}


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(512, 2048), torch.nn.Linear(2048, 512)

    def forward(self, x):
        return x + self.down(torch.nn.functional.gelu(self.up(x.sin())))


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = torch.nn.Linear(512, 512), torch.nn.Sequential(*(Gated() for _ in range(3)))

    def forward(self, x):
        return self.blocks(self.first(x)).square().mean()


@pytest.fixture(scope="module")
def small():
    graph = shardplan.capture(Stack(), {"x": torch.randn(4, 512)})
    plan = shardplan.estimate(
        graph, "h100:2", recipe="shard=2", batch=1 << 17, micro_batch=1 << 16, offload="none"
    )
    assert plan.recompute == "none"
    return Reading(plan).routes()


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    items = [Item(rng.integers(1, 30, 3) * 1.0, rng.random(3), np.arange(3) == 0, n == 3) for n in range(6)]

    def total(taken, amounts):
        return sum(getattr(item, amounts)[option] for item, option in zip(items, taken, strict=True))

    every = [
        taken
        for taken in itertools.product(range(3), repeat=6)
        if not any(taken[n] == 0 != taken[n - 1] for n in (1, 2, 4, 5))
    ]
    knapsack = Knapsack(items, math.inf)
    for limit in range(int(knapsack.nbytes[0]), 180, 7):
        taken = tuple(knapsack.options(knapsack.within(limit)))
        least = min(total(each, "seconds") for each in every if total(each, "nbytes") <= limit)
        assert taken in every
        assert total(taken, "nbytes") <= limit
        assert total(taken, "seconds") == pytest.approx(least)


def subsets(routes, block):
    names = [
        routes.analysis.nodes[i].name for i in block if i in possible_fates(routes.config.workload).remade
    ]
    names = [name for name in names if routes.analysis.rows[routes.analysis.index[name]].kernel != "view"]
    return [frozenset(each) for n in range(len(names) + 1) for each in itertools.combinations(names, n)]


def test_no_set_of_tensors_beats_a_blocks_policies(small):
    """By the simulator, at any price of memory. The peak is in the last block, so the first one's tensors add to it."""
    block = small.structure.blocks[0]

    def point(names):
        run = with_saved(small, SavedTensors(frozenset(names)))
        return run.timing.compute_seconds, run.peak.nbytes

    corners = BlockTensors(small, block, holds_inputs=False).corners()
    found = np.array(
        [point(small.analysis.nodes[block.start + n].name for n in each.remade) for each in corners]
    )
    every = np.array([point(names) for names in subsets(small, block)])
    assert len(corners) > 2
    assert found[0] - found == pytest.approx(
        np.array([(-each.seconds, corners[0].nbytes - each.nbytes) for each in corners]), rel=1e-4
    )
    for price in np.logspace(-15, -9, 13):
        assert (found @ [1, price]).min() == pytest.approx((every @ [1, price]).min(), rel=1e-9)


def test_the_choice_is_about_that_of_brute_force(small):
    """Backward needs the last block's tensors at once, so brute force keeps them."""
    every = []
    for whole in range(3):
        config = replace(small.config, recompute=Recompute(whole))
        for picks in itertools.product(*(subsets(small, each) for each in small.structure.blocks[whole:2])):
            run = with_saved(small, SavedTensors(frozenset().union(*picks)), config)
            every.append((run.peak.nbytes, run.step_seconds))
    base = simulate_routes(small)
    for limit in np.linspace(min(every)[0] * 1.02, base.peak.nbytes, 6):
        run = BlockFit(base, int(limit)).fastest()
        assert run.peak.nbytes <= limit
        assert run.step_seconds <= 1.015 * min(seconds for nbytes, seconds in every if nbytes <= limit)


@pytest.mark.parametrize(("recipe", "seed"), [("shard=4,tp=2,sp=1", 0), ("pp=2,shard=4", 1), ("pp=8", 2)])
def test_folding_prices_saved_tensors_as_the_whole_program_does(recipe, seed):
    plan = shardplan.estimate(llama(24), "h100:8", recipe=recipe, batch=16, seq=1024, recompute=2)
    routes, rng = Reading(plan).routes(), random.Random(seed)
    first, second = (random_fates(routes.config.workload, seed + n) for n in (0, 10))
    names, border = list(routes.analysis.index), routes.structure.blocks[rng.randrange(9, 12)].start
    early, late = (
        each.renamed(zip(part, part, strict=True))
        for each, part in ((first, names[:border]), (second, names[border:]))
    )
    run = with_saved(
        routes, SavedTensors(early.recomputed | late.recomputed, early.offloaded | late.offloaded)
    )
    timings, peaks = simulate_program(lower(run.routes, folded=False))
    assert run.routes.outline.gaps
    assert run.host_bytes > 0
    assert run.peaks == peaks
    assert [each.step_seconds for each in run.timings] == pytest.approx(
        [each.step_seconds for each in timings]
    )


def test_a_tight_job_beats_whole_blocks_within_both_limits():
    options = JOB | {"mesh": "4"}
    plan, on_device, on_a_small_host = (
        shardplan.plan(llama(8), "h100:4", **options | more)
        for more in ({}, {"offload": "none"}, {"host_memory": "512 MiB"})
    )
    plain = min(each.step_seconds for each in plan.baselines if each.fits)
    assert plan.solver.bound_seconds < plan.step_seconds <= on_device.step_seconds < 0.98 * plain
    assert plan.saved_tensors.offloaded
    assert on_device.saved_tensors.recomputed
    assert (on_device.saved_tensors.offloaded, on_device.memory.host_bytes) == ([], 0)
    assert on_a_small_host.memory.host_bytes <= 2**27 < plan.memory.host_bytes
    assert all(each.fits for each in (plan, on_device, on_a_small_host))
    assert simulate_routes(Reading(plan).routes()).step_seconds == pytest.approx(plan.step_seconds)
    dry = shardplan.validate(plan, dry_run=True)
    assert dry["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)
    assert dry["host_bytes"] == pytest.approx(plan.memory.host_bytes, rel=0.03)


def test_ample_memory_or_a_launcher_keeps_whole_blocks():
    assert shardplan.plan(llama(2), "h100:4", batch=4, seq=512, mesh="4").saved_tensors is None
    options = JOB | {"launcher": "torchtitan", "recipe": "shard=4"}
    plan = shardplan.plan(llama(8), "h100:4", **options)
    assert plan.saved_tensors is None
    assert plan.recompute != "none"


def test_like_layers_get_different_zero_stages_and_then_no_recipe():
    cluster = {
        "device": "h100",
        "levels": [{"name": "gpus", "size": 4, "bandwidth": "5 GB/s", "latency": "5 us"}],
    }
    options = {"batch": 16, "seq": 1024, "micro_batch": 1, "offload": "none"}
    lean, full = (
        shardplan.estimate(llama(8), cluster, recipe=f"shard=4,zero={n}", **options) for n in (3, 2)
    )
    routes = Reading(lean).routes()
    workload = routes.config.workload
    asked = replace(workload, options=workload.options.model_copy(update={"recipe": None}))
    base = with_saved(routes, SavedTensors(), replace(routes.config, workload=asked, recipe=Recipe(shard=4)))
    run = BlockFit(base, (lean.memory.peak_bytes + full.memory.peak_bytes) // 2).fastest()
    structure = run.routes.structure
    stages = {run.routes.sharding.storage(group[-1]).zero for group in structure.group_parameters[1:-1]}
    assert len(stages) > 1
    assert run.config.recipe is None
    assert run.step_seconds < 0.95 * lean.step_seconds


def test_offloading_fits_what_nothing_else_does():
    options = {"batch": 2, "seq": 65536, "recompute": "full", "fused_loss": True}
    kept = shardplan.estimate(llama(16), "h100:2", recipe="shard=2", **options)
    options["memory_limit"] = kept.memory.peak_bytes + kept.memory.reserve_bytes - 2**30
    assert not shardplan.estimate(llama(16), "h100:2", recipe="shard=2", **options).fits
    assert shardplan.estimate(llama(16), "h100:2", recipe="shard=2", offload="activations", **options).fits
    with pytest.raises(shardplan.NoFitError):
        shardplan.plan(llama(16), "h100:2", recipe="shard=2", offload="none", **options)
    plan = shardplan.plan(llama(16), "h100:2", recipe="shard=2", **options)
    assert (plan.fits, plan.recompute, plan.saved_tensors.recomputed) == (True, "full", [])
    assert plan.recipe["shard"] == 2


def test_offloading_needs_a_link_and_shardplans_runtime():
    with pytest.raises(shardplan.InputError, match="no link to its hosts"):
        shardplan.plan(llama(2), "cpu:2", offload="activations")
    with pytest.raises(shardplan.InputError, match="a plan for torchtitan cannot"):
        shardplan.plan(llama(2), "h100:2", offload="activations", launcher="torchtitan")


def test_chunks_that_differ_only_in_a_zero_stage_are_priced_apart():
    plan = shardplan.estimate(llama(8), "h100:8", recipe="pp=4,shard=2", batch=16, seq=1024, micro_batch=1)
    written = plan.to_dict()
    for name, parameter in written["parameters"].items():
        parameter["zero"] = 1 if ".layers.4." in name else 3
    routes = Reading(shardplan.Plan.from_dict(written)).routes()
    assert simulate_routes(routes).peaks == simulate_program(lower(routes, folded=False))[1]


def test_a_limit_that_equals_the_leanest_plans_peak_is_not_refused():
    graph = shardplan.capture(*small_llama(batch=16, seq=256, vocab=256, width=128, layers=4))
    asked = {"cluster": "h100:2", "recipe": "shard=2", "micro_batch": 8}
    whole = shardplan.estimate(graph, recompute="full", **asked).memory
    first = shardplan.plan(graph, memory_limit=int(0.99 * whole.peak_bytes) + whole.reserve_bytes, **asked)
    again = shardplan.plan(graph, memory_limit=first.memory.peak_bytes + whole.reserve_bytes, **asked)
    assert again.fits and again.saved_tensors


@pytest.mark.parametrize(
    ("cluster", "options"),
    [("h100:8x8", {"batch": 128, "mesh": "64"}), ("l40s:4", {"batch": 32, "fused_loss": True})],
)
def test_the_plan_takes_single_tensors_where_a_recipe_with_them_would_beat_it(cluster, options):
    asked = {"seq": 8192, "memory_limit": int(0.95 * load_cluster(cluster).device.memory_bytes)} | options
    free, recipe = (shardplan.plan("llama3-8b", cluster, recipe=each, **asked) for each in (None, {}))
    assert recipe.saved_tensors and free.step_seconds <= 1.005 * recipe.step_seconds
