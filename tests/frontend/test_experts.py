"""Mixtures of experts: their graphs against the models' own code in plain PyTorch."""

import dataclasses
import json
import random

import pytest
import torch
import transformers
from torch.nn import functional

import shardplan
from examples import own_experts
from shardplan import Graph, InputError
from shardplan.api import graph_of
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.pooling import pooling
from shardplan.graph.ops import experts_op as experts
from shardplan.graph.ops.operators import has_rule
from shardplan.graph.passes.precision import at_precision
from shardplan_workers.kinds.allowed import is_allowed
from tests import zoo
from tests.frontend.test_capture import graph_loss


def assert_equals_model(graph, model, inputs, **sizes):
    """As it is read from its file."""
    graph = Graph.from_dict(json.loads(json.dumps(graph.to_dict())))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    result = model(**inputs)
    losses = graph_loss(graph, model, inputs, **sizes), getattr(result, "loss", result)
    got, want = ((loss, *torch.autograd.grad(loss, trained, materialize_grads=True)) for loss in losses)
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


def assert_tokens_can_be_split(graph):
    assert [node.op for node in graph.nodes if not has_rule(node) or not is_allowed(node)] == []
    flat = [node for node in graph.nodes if any("batch*seq" in str(size) for size in node.shape)]
    assert [node.name for node in flat if graph.users[node.name]] == []  # the scores are returned flat


def count_of_experts(graph):
    return sum(node.kind == "experts" for node in graph.nodes)


@pytest.mark.parametrize("name", zoo.MIXTURES)
def test_the_graph_equals_the_model_at_sizes_that_were_not_traced(name):
    model, graph = zoo.model(name), zoo.graph(name)
    assert count_of_experts(graph) == 2
    assert_tokens_can_be_split(graph)
    assert (graph.guards, graph.warnings, pooling(AnalyzedGraph(graph)).obstacle) == ((), (), None)
    for batch, seq in ((3, 9), (1, 17)):
        assert_equals_model(graph, model, zoo.inputs(name, batch, seq, seed=1), batch=batch, seq=seq)


@pytest.mark.parametrize("masked", [True, False])
def test_the_auxiliary_loss_is_the_models_own_and_the_model_is_left_as_it_was(masked):
    def inputs(*sizes):
        given = zoo.inputs("mixtral", *sizes) | {"output_router_logits": True}
        return given if masked else given | {"attention_mask": None}

    def state():
        return [(sorted(vars(part)), len(part._forward_hooks)) for part in model.modules()]

    model = zoo.model("mixtral")
    before = state()
    graph = shardplan.capture(model, inputs())
    assert (state(), model.config._experts_implementation) == (before, "eager")
    assert_tokens_can_be_split(graph)
    assert_equals_model(graph, model, inputs(3, 9), batch=3, seq=9)
    for node in graph.nodes:  # the scores do not outlive their layer
        if node.module.endswith(".gate"):
            assert {user.module.rpartition(".")[0] for user in graph.users[node.name]} <= {node.module[:-5]}
    assert pooling(AnalyzedGraph(graph)).obstacle is not None


def test_a_float32_router_stays_wide_at_half_precision():
    graph = at_precision(zoo.graph("deepseek_v3"), "bf16-mixed")
    assert {graph.by_name[n.operands[0]].dtype for n in graph.nodes if n.kind == "ranking"} == {"float32"}
    for node in (node for node in graph.nodes if node.kind == "experts"):
        assert {graph.by_name[name].dtype for name in (node.inputs[0], *node.inputs[experts.UP :])} == {
            "bfloat16"
        }
    model, inputs = zoo.model("deepseek_v3"), zoo.inputs("deepseek_v3")
    assert graph_loss(graph, model, inputs).item() == pytest.approx(model(**inputs).loss.item(), rel=0.02)


SIZES = zoo.GROUPED | {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "head_dim"), 8),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk", "n_group"), 2),
    **dict.fromkeys(("topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 20
    ),
    "output_router_logits": True,
}
FAMILIES = {
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 8},
    **{
        name: {}
        for name in ("qwen2_moe", "olmoe", "glm4_moe", "granitemoe", "granitemoeshared", "hunyuan_v1_moe")
    },
    **{name: {} for name in ("minimax_m2", "afmoe", "aria_text", "cohere2_moe", "exaone_moe")},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
}


def small_config(model_type, **changes):
    known = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    return {key: size for key, size in SIZES.items() if key in known} | {"model_type": model_type, **changes}


@pytest.mark.parametrize("name", FAMILIES)
def test_other_families(name, monkeypatch):
    monkeypatch.setitem(zoo.MIXTURES, name, small_config(name, use_cache=False, **FAMILIES[name]))
    model = zoo.model(name)
    graph = shardplan.capture(model, zoo.inputs(name))
    assert count_of_experts(graph)
    assert_tokens_can_be_split(graph)
    assert_equals_model(graph, model, zoo.inputs(name, 3, 9), batch=3, seq=9)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "from 1 to its 4 experts, not 5"),
        ("mixtral", {"num_experts_per_tok": 0}, "from 1 to its 4 experts, not 0"),
        ("mixtral", {"num_local_experts": 2.5}, "must be a whole number"),
        ("deepseek_v3", {"n_group": 3}, "n_group must divide its 8 experts"),
        ("deepseek_v3", {"topk_group": 5}, "from 1 to its n_group of 4"),
        ("deepseek_v3", {"n_routed_experts": None, "num_experts": 8}, "Did you mean 'n_routed_experts'"),
        ("mixtral", {"num_experts_per_tok": None, "num_experts_per_token": 1}, "mean 'num_experts_per_tok'"),
    ],
)
def test_a_bad_config_names_the_values_that_work(name, change, message):
    with pytest.raises(InputError, match=message):
        graph_of({key: value for key, value in (zoo.MIXTURES[name] | change).items() if value is not None})


