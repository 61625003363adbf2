"""Real ranks run the program that the simulator priced."""

import gc
import random
import weakref
from functools import cache
from itertools import count

import pytest
import torch

import shardplan
from shardplan.cluster import Mesh, load_cluster
from shardplan.plans.needs import priced_routes
from shardplan.plans.writing import write_plan
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.runtime.comm.groups import Collective
from shardplan.search.objective.space import decision_options
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.options import Options
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.storage import Storage
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate, simulate_routes
from shardplan.validation.full_size import dry_run
from shardplan.validation.traffic import program_collectives
from tests import zoo
from tests.models import llama
from tests.ranks import on_ranks
from tests.training.oracle import NO_SOLVER, assert_gradients_match, fused, loss_of, recipe_plan
from tests.training.test_experts import Dealt
from tests.training.test_pipelines import Tangle, tokens

FP32 = {"precision": "fp32", "recompute": "none", "micro_batch": 1}


def even_llama():
    """Uneven shards are priced as the fullest, so all its sizes divide."""
    return zoo.model("llama", num_hidden_layers=4, tie_word_embeddings=True, vocab_size=68)


@cache
def even_graph():
    return shardplan.capture(even_llama(), zoo.inputs("llama", 8))


def even_experts():
    model = Dealt()
    model.router = torch.nn.Linear(8, 4)
    return model


def step(make, plan, inputs):
    """One step, which must give plain PyTorch's gradients. Gives this rank's collectives and the program's."""
    plain, sharded = make(), shardplan.parallelize(fused(make()), plan)
    loss_of(plain(**inputs)).backward()
    groups = sharded._runner.groups
    with groups.recording() as log:
        shardplan.accumulate(sharded, inputs)
    assert_gradients_match(sharded, plain, label=plan.id)
    program = program_collectives(priced_routes(plan), groups.stage)
    return ([(call.kind, call.axes, call.nbytes) for call in calls] for calls in (log, program))


def first_difference(ran, program):
    return next(
        (n, ran[n : n + 3], program[n : n + 3]) for n in count() if ran[n : n + 1] != program[n : n + 1]
    )


def run_plans(cases):
    for make, plan, inputs in cases:
        ran, program = step(make, plan, inputs)
        assert ran == program and ran, (plan.id, first_difference(ran, program))


def test_each_ranks_collectives_are_the_programs_in_order_and_in_bytes():
    deep, inputs = even_llama, zoo.inputs("llama", 8)
    recipes = [
        ("shard=4", {"recompute": "full"}),
        ("replicate=2,shard=2", {}),
        ("shard=2,tp=2,sp=1,zero=1", {"recompute": "selective"}),
        ("shard=2,cp=2,zero=2", {}),
        ("pp=2,shard=2,zero=1", {"interleave": 2}),
        ("pp=2,shard=2", {"recompute": "full"}),
        ("pp=2,tp=2,sp=1", {}),
    ]
    cases = [(deep, recipe_plan(even_graph(), recipe, **FP32 | more), inputs) for recipe, more in recipes]
    # Every rank sends each expert as many rows, so the dispatch has the bytes of an imbalance of 1.
    routed = {"x": torch.randn(8, 4, 8), "chosen": torch.arange(128).view(8, 4, 4) % 8}
    graph = shardplan.capture(even_experts(), routed)
    for recipe in ("shard=4,ep=4", "shard=4,ep=2"):
        cases.append((even_experts, recipe_plan(graph, recipe, imbalance=1, **FP32), routed))
    on_ranks(run_plans, 4, cases)


def shared_in_a_stage(plan):
    ran, program = step(Tangle, plan, tokens(8))
    assert [call[:2] for call in ran] == [call[:2] for call in program]


def kept_losses(plan):
    model, losses, inputs = shardplan.parallelize(Squares(), plan), [], []
    for _ in range(3):
        losses.append(model(batch := torch.ones(4, 8)))
        losses[-1].backward()
        inputs.append(weakref.ref(batch.untyped_storage()))
    del batch
    gc.collect()
    return [storage() is None for storage in inputs]


