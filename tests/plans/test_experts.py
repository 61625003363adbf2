"""What a mixture of experts is priced at, against counts that know nothing of the prices."""

import itertools
import math
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardplan import Graph
from shardplan.cluster import Mesh, load_cluster
from shardplan.graph.nodes import Call
from shardplan.graph.ops.expert_loads import Load
from shardplan.plans.reading import Reading
from shardplan.runtime.ops.interpreter import run_graph
from shardplan.search.bounds.communication_bounds import communication_bound
from shardplan.search.bounds.lower_bounds import compute_bound
from shardplan.search.candidates.families import free_families
from shardplan.search.objective.formulation import formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload
from shardplan.simulator.trace import trace
from shardplan.solver import solve
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.models import cluster
from tests.training.oracle import random_plan, recipe_plan


def mixture(experts=8, k=2, d=256, f=512, *, gated=True, batch=8, seq=256):
    """A layer, a router, and experts whose gate and up are one weight."""
    tokens = ["batch", "seq"]

    def node(name, op, inputs, last, **more):
        return {"name": name, "op": op, "inputs": inputs, "shape": [*tokens, last], **more}

    def piece(name, start):
        attrs = {"dim": 1, "start": start, "end": start + f}
        return {"name": name, "op": "slice", "inputs": ["fused"], "shape": [experts, f, d], "attrs": attrs}

    shapes = {
        "first": [d, d],
        "router": [k, d],
        "fused": [experts, f * (1 + gated), d],
        "down": [experts, d, f],
    }
    matrices = ["up", "down", "gate"] if gated else ["fused", "down"]
    return Graph.from_dict(
        {
            "format": 1,
            "symbols": {"batch": batch, "seq": seq},
            "inputs": [
                {"name": "x", "shape": [*tokens, d]},
                {"name": "chosen", "shape": [*tokens, k], "dtype": "int64"},
            ],
            "parameters": [{"name": name, "shape": shape} for name, shape in shapes.items()],
            "nodes": [
                node("h", "linear", ["x", "first"], d),
                node("weights", "linear", ["h", "router"], k),
                *[piece("gate", 0), piece("up", f)] * gated,
                node(
                    "y",
                    "shardplan.experts",
                    ["h", "chosen", "weights", *matrices],
                    d,
                    attrs={"activation": "silu"},
                ),
                {"name": "loss", "op": "mse_loss", "inputs": ["y", "x"], "shape": []},
            ],
            "loss": "loss",
        }
    )


def experts_cost(plan):
    routes = Reading(plan).routes()
    return routes.cost(routes.analysis.index["y"])


@pytest.mark.parametrize("freeze", [[], ["fused"], ["first", "down"], ["first", "router", "fused"]])
@pytest.mark.parametrize("gated", [True, False])
def test_the_flops_are_those_that_torch_counts(freeze, gated):
    graph = mixture(4, 2, 8, 12, gated=gated, batch=2, seq=5)
    tensors = {
        n.name: torch.rand(n.shape).requires_grad_(n.name not in freeze) for n in graph.sources("parameter")
    }
    tensors |= {"x": torch.rand(2, 5, 8), "chosen": torch.rand(2, 5, 4).topk(2).indices}
    with FlopCounterMode(display=False) as counter:
        run_graph(graph, tensors)["loss"].backward()
    plan = recipe_plan(graph, "replicate=1", precision="fp32", freeze=freeze)
    peak = load_cluster("cpu:1").device.peak_flops("float32")
    assert plan.mfu * plan.step_seconds * peak == pytest.approx(counter.get_total_flops())