@pytest.mark.parametrize("activation", experts.ACTIVATIONS)
def test_apply_experts_equals_a_loop_over_the_tokens(activation):
    act = transformers.activations.ACT2FN[activation.replace("gelu_tanh", "gelu_pytorch_tanh")]
    rng = random.Random(activation)
    for gated in (True, False) * 3:
        torch.manual_seed(rng.randrange(1000))
        count, tokens, k = rng.randint(1, 5), rng.randint(0, 6), rng.randint(1, 3)
        shapes = (tokens, 3), (tokens, k), (count, 4, 3), (count, 3, 4), (count, 4, 3)
        x, weights, up, down, gate = given = [
            torch.randn(shape).double().requires_grad_() for shape in shapes
        ]
        chosen = torch.randint(rng.randint(1, count), (tokens, k))
        want = x * 0
        for token, choice in torch.ones(tokens, k).nonzero().tolist():
            expert, row = chosen[token, choice], x[token]
            inner = act(gate[expert] @ row) * (up[expert] @ row) if gated else act(up[expert] @ row)
            want[token] += weights[token, choice] * (down[expert] @ inner)
        got = shardplan.apply_experts(
            x, chosen, weights, up, down, gate if gated else None, activation=activation
        )
        torch.testing.assert_close(
            *((y, *torch.autograd.grad(y.sin().sum(), given, materialize_grads=True)) for y in (got, want))
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "swish"}, "one of silu, gelu"),
        ({"chosen": torch.zeros(5, 2)}, "as integers"),
        ({"chosen": torch.full((5, 2), 4)}, "outside 0 to 3"),
        ({"weights": torch.ones(5, 3)}, "the same leading sizes"),
        ({"down": torch.ones(4, 6, 3)}, r"down as \[experts, 3, f\]"),
    ],
)
def test_apply_experts_names_a_wrong_argument(change, message):
    given = {"x": torch.ones(5, 3), "chosen": torch.zeros(5, 2).long(), "weights": torch.ones(5, 2)}
    with pytest.raises(InputError, match=message):
        shardplan.apply_experts(**given | {"up": torch.ones(4, 6, 3), "down": torch.ones(4, 3, 6)} | change)


def with_routing(forward):
    torch.manual_seed(0)
    model = own_experts.Model(words=11, width=6)
    model.layers[1].__class__ = type("Mixture", (own_experts.Mixture,), {"forward": forward})
    return model


def tokens(batch=4, seq=5):
    return {"tokens": torch.randint(11, (batch, seq)), "labels": torch.randint(11, (batch, seq))}


def by_every_spelling(self, x):
    """Flat tokens, through the operators that routers are written with."""
    flat = x.flatten(0, 1)
    scores = self.router(functional.layer_norm(flat, (6,)))
    best, first = scores.max(-1)
    others = scores.masked_fill(functional.one_hot(first, 8).bool(), -9.0)
    ordered, places = others.sort(descending=True, stable=True)
    last = scores.argsort(1)[:, :1]
    marked = torch.zeros_like(scores).scatter(1, places[:, :2], ordered[:, :2]).cumsum(-1)
    chosen = torch.cat([first[:, None], places[:, :1], last], 1)
    weights = torch.stack([best, ordered[:, 0], marked[:, -1] - scores.logsumexp(-1)], -1)
    result = shardplan.apply_experts(flat, chosen, weights.sigmoid(), self.up, self.down, activation="gelu")
    return result.view_as(x) + scores.mean(0, keepdim=True).sum() + scores.square().mean()


def test_a_users_own_experts_are_one_operator_however_the_router_is_spelled():
    model = with_routing(by_every_spelling)
    graph = shardplan.capture(model, tokens())
    assert count_of_experts(graph) == 2
    assert_tokens_can_be_split(graph)
    assert_equals_model(graph, model, tokens(3, 7), batch=3, seq=7)


def test_what_mixes_flat_tokens_stays_flat():
    def mixing(self, x):
        flat = x.flatten(0, 1)
        scores = self.router(flat)
        weights, chosen = (scores.softmax(0) + scores.cumsum(0) - scores.amax(0) + scores.roll(1, 0)).topk(2)
        counts = torch.zeros(8).scatter_add(0, chosen[:, 0], weights[:, 1]) + chosen.float().histc(8, 0, 9)
        return shardplan.apply_experts(flat, chosen, weights * counts[:2], self.up, self.down).view_as(x)

    model = with_routing(mixing)
    assert_equals_model(shardplan.capture(model, tokens()), model, tokens(3, 7), batch=3, seq=7)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, first: x[first == 0].sum(),
        lambda x, first: sum(x * expert for expert in first.unique()),
        lambda x, first: x.flatten(0, 1).split(first.flatten().bincount(minlength=8).tolist())[0].sum(),
        lambda x, first: x if (first == 0).any() else -x,
    ],
)
def test_routing_that_no_graph_can_hold_makes_its_module_opaque(pick):
    model = with_routing(lambda self, x: x + pick(x, self.router(x).argmax(-1)))
    assert list(shardplan.capture(model, tokens()).origin["opaque"]) == ["layers.1"]
