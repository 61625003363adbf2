"""Choosing a pipeline: its cuts, its bounds, when it is taken, and what is refused."""

import itertools
import random

import numpy as np
import pytest
import torch

import shardplan
from shardplan import InputError
from shardplan.cluster import Mesh, load_cluster
from shardplan.frontend.export.capture import capture_module
from shardplan.plans.reading import Reading
from shardplan.resharding import Layout, PathTable
from shardplan.search.bounds.lower_bounds import lower_bounds
from shardplan.search.bucket_small_parameters import simulated
from shardplan.search.candidates.cuts import balanced_cuts, even_cuts
from shardplan.search.candidates.pipelines import free_pipelines
from shardplan.search.objective.formulation import TIE_BREAK, TIME_ROWS, formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import GAP, RECIPE_MARGIN, Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate, simulate_program, simulate_routes
from shardplan.solver import solve
from shardplan.step.lower import lower
from tests import zoo
from tests.models import cluster, llama, llama_config, mlp

SLOW = cluster(2, 2, bandwidths=("0.2 GB/s", "200 GB/s"))


def stage_loads(sums, cuts, stages):
    return np.diff(sums[[*cuts, -1]], prepend=0).reshape(-1, stages).sum(axis=0)


@pytest.mark.parametrize("seed", range(30))
def test_no_cuts_give_a_lighter_busiest_stage(seed):
    rng = random.Random(seed)
    blocks = rng.randint(4, 10)
    stages = rng.randint(2, 4)
    sums = np.cumsum([rng.uniform(0, 1), *(rng.uniform(1, 3) for _ in range(blocks)), rng.uniform(0, 8)])
    every = itertools.combinations(range(1, blocks + 1), stages - 1)
    least = min(stage_loads(sums, cuts, stages).max() for cuts in every)
    assert stage_loads(sums, balanced_cuts(sums, stages, 1), stages).max() == pytest.approx(least)


@pytest.mark.parametrize("seed", range(12))
def test_interleaved_stages_of_equal_blocks_are_as_even_as_can_be(seed):
    rng = random.Random(seed)
    blocks, stages = rng.randint(7, 12), rng.randint(2, 3)
    sums = np.cumsum([rng.uniform(0, 0.3), *[1] * blocks, rng.uniform(0, 3)])
    every = itertools.combinations(range(1, blocks + 1), 2 * stages - 1)
    least = min(stage_loads(sums, cuts, stages).max() for cuts in every)
    assert stage_loads(sums, balanced_cuts(sums, stages, 2), stages).max() == pytest.approx(least)


def test_even_cuts_spare_the_two_ends_first():
    assert even_cuts(12, 4) == (3, 6, 9)
    assert np.diff([0, *even_cuts(126, 16), 126]).tolist() == [7, *[8] * 14, 7]
    # Megatron Bridge's layouts of DeepSeek-V3, whose last block is multi-token prediction.
    for lengths in ([16, 16, 16, 14], [*[8] * 7, 6], [*[4] * 15, 2], [1, *[2] * 30, 1]):
        assert np.diff([0, *even_cuts(62, len(lengths), predicts=True), 62]).tolist() == lengths


def test_a_large_head_takes_blocks_from_the_last_stage():
    def cuts(vocabulary):
        config = llama_config(layers=6) | {"vocab_size": vocabulary}
        return shardplan.estimate(config, "h100:2", recipe="pp=2", batch=32, seq=2048).pipeline.cuts

    assert cuts(512) == [3]
    assert cuts(64_000)[0] > 3


def test_a_stage_takes_the_paths_that_a_cluster_of_its_size_would():
    stage, alone = Mesh.of_stage((2, 2, 4), load_cluster("h100:4x4")), Mesh((2, 4), load_cluster("h100:2x4"))
    ours = PathTable((64, 64), 2, stage).steps(Layout.parse("S1,R+sum2", 2, 3), Layout.parse("R,S21", 2, 3))
    theirs = PathTable((64, 64), 2, alone).steps(Layout.parse("S0,R+sum1", 2, 2), Layout.parse("R,S10", 2, 2))
    assert [(s.kind, s.seconds, s.axes) for s in ours] == [
        (s.kind, s.seconds, tuple(axis + 1 for axis in s.axes)) for s in theirs
    ]
    assert str(ours[-1].layout) == "R,S21"


