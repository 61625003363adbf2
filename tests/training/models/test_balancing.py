"""A balancing loss over micro-batches that the search chose: the whole batch's, by counting forwards."""

import copy

import pytest
import torch
import torch.nn.functional as F

import shardplan
from examples import own_experts
from shardplan.api import graph_of
from shardplan.cluster import load_cluster
from shardplan.plans.writing import write_plan
from shardplan.search.candidates.recipes import recipe_families
from shardplan.search.objective.formulation import formulate
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe, parse_recipe
from shardplan.sharding.workload import make_workload
from shardplan.simulator.simulation import simulate
from shardplan.solver import solve
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.ranks import on_ranks
from tests.training.oracle import NO_SOLVER, assert_gradients_match, assert_step_matches

BALANCED = {"output_router_logits": True}


def in_passes(graph, recipe, **options):
    """The plan of a recipe with the smallest micro-batch that the search may choose."""
    degrees = parse_recipe(recipe)
    usual = {"precision": "fp32", "recompute": "none", "imbalance": 4, "stages": degrees.get("pp")}
    workload, recipe = make_workload(graph, Options.read(usual | options)), Recipe(**degrees)
    (family,) = recipe_families(workload, load_cluster(f"cpu:{recipe.devices}"), recipe, None, as_given=True)
    prices = Searcher(1, silent).prices(family.config(-1, 0))
    formulation = formulate(prices)
    run = simulate(prices, formulation.sharding(solve(formulation.problem, gap=0.01).choice))
    plan = write_plan(run, str(recipe), [], NO_SOLVER)
    assert plan.passes > 1 and "counting-forward" in plan.requires
    return plan


class Noisy(own_experts.Model):
    """Dropout before its routers, a Switch loss for each layer, and a buffer that adds up the experts' tokens."""

    def __init__(self):
        super().__init__(words=31, width=12)
        self.register_buffer("load", torch.zeros(8))

    def forward(self, tokens, labels):
        x, loss = F.dropout(self.embed(tokens), 0.5), 0
        for layer in self.layers:
            scores = layer.router(x).softmax(-1)
            weights, chosen = scores.topk(2)
            x = x + shardplan.apply_experts(
                x, chosen, weights, layer.up, layer.down, layer.gate, activation="silu"
            )
            picked = F.one_hot(chosen, 8).float().sum(2)
            self.shares = picked.mean((0, 1))
            loss = loss + (self.shares * scores.mean((0, 1))).sum()
        self.load += picked.sum((0, 1))
        return loss + F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def with_dropout(tokens, plan):
    """The shares that the loss used are those of the forwards that trained, and the buffer has each of those once."""
    torch.manual_seed(0)
    sharded = shardplan.parallelize(Noisy(), plan)
    shardplan.accumulate(sharded, (tokens, tokens))
    assert sharded._runner.live.engine.pooling.counts
    assert sharded.load.sum() == 2 * tokens.numel()
    torch.testing.assert_close(sharded.shares, sharded.load / tokens.numel())


def run(plans, other, noisy):
    with_dropout(*noisy)
    model, inputs = zoo.model("mixtral", **BALANCED), zoo.inputs("mixtral")
    unpadded = {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"]}
    assert_step_matches(zoo.model("qwen3_moe", **BALANCED), other, inputs)
    assert_step_matches(model, plans[0], unpadded)
    for plan in plans:
        assert_step_matches(model, plan, inputs)
    # The last micro-batch is short, and has other layouts.
    plain, sharded = copy.deepcopy(model), shardplan.parallelize(copy.deepcopy(model), plans[0])
    (expected := plain(**(odd := zoo.inputs("mixtral", batch=5))).loss).backward()
    torch.testing.assert_close(shardplan.accumulate(sharded, odd), expected.detach())
    assert_gradients_match(sharded, plain)


def test_micro_batches_give_the_whole_batchs_loss_and_gradients():
    graph = graph_of(zoo.MIXTURES["mixtral"] | BALANCED, batch=4, seq=12)
    plans = [
        in_passes(graph, "shard=2,ep=2", recompute="full"),
        in_passes(graph, "tp=2,sp=1,ep=2"),
        in_passes(graph, "pp=2", schedule="dualpipe-v"),
    ]
    tokens = torch.randint(31, (6, 10), generator=torch.Generator().manual_seed(0))
    noisy = in_passes(shardplan.capture(Noisy(), (tokens, tokens)), "shard=2,ep=2,zero=1")
    other = in_passes(graph_of(zoo.MIXTURES["qwen3_moe"] | BALANCED, batch=4, seq=12), "pp=2")
    on_ranks(run, 2, plans, other, (tokens, noisy))


def test_the_peak_is_the_dry_runs():
    graph = graph_of(zoo.MIXTURES["mixtral"] | BALANCED, batch=4, seq=12)
    plan = in_passes(graph, "shard=2,ep=2", seq=256, precision="bf16-mixed")
    assert dry_run(plan)["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)