def test_the_fullest_device_gets_the_stated_multiple_of_an_even_share_if_it_can():
    def call(tokens, experts, k, imbalance):
        shapes = (tokens, 4), (tokens, k), (tokens, k), (experts, 2, 4), (experts, 4, 2)
        return Call(shapes, ("float32",) * 5, (tokens, 4), "float32", {"imbalance": imbalance})

    for devices, k, imbalance in itertools.product((1, 2, 4, 8), (1, 2, 3), (1, 1.25, 100)):
        own = 8 // devices
        for_each_choice = [sum(e < own for e in chosen) for chosen in itertools.combinations(range(8), k)]
        even, most = 64 * sum(for_each_choice) / len(for_each_choice), 64 * max(for_each_choice)
        want = min(math.ceil(imbalance * even), most)
        dispatched = Load.fullest(call(64, 8, k, imbalance), call(64 // devices, own, k, imbalance), devices)
        alone = Load.fullest(call(64, 8, k, imbalance), call(64, own, k, imbalance), 1)
        assert (dispatched.received, dispatched.sent) == (want, 64 // devices * k)
        assert alone.received == alone.sent == want


def test_imbalance_costs_only_where_experts_are_split():
    def cost(recipe, imbalance):
        return experts_cost(
            recipe_plan(mixture(), recipe, imbalance=imbalance, recompute="none", micro_batch=2)
        )

    assert cost("shard=4", 1) == cost("shard=4", 2)
    even, uneven = cost("shard=4,ep=4", 1), cost("shard=4,ep=4", 2)
    assert uneven.stash_bytes == pytest.approx(2 * even.stash_bytes, rel=0.01)
    assert 1.5 * even.backward_seconds < uneven.backward_seconds < 2 * even.backward_seconds


def test_more_experts_for_the_same_rows_take_longer():
    few, many = (experts_cost(recipe_plan(mixture(experts, seq=16), "replicate=1")) for experts in (2, 256))
    assert many.forward_seconds > 2 * few.forward_seconds


@pytest.mark.parametrize("seed", range(6))
def test_the_peak_is_the_dry_runs(seed):
    """Rows take most of the memory here, and in the narrow experts it is their moving that does."""
    rng = random.Random(seed)
    graph = mixture(
        rng.choice([4, 6, 16]), rng.choice([2, 3]), 512, rng.choice([128, 2048]), gated=seed % 3 > 0, seq=2048
    )
    more = rng.choice([{}, {}, {"freeze": ["fused", "down"]}, {"freeze": ["first"]}])
    plan = random_plan(graph, (2, 2), seed, imbalance=rng.choice([1, 1.5]), **more)
    routes = Reading(plan).routes()
    in_experts = max(sum(at.held) for at in trace(routes).memory[0] if at.node == routes.analysis.index["y"])
    assert 0.98 * in_experts < dry_run(plan)["peak_bytes"] < 1.02 * plan.memory.peak_bytes


@pytest.mark.parametrize(("experts", "seq"), [(2, 4096), (4, 8), (64, 256)])
def test_compute_and_communication_bounds_stay_below_every_config(experts, seq):
    workload = make_workload(mixture(experts, seq=seq), Options.read({"imbalance": 1}))
    searcher = Searcher(60, silent)
    for family in free_families(workload, Mesh((4, 2), load_cluster(cluster(4, 2)))):
        for row in {0, len(family.micro_batches) - 1}:
            least = compute_bound(family, row).seconds[0, 0] + communication_bound(family)
            assert least <= solve(formulate(searcher.prices(family.config(row, 0))).problem, gap=0.001).cost


@pytest.mark.parametrize("recipe", ["shard=4,ep=2,tp=2,sp=1", "replicate=2,ep=2,cp=2,tp=2,sp=1"])
def test_a_recipe_splits_every_product_as_megatron_does(recipe):
    plan = recipe_plan(zoo.graph("deepseek_v3", 8), recipe, precision="fp32", recompute="none")
    routes, (ep, tp) = Reading(plan).routes(), (len(plan.mesh.shape) - 2 - ("cp" in recipe), 2)
    found = {}
    for index in routes.analysis.operators:
        if routes.analysis.rows[index].kernel == "matmul":
            strategy, node = routes.sharding.strategy(index), routes.analysis.nodes[index]
            assert all(strategy.split(axis) for axis in range(3)), node
            found[node.module.rpartition(".")[2]] = strategy.split(tp), strategy.routing_axes
    assert found.pop("experts") == ("f", (ep,))
    by_use = {use: {name for name, (has, _) in found.items() if has == use} for use in ("#1", "n", "k")}
    assert by_use == {
        "#1": {"gate", "q_a_proj", "kv_a_proj_with_mqa"},
        "n": {"q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "lm_head"},
        "k": {"o_proj", "down_proj"},
    }
    down = plan.parameters["model.layers.1.mlp.experts.down_proj"]
    assert down.compute_layout == f"S{ep},R,S2" and down.layout.startswith(f"S{ep}")