@pytest.mark.parametrize("seed", range(8))
def test_no_bound_exceeds_a_pipeline_that_it_covers(seed):
    rng = random.Random(seed)
    hardware = load_cluster(rng.choice(["h100:2x4", "l40s:8", "a100-40gb:4x2", SLOW]))
    stages = rng.choice([2, 4])
    options = {"batch": rng.choice([4, 24, 64]), "seq": rng.choice([128, 2048]), "stages": stages}
    workload, searcher = make_workload(llama(layers=8), Options.read(options)), Searcher(60, silent)
    families = [each for each in free_pipelines(workload, hardware, None, stages) if len(each.model_axes) < 2]
    for family in rng.sample(families, 2):
        row, column = rng.randrange(len(family.micro_batches)), rng.randrange(len(family.recompute_options))
        (bound,), prices = lower_bounds(family, [row]), searcher.prices(family.config(row, column))
        formulation = formulate(prices, limit=1e15)
        solution = solve(formulation.problem, gap=0.01)
        run = simulate(prices, formulation.sharding(solution.choice))
        assert max(bound.seconds[column], bound.host_seconds[column]) <= run.step_seconds
        assert solution.cost / (1 + TIE_BREAK) <= run.step_seconds
        assert bound.nbytes[column] <= run.peak.nbytes
        assert formulation.problem.totals(solution.choice)[TIME_ROWS:].max() <= run.peak.nbytes * (1 + 1e-9)
        # Chunks that are alike stand in for each other.
        timings, peaks = simulate_program(lower(run.routes, folded=False))
        assert timings[0].step_seconds == pytest.approx(run.step_seconds)
        assert peaks == run.peaks


@pytest.mark.parametrize(("stages", "slow"), [(2, [1]), (4, [0, 1, 0]), (8, [0, 0, 0, 1, 0, 0, 0])])
def test_a_cut_is_priced_by_its_own_links(stages, slow):
    hardware = cluster(2, 4, bandwidths=("1 GB/s", "100 GB/s"))
    recipe = {"pp": stages, "replicate": 8 // stages}
    asked = {
        "batch": 64,
        "micro_batch": 1,
        "seq": 1024,
        "overlap": "none",
    }  # so that every transfer is waited for
    plan = shardplan.estimate(llama(layers=8), hardware, recipe=recipe, **asked)
    across = plan.passes * 1024 * 1024 * 2 / 1e9
    waits = [round(stage.time.blocking_seconds / across) for stage in plan.pipeline.stages]
    assert waits == np.convolve(slow, [1, 1]).tolist()


def test_a_pipelined_baseline_is_what_estimate_gives():
    for launcher in (None, "megatron"):
        asked = {"batch": 16, "seq": 512, "launcher": launcher}
        model, hardware = llama(layers=8), "h100:2x2"
        last = shardplan.estimate(model, hardware, recipe="replicate=4", **asked).baselines[-1]
        fixed = last.model_dump(include={"recipe", "micro_batch", "recompute", "interleave", "schedule"})
        assert last.recipe["pp"] == 2
        assert shardplan.estimate(model, hardware, **asked, **fixed).step_seconds == pytest.approx(
            last.step_seconds
        )


def test_the_search_equals_simulating_every_pipeline():
    options = {"batch": 8, "seq": 4096, "stages": 2, "memory_limit": "2 GiB", "schedule": "1f1b"}
    hardware, searcher, steps = cluster(2, bandwidths=("20 GB/s",)), Searcher(60, silent), []
    workload = make_workload(llama(layers=8), Options.read(options))
    families = free_pipelines(workload, load_cluster(hardware), None, 2)
    for family in families:
        for config in family.settings():
            formulation = formulate(searcher.prices(config))
            if choice := solve(formulation.problem, gap=0.001).choice:
                run = simulated(formulation, choice, config.tensor_limit_bytes)
                steps += [run.step_seconds] * run.fits
    plan = shardplan.plan(llama(layers=8), hardware, **options)
    assert len(set(steps)) > 3
    found = searcher.fastest(families, "")
    assert found.config.recompute_text != "none"
    assert found.step_seconds == pytest.approx(min(steps), rel=GAP + 0.002)
    # Tuning goes on to other cuts and single tensors.
    assert plan.step_seconds <= min(steps) * (1 + RECIPE_MARGIN + 0.002)
    assert plan.solver.bound_seconds <= min(steps)


def test_unasked_it_crosses_slow_links_and_stays_out_of_a_fast_node():
    options = {"batch": 64, "seq": 1024}
    plan, without = (shardplan.plan(llama(layers=8), SLOW, **options, **more) for more in ({}, {"stages": 1}))
    assert (plan.mesh.names[0], plan.mesh.shape[0]) == ("pp", 2) and "pipeline" in plan.requires
    assert plan.step_seconds < 0.9 * without.step_seconds
    assert plan.step_seconds <= 1.01 * min(each.step_seconds for each in plan.baselines if each.fits)
    assert [plan.stage_of(rank) for rank in range(4)] == [0, 0, 1, 1]
    in_a_node = shardplan.plan(llama(layers=8), "h100:4", **options)
    for other, requires in ((without, ["fused-loss"]), (in_a_node, [])):
        document = other.to_dict()
        assert (document["requires"], len(document["stages"])) == (requires, 1)
        assert "pipeline" not in document
        assert document["stages"][0].keys() == {"strategies", "operators"}
        assert "bubble_seconds" not in document["time"]


@pytest.fixture(scope="module")
def tied():
    graph = zoo.graph("gpt2")
    return shardplan.estimate(
        graph, SLOW, recipe="pp=2,shard=2,zero=1", batch=16, micro_batch=2, recompute="full", overlap="none"
    )


def test_a_saved_pipeline_gives_its_own_figures(tied):
    reading = Reading(shardplan.Plan.from_dict(tied.to_dict()))
    reading.check()
    run = simulate_routes(reading.routes())
    assert (run.step_seconds, run.peak.nbytes) == (pytest.approx(tied.step_seconds), tied.memory.peak_bytes)
    for stage in tied.pipeline.stages:
        assert sum(stage.time.model_dump().values()) == pytest.approx(tied.step_seconds)
    assert [stage.in_flight for stage in tied.pipeline.stages] == [2, 1]
    embedding = tied.parameters["transformer.wte.weight"]
    assert embedding.stages == [0, 1]
    held = sum(stage.parameter_count for stage in tied.pipeline.stages)
    assert held == tied.workload.parameter_count + np.prod(embedding.shape)
    assert all(each.blocking for each in tied.collectives if each.what in ("weights", "tied gradients"))
    sent = [each for each in tied.collectives if each.kind == "send"]
    assert [(each.calls, each.bytes) for each in sent] == [(4, 4 * 2 * tied.workload.seq * 32 * 4)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda document: document["stages"][1]["chunks"][0].update(blocks=[1, 7]),
        lambda document: document["stages"][0].pop("chunks"),
        lambda document: document["stages"].pop(),
        lambda document: document["mesh"].update(shape=[1, 4]),
        lambda document: document["mesh"].update(data_axes=[0, 1]),
    ],
)
def test_a_damaged_pipeline_is_refused(tied, damage):
    damage(document := tied.to_dict())
    with pytest.raises(InputError, match="damaged"):
        Reading(shardplan.Plan.from_dict(document)).check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "pp=8"}, "has 3 blocks, too few for 8 stages. On h100:8, pp can be 1, 2 or 4."),
        ({"stages": 3}, "3 stages cannot share h100:8's devices evenly. pp can be 1, 2 or 4."),
        ({"stages": 2, "interleave": 3}, "too few for 2 stages of 3 chunks. --interleave can be at most 2."),
        ({"stages": 2, "recipe": "pp=1"}, "--stages is 2, but the recipe has pp=1"),
        ({"stages": 1, "interleave": 2}, "--interleave needs a pipeline"),
        ({"stages": 2, "inference": True}, "with --inference pp must be 1"),
        ({"stages": 2, "mesh": "4x2"}, "the mesh 4x2 has 4 stages. For 2, give one like 2x4."),
        (
            {"stages": 2, "pins": {"*.q_proj.weight": "S0,R"}},
            "axis 0, which is the pipeline's",
        ),
        ({"recipe": "ep=2"}, "has no experts for ep=2 to split"),
        ({"imbalance": 0.5}, "imbalance"),
    ],
)
def test_what_cannot_be_is_named(options, message):
    with pytest.raises(InputError) as caught:
        shardplan.plan(llama(), "h100:8", batch=16, **options)
    assert message in str(caught.value)