class Squares(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 8)

    def forward(self, x):
        return super().forward(x).square().mean()


def test_a_loss_that_the_loop_keeps_does_not_keep_its_inputs():
    plan = recipe_plan(shardplan.capture(Squares(), (torch.ones(4, 8),)), "shard=2", precision="fp32")
    assert on_ranks(kept_losses, 2, plan) == [[True] * 3] * 2


def test_a_weight_that_two_chunks_of_a_stage_read_is_gathered_and_reduced_once():
    graph = shardplan.capture(Tangle(), tokens(8))
    plan = recipe_plan(graph, "pp=2,shard=2,zero=1", interleave=2, **FP32)
    assert plan.parameters["layers.0.up.weight"].stages == [0]
    on_ranks(shared_in_a_stage, 4, plan)


def gathers_before_the_first_operator(plan, distance):
    plan = plan.model_copy(update={"prefetch": distance})
    make, inputs = even_llama, zoo.inputs("llama", 8)
    ran, program = step(make, plan, inputs)
    assert ran == program, first_difference(ran, program)
    sharded = shardplan.parallelize(fused(make()), plan)
    shardplan.accumulate(sharded, inputs)
    with sharded._runner.groups.recording() as log:
        sharded._runner.live.engine.observer = lambda work, value: log.append(work)
        shardplan.accumulate(sharded, inputs)
    first = next(
        n for n, each in enumerate(log) if not isinstance(each, Collective) and not each.node.is_source
    )
    return sum(isinstance(each, Collective) and each.kind == "all_gather" for each in log[:first])


def at_each_distance(plan):
    return [gathers_before_the_first_operator(plan, distance) for distance in (0, 1, 3)]


def test_real_ranks_follow_the_prefetch_distance():
    plan = recipe_plan(even_graph(), "shard=2", **FP32 | {"micro_batch": 4})
    assert on_ranks(at_each_distance, 2, plan) == [[1, 2, 4]] * 2


def test_the_prediction_and_the_measured_peak_follow_the_prefetch_distance():
    plan = shardplan.estimate(llama(8, 1024), "h100:8", recipe="shard=8", batch=8, seq=1024, recompute="none")
    runs, peaks = [], []
    for distance in (0, 1, 3):
        plan = plan.model_copy(update={"prefetch": distance})
        runs.append(simulate_routes(priced_routes(plan)))
        peaks.append(dry_run(plan)["peak_bytes"])
    assert runs[0].timing.exposed_seconds > runs[1].timing.exposed_seconds
    assert runs[0].peak.nbytes < runs[1].peak.nbytes < runs[2].peak.nbytes
    for run, peak in zip(runs[1:], peaks[1:], strict=True):
        assert peak - peaks[0] == pytest.approx(run.peak.nbytes - runs[0].peak.nbytes, rel=0.05)


@pytest.mark.parametrize(("seed", "micro_batch"), [(0, 1), (1, 1), (2, 2), (3, 2)])
def test_the_peak_is_the_dry_runs_when_gradients_take_several_collectives(seed, micro_batch):
    """Over two data axes some gradients take one collective and some two, and here they fill the memory."""
    rng, mesh = random.Random(seed), Mesh((2, 2), load_cluster("h100:2x2"))
    workload = make_workload(llama(), Options.read({"batch": 8, "seq": 16}))
    roles, passes = (AxisRole.DATA, AxisRole.DATA), 2 // micro_batch
    config = ParallelConfig(workload, mesh, roles, None, micro_batch, passes, Recompute())
    prices = Prices(config, Tables(mesh))
    choices = [
        rng.choice([each for each in options if each.zero > 1 and each.layout.sharded])
        if isinstance(options[0], Storage)
        else options[0]
        for options in decision_options(prices)
    ]
    run = simulate(prices, Sharding(config, choices))
    measured = dry_run(write_plan(run, "", [], NO_SOLVER))["peak_bytes"]
    assert measured == pytest.approx(run.peak.nbytes, rel=0.02)
