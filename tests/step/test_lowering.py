"""Laws of the step's program, under random strategies: its buffers balance, and folding changes no figure."""

import random
from collections import Counter
from dataclasses import astuple
from functools import cache

import pytest

from shardplan.api import graph_of
from shardplan.cluster import Mesh, load_cluster
from shardplan.plans.needs import priced_routes
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.pricing.routes import Routes
from shardplan.search.objective.space import decision_options
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.options import Options
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate_program
from shardplan.simulator.trace import trace
from shardplan.simulator.traffic_counts import stage_traffic
from shardplan.step.ir import Category, Layer, Repeat
from shardplan.step.lower import lower
from tests.models import llama, llama_config
from tests.training.oracle import random_plan, recipe_plan

CONFIGS = {
    "llama": llama_config(14, 256),
    "gemma2": llama_config(14, 256) | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 16},
    "t5": {
        "model_type": "t5",
        "d_model": 1024,
        "d_ff": 2048,
        "num_layers": 11,
        "num_decoder_layers": 2,
        "vocab_size": 512,
    },
}
WAYS = [{}, {"launcher": "megatron"}, {"compile": True, "fused_loss": True, "precision": "fp8"}]


@cache
def graph(name):
    wide = {"intermediate_size": 8192} if name != "t5" else {}  # so that each block is an FSDP group
    return graph_of(CONFIGS[name] | wide)


def random_routes(model, options, seed, recomputes=None, **tuned):
    rng, mesh = random.Random(seed), Mesh((2, 2), load_cluster("h100:2x2"))
    workload = make_workload(model, Options.read({"batch": 8, "seq": 512} | options))
    blocks, tables = len(workload.structure.blocks), Tables(mesh)
    for recompute in recomputes or (
        Recompute(),
        Recompute(blocks),
        Recompute(blocks, True),
        Recompute(blocks - 3),
    ):
        passes = rng.choice([1, 2, 4])
        roles = AxisRole.DATA, AxisRole.MODEL
        prices = Prices(
            ParallelConfig(workload, mesh, roles, None, 4 // passes, passes, recompute, **tuned), tables
        )
        yield Routes(prices, Sharding(prices.config, [rng.choice(o) for o in decision_options(prices)]))


def assert_folding_changes_nothing(routes):
    folded, whole = lower(routes), lower(routes, folded=False)
    (timings, peaks), (expected, expected_peaks) = simulate_program(folded), simulate_program(whole)
    assert [peak.nbytes for peak in peaks] == [peak.nbytes for peak in expected_peaks]
    assert [astuple(timing) for timing in timings] == [pytest.approx(astuple(t), rel=1e-9) for t in expected]
    for stage in range(len(whole.stages)):
        got, want = (
            {k: (t.calls, t.nbytes) for k, t in stage_traffic(p, stage).items()} for p in (folded, whole)
        )
        assert got == want
    first = folded.stages[0]
    return any(isinstance(each, Repeat) for action in first.actions(1) for each in first.body(action))


@pytest.mark.parametrize(
    ("name", "options", "distance"),
    [
        *(("llama", way, 1) for way in WAYS),
        ("gemma2", {}, 1),
        ("t5", {}, 1),
        *(("llama", {}, d) for d in (0, 2, 3)),
    ],
)
def test_folding_like_layers_changes_no_figure(name, options, distance):
    tuned = {"prefetch": distance, "reducing": 2 if distance == 2 else 1}
    assert (
        sum(map(assert_folding_changes_nothing, random_routes(graph(name), options, distance, **tuned))) > 0
    )


def test_folding_changes_no_figure_where_every_second_layer_is_frozen():
    """A reduction is waited for at the next layer with gradients, which is then two layers on."""
    deep = graph_of(llama_config(24, 256) | {"intermediate_size": 8192})
    frozen = {"freeze": [f"model.layers.{n}.*" for n in range(1, 24, 2)]}
    found = [
        routes
        for seed in range(4)
        for routes in random_routes(deep, frozen, seed, [Recompute(16), Recompute()])
    ]
    assert sum(map(assert_folding_changes_nothing, found)) > 0


def test_the_traces_spans_add_up_to_the_timing():
    for routes in random_routes(graph("llama"), {}, 1):
        ((timing,), (peak,)), traced, lanes = simulate_program(lower(routes)), trace(routes), Counter()
        for phase in traced.phases:
            for span in phase.spans:
                lanes[span.lane] += span.seconds * phase.repeats
        for lane in ("compute", "blocking", "exposed", "host", "optimizer"):
            assert lanes[lane] == pytest.approx(getattr(timing, f"{lane}_seconds"), rel=1e-9)
        traffic = stage_traffic(lower(routes), 0)
        assert lanes["background"] >= sum(t.seconds for key, t in traffic.items() if key[1] < 0) * (1 - 1e-9)
        assert max(sum(point.held) for point in traced.memory[0]) == peak.nbytes


def assert_buffers_balance(routes):
    """Only what is alive is read or freed, and a step leaves nothing but gradients and lasting copies."""
    program = lower(routes, folded=False)
    for stage in program.stages:
        alive = Counter(buffer for chunk in stage.chunks.values() for buffer in chunk.resident)
        for action in stage.actions(program.micro_batches):
            for outer in stage.body(action):
                for instruction in outer.body if isinstance(outer, Layer) else [outer]:
                    alive.update(instruction.writes)
                    for buffer in (*instruction.reads, *instruction.frees):
                        assert alive[buffer] > 0 or not buffer.nbytes, (action, instruction)
                    alive.subtract(instruction.frees)
        alive.subtract(buffer for chunk in stage.chunks.values() for buffer in chunk.resident)
        left = {buffer.category for buffer in +alive if buffer.nbytes}
        assert left <= {Category.GRADIENTS, Category.GATHERED_WEIGHTS}
        held = sum(buffer.nbytes for buffer in (+alive).elements() if buffer.category is Category.GRADIENTS)
        moves = {
            chunk.routes.analysis.nodes[i].name: move
            for chunk in stage.chunks.values()
            for i, move in chunk.routes.movements.items()
        }
        assert sum(m.master_gradient_bytes for m in moves.values()) <= held
        assert held <= sum(
            m.accumulator_bytes if m.each_pass else m.master_gradient_bytes for m in moves.values()
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_every_buffer_is_written_before_it_is_read_and_freed_once(name):
    for routes in random_routes(graph(name), {}, 2):
        assert_buffers_balance(routes)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize("seed", range(4))
def test_the_same_laws_hold_in_pipelines(seed, schedule):
    options = {"batch": 4, "seq": 64, "stages": 2, "interleave": 1 + seed % 2, "schedule": schedule}
    routes = priced_routes(random_plan(llama(4), (2, 2), seed, **options))
    assert_buffers_balance(routes)
    assert_folding_changes_nothing(routes)


@pytest.mark.parametrize("recipe", ["pp=2,shard=2", "pp=2,shard=2,zero=1"])
@pytest.mark.parametrize("more", [{}, {"overlap": "none"}, {"schedule": "zero-bubble"}])
def test_a_pipelines_chunks_fold_too(recipe, more):
    plan = recipe_plan(graph("llama"), recipe, batch=16, seq=64, micro_batch=1, recompute="none", **more)
    assert assert_folding_changes_nothing(priced_routes(plan))
