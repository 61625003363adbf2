"""Experts of any form: each traced body against the same functions in plain PyTorch, and against its dry run."""

import json
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardplan
from shardplan import Graph, InputError
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import body_of, expert_nodes
from shardplan.plans.reading import Reading
from shardplan.simulator.trace import trace
from shardplan.validation.full_size import dry_run
from tests.plans.test_experts import mixture
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches, recipe_plan
from tests.training.test_dispatch_overlap import always_in_halves
from tests.training.test_rules import run_strategies, weighed


def clamped(gate, up):
    gate = gate.clamp(max=0.7)
    return (up.clamp(-0.7, 0.7) + 1) * gate * torch.sigmoid(1.702 * gate)


def by_hand(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1).unsqueeze(-1) + 0.1)).to(x.dtype)


FORMS = {
    "biases": lambda width: {"activation": "gelu_tanh", "biases": True},
    "clamps": lambda width: {"gating": clamped, "biases": True},
    "a layer norm": lambda width: {"activation": nn.Sequential(nn.LayerNorm(width), nn.Mish())},
    "a norm by hand": lambda width: {"activation": by_hand, "gated": False, "biases": True},
    "a slope for each unit": lambda width: {"gating": Scaled(width)},
    "a learned slope": lambda width: {"activation": nn.PReLU(), "gated": False},
    "in place": lambda width: {"gating": lambda gate, up: functional.elu((gate * 2).sub_(up), inplace=True)},
    "branches": lambda width: {
        "activation": lambda x: torch.where(x > 0, x * x, torch.zeros_like(x)) - x / 3
    },
    "straight through": lambda width: {"activation": lambda x: x + (x.round() - x).detach()},
}


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(width))

    def forward(self, gate, up):
        return functional.softplus(gate * self.scale.exp()) * up + self.scale


class Block(nn.Module):
    def __init__(self, form, experts=6, d=6, f=7):
        super().__init__()
        torch.manual_seed(0)
        settings = FORMS[form](f) if isinstance(form, str) else dict(form)
        self.first, self.router = nn.Linear(d, d), nn.Linear(d, experts)
        shapes = {"up": (f, d), "down": (d, f)} | ({"gate": (f, d)} if settings.pop("gated", True) else {})
        if settings.pop("biases", False):
            shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}
        self.stacks = nn.ParameterDict(
            {name: torch.randn(experts, *shape) / 2 for name, shape in shapes.items()}
        )
        self.activation, self.gating = settings.get("activation", "silu"), settings.get("gating")

    def forward(self, x):
        x = self.first(x)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        y = shardplan.apply_experts(
            x, chosen, weights, **self.stacks, activation=self.activation, gating=self.gating
        )
        return (y - x).square().mean()


def batch(d=6, sizes=(4, 5)):
    return {"x": torch.randn(*sizes, d, generator=torch.Generator().manual_seed(1))}


def test_biases_and_a_gating_equal_a_loop_over_the_tokens():
    w, x = Block("clamps").stacks, batch()["x"][0]
    chosen, weights = torch.randint(5, (5, 2)), torch.rand(5, 2)

    def expert(row, e):
        inner = clamped(w["gate"][e] @ row + w["gate_bias"][e], w["up"][e] @ row + w["up_bias"][e])
        return w["down"][e] @ inner + w["down_bias"][e]

    want = [
        sum(s * expert(row, e) for e, s in zip(*picks, strict=True))
        for row, *picks in zip(x, chosen, weights, strict=True)
    ]
    torch.testing.assert_close(
        shardplan.apply_experts(x, chosen, weights, **w, gating=clamped), torch.stack(want)
    )


def run_blocks(cases):
    for form, plans in cases:
        for plan, tolerance in plans:
            assert_step_matches(Block(form), plan, batch(), tolerance)


def test_every_form_is_one_operator_and_trains_as_plain_pytorch_does():
    cases = []
    for form in FORMS:
        graph = Graph.from_dict(json.loads(json.dumps(shardplan.capture(Block(form), batch()).to_dict())))
        (node,) = expert_nodes(graph)
        options = {"precision": "fp32", "imbalance": 8}
        plans = [recipe_plan(graph, recipe, **options) for recipe in ("tp=2", "shard=2,ep=2")]
        strategy = (routes := Reading(plans[0]).routes()).sharding.strategy(routes.analysis.index[node.name])
        assert (strategy.uses == ("f",)) == ("norm" not in form), form
        cases.append((form, [(plan, 2e-4) for plan in plans]))
    on_ranks(run_blocks, 2, cases)


