"""Families whose experts have biases, clamps, norms or code of their own, against that code in plain PyTorch."""

import pytest
import torch
from torch import nn

import shardplan
from shardplan.graph.analysis import structure
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.ops.experts_op import expert_nodes, flops
from shardplan.graph.ops.operators import has_rule
from shardplan.validation.full_size import dry_run
from shardplan_workers.kinds.allowed import is_allowed
from tests import mixture_zoo
from tests.frontend.test_experts import assert_equals_model
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches, recipe_plan

RECIPES = {
    "gpt_oss": {"shard=2,ep=2": {"micro_batch": 1, "recompute": "full"}, "tp=2,sp=1": {}},
    "deepseek_v4": {"shard=2,ep=2": {}},
    "llama4_text": {"shard=2,ep=2": {}, "tp=2": {"recompute": "selective"}, "pp=2": {"micro_batch": 2}},
    "ergo": {"tp=2": {}},
}


def run(cases):
    for name, plan in cases:
        assert_step_matches(mixture_zoo.model(name), plan, mixture_zoo.inputs())


def test_each_family_is_a_graph_with_rules_and_trains_as_its_own_code_does():
    cases = []
    for name, recipes in RECIPES.items():
        graph = mixture_zoo.graph(name)
        assert expert_nodes(graph) and not graph.warnings
        assert [node.op for node in graph.nodes if not has_rule(node) or not is_allowed(node)] == []
        options = {"precision": "fp32", "imbalance": 8, "recompute": "none"}
        cases += [(name, recipe_plan(graph, recipe, **options | more)) for recipe, more in recipes.items()]
    on_ranks(run, 2, cases)


@pytest.mark.parametrize(
    ("name", "recipe"), [("gpt_oss", "shard=2,ep=2"), ("llama4_text", "pp=2"), ("ergo", "tp=2")]
)
def test_a_familys_peak_is_its_dry_runs(name, recipe):
    plan = recipe_plan(mixture_zoo.graph(name), recipe, batch=8, seq=64, micro_batch=2, precision="fp32")
    assert dry_run(plan)["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)


def test_deepseek_v4s_grouped_products_keep_their_batch_and_sequence():
    nodes = mixture_zoo.graph("deepseek_v4").nodes
    grouped = [node for node in nodes if node.module.endswith("o_a_proj") and node.kind in ("einsum", "bmm")]
    assert [node.shape[:2] for node in grouped] == [("batch", "seq")] * 2


def test_unlike_layers_that_share_their_equal_modules_strategies_cost_the_same(monkeypatch):
    graph = mixture_zoo.graph("llama4_text")

    def found():
        plan = recipe_plan(graph, "tp=2,sp=1", recompute="full")
        return (
            len(structure.structure(AnalyzedGraph(graph)).decisions),
            plan.step_seconds,
            plan.memory.peak_bytes,
        )

    apart, *figures = found()
    monkeypatch.setattr(structure, "MANY_OPERATORS", 0)
    shared, *same = found()
    assert shared < 0.9 * apart and same == pytest.approx(figures)


class Streams(nn.Module):
    """A hyper-connection: a few coefficients for each token mix its residual streams."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(256, 2), nn.Linear(128, 32)

    def forward(self, x):
        mixed = (self.mix(x).sigmoid().unsqueeze(-1) * x.unflatten(-1, (2, 128))).sum(2)
        return self.head(mixed).square().mean()


def test_a_hyper_connection_is_no_part_of_a_tensor_parallel_pair():
    plan = recipe_plan(shardplan.capture(Streams(), (torch.randn(2, 8, 256),)), "tp=2,sp=1")
    layouts = {name: plan.parameters[f"{name}.weight"].compute_layout for name in ("mix", "head")}
    assert layouts["mix"] == "R,R" and layouts["head"].startswith("S")


def test_llama_4_is_priced_by_its_active_experts():
    graph, config = mixture_zoo.graph("llama4_text"), mixture_zoo.CONFIGS["llama4_text"]
    each = 2 * 3 * config["hidden_size"] * config["intermediate_size"] * config["num_experts_per_tok"]
    assert [flops(graph.call(node, {"batch": 3, "seq": 7})) for node in expert_nodes(graph)] == [
        21 * each
    ] * 2


class Dense(nn.Module):
    """Every token goes through every expert."""

    def __init__(self, scores, expert):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.scores, self.expert = nn.Linear(6, 5), scores, expert
        self.up, self.down = nn.Parameter(torch.randn(5, 6, 7)), nn.Parameter(torch.randn(5, 7, 6))

    def forward(self, x):
        logits = self.router(x := x.flatten(0, 1))
        scores = self.scores(logits, *logits.topk(2)).T.unsqueeze(-1)
        return self.expert(self, x.expand(5, -1, -1), scores).sum(0).square().mean()


def zeros_elsewhere(logits, top, places):
    return torch.zeros_like(logits).scatter(1, places, top.softmax(-1))


def scaled_after(self, x, scores):
    return (x.bmm(self.up).sigmoid() * 2).bmm(self.down) * scores


@pytest.mark.parametrize(
    ("scores", "expert", "is_routed"),
    [
        (zeros_elsewhere, scaled_after, True),
        (
            lambda logits, top, at: torch.full_like(logits, -torch.inf).scatter(1, at, top).softmax(1),
            scaled_after,
            True,
        ),
        (
            lambda logits, top, at: torch.zeros_like(logits).scatter(1, at, top).softmax(1),
            scaled_after,
            False,
        ),
        (lambda logits, top, at: logits.scatter(1, at, 2 * top), scaled_after, False),
        (zeros_elsewhere, lambda self, x, scores: (x * scores).bmm(self.up).relu().bmm(self.down), True),
        (zeros_elsewhere, lambda self, x, scores: (x * scores).bmm(self.up).sigmoid().bmm(self.down), False),
        (zeros_elsewhere, lambda self, x, scores: scaled_after(self, x, scores + 1), False),
    ],
)
def test_dense_experts_are_routed_only_if_those_not_chosen_give_zero(scores, expert, is_routed):
    model, inputs = Dense(scores, expert), {"x": torch.randn(3, 4, 6)}
    graph = shardplan.capture(model, inputs)
    assert len(expert_nodes(graph)) == is_routed
    assert_equals_model(graph, model, inputs)