def test_keys_that_leave_no_usual_stage_still_give_a_pipeline():
    plan = shardplan.plan(llama(layers=8), "h100:8", batch=16, seq=256, interleave=2, recipe="shard=1,tp=1")
    assert (plan.pipeline.interleave, plan.recipe["shard"], plan.recipe["tp"]) == (2, 1, 1)


def test_interleaving_needs_whole_rounds_of_passes():
    with pytest.raises(InputError, match="a multiple of 2 passes to interleave, and the batch gives 3"):
        shardplan.estimate(llama(layers=8), "h100:2", recipe="pp=2", interleave=2, batch=3, micro_batch=1)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
            for _ in range(2)
        )
        self.register_buffer("level", torch.zeros(8))

    def forward(self, x):
        x = self.layers[1](self.layers[0](x + self.level))
        self.level.copy_(x.detach().mean(0))
        return x.square().mean()


def test_a_model_with_no_place_to_cut_is_named():
    with pytest.raises(
        InputError, match=r"has no place to cut: it does not have two or more .* Only pp=1 works"
    ):
        shardplan.plan(mlp(), "h100:2", recipe="pp=2")
    with pytest.raises(InputError, match="no place to cut: it updates 'level'"):
        shardplan.plan(capture_module(Counting(), (torch.randn(4, 8),)), "h100:2", stages=2)