BODIES = [
    """up: e (f p) d; down: e d f; b: e (f p); c: e d; a = linear(rows, up); v = pick(b); w = add(a, v);
    g = lane(w, 0); u = lane(w, 1); s = sigmoid(g); h = mul(s, u); k = mul(h, score); y = linear(k, down);
    n = pick(c); m = mul(n, score); z = add(y, m)""",
    """up: e f d; down: e d f; n: e d; t: e; o: d; a = linear(rows, up); h = relu(a); y = linear(h, down);
    q = square(y); m = mean(q); k = add(m, 0.5); r = rsqrt(k); s = mul(y, r); w = pick(n); u = mul(s, w);
    p = pick(t); v = mul(u, p); j = sub(v, o); z = mul(j, score)""",
    """up: e f d; down: e d f; a: e r d; b: e f r; c: e r f; k: e d r; x = mul(rows, score); u = linear(x, up);
    t = linear(x, a); v = linear(t, b); w = add(u, v); h = silu(w); y = linear(h, down); m = linear(h, c);
    n = linear(m, k); z = add(y, n)""",
]
"""Alternating gate and up with biases; a norm after each expert; the score on the input, and adapters."""


def operator_case(text, tokens, experts, width):
    node = Node("y", "shardplan.experts", (), (*tokens, 4), "float64", {"body": text})
    sizes = {"e": experts, "f": width, "(f p)": 2 * width, "d": 4, "r": 3}
    shapes = [
        node.shape,
        (*tokens, 2),
        *([sizes[t] for t in terms] for terms in body_of(node).weights.values()),
    ]
    x, *rest = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    operands = [x, torch.rand(*tokens, experts).topk(2).indices, *rest]
    return weighed(node.reading(tuple(f"x{slot}" for slot in range(len(operands)))), operands)


def run_whole_and_in_halves(cases):
    with always_in_halves():
        run_strategies([(graph, tensors, 5) for graph, tensors, _ in cases], "even")
    return run_strategies(cases, "uneven")


def test_every_strategy_of_bodies_that_apply_experts_does_not_make():
    torch.manual_seed(0)
    cases = [
        (*operator_case(text, (3,), 5, width), None) for text, width in zip(BODIES, (4, 3, 3), strict=True)
    ]
    assert min(on_ranks(run_whole_and_in_halves, 4, cases)) > 40


@pytest.mark.parametrize("form", ["clamps", "a layer norm", "a slope for each unit", "branches"])
def test_the_peak_is_the_dry_runs(form):
    """The rows take nearly all of the memory here."""
    rng = random.Random(form)
    graph = shardplan.capture(Block(form, 4, 64, 256).bfloat16(), {"x": batch(64)["x"].bfloat16()})
    recipe = rng.choice(["replicate=2,ep=2", "tp=2"])
    plan = recipe_plan(graph, recipe, batch=4, seq=4096, micro_batch=2, recompute="none")
    routes = Reading(plan).routes()
    index = routes.analysis.index[expert_nodes(graph)[0].name]
    in_experts = max(sum(at.held) for at in trace(routes).memory[0] if at.node == index)
    assert in_experts == pytest.approx(plan.memory.peak_bytes, rel=0.01)
    assert dry_run(plan)["peak_bytes"] == pytest.approx(in_experts, rel=0.03)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: gradient / 2)


def through_a_view(x):
    y = x * 1
    y[:].mul_(2)
    return y


@pytest.mark.parametrize(
    "activation",
    [
        Halved.apply,
        nn.Dropout(),
        lambda x: x - x.mean(0),
        lambda x: x * sum(map(len, x.tolist())),
        through_a_view,
    ],
)
def test_what_no_body_can_hold_is_not_taken_for_one(activation):
    assert not expert_nodes(shardplan.capture(Block({"activation": activation}), batch()))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("h = from_file(a)", "is not elementwise"),
        ("h = dropout(a, 0.5, True)", "is not elementwise"),
        ("h = add(a, rows)", "does not fit what it reads"),
        ("h = relu(b)", "does not fit what it reads"),
        ("h = a.relu()", "neither 'NAME: FACTORS' nor"),
        ("h = relu(a); bias: e d", "needs at least 6 inputs"),
    ],
)
def test_a_bad_body_is_refused_with_its_step(steps, message):
    document = mixture(gated=False).to_dict()
    (node,) = (node for node in document["nodes"] if node["name"] == "y")
    node["attrs"] = {"body": f"up: e f d; down: e d f; a = linear(rows, up); {steps}; y = linear(h, down)"}
    with pytest.raises(InputError, match=message):
        Graph.from_dict(document)
