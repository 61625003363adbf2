"""Mixtures of experts on real ranks, against plain PyTorch."""

import itertools
from functools import partial

import pytest
import torch

import shardplan
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import ACTIVATIONS
from shardplan.runtime.ops.grouped_products import Grouping
from shardplan.validation.traffic import traffic
from tests import zoo
from tests.ranks import on_ranks
from tests.sweeps import share
from tests.training.oracle import assert_step_matches, random_plan, recipe_plan
from tests.training.test_rules import run_strategies, weighed
from tests.training.test_zoo import SLOW_DEVICES

ANY_ROUTING = {"precision": "fp32", "imbalance": 8}
"""No routing of these models sends more bytes than are then priced."""


def operator_case(tokens, experts, width, activation, *, gated=True, chosen=None, dtype=torch.float64):
    d, k = 4, min(2, experts)
    picks = (
        torch.rand(*tokens, experts).topk(k).indices if chosen is None else torch.full((*tokens, 1), chosen)
    )
    shapes = [
        (*tokens, d),
        picks.shape,
        (experts, width, d),
        (experts, d, width),
        *[(experts, width, d)] * gated,
    ]
    x, weights, *matrices = (torch.randn(shape, dtype=dtype) for shape in shapes)
    operands = [x, picks, weights, *matrices]
    names = tuple(f"x{slot}" for slot in range(len(operands)))
    return weighed(
        Node("y", "shardplan.experts", names, x.shape, "float64", {"activation": activation}), operands
    )


def test_every_strategy_of_the_operator():
    """Three samples, five experts and a width of two leave some of four ranks with nothing."""
    torch.manual_seed(0)
    cases = [
        (*operator_case((4, 4), 8, 4, "silu"), None),
        (*operator_case((3, 5), 5, 2, "gelu", gated=False), None),
        (*operator_case((3, 2), 4, 4, "relu2", chosen=2), None),
    ]
    for activation, gated in itertools.product(ACTIVATIONS, (True, False)):
        cases.append((*operator_case((6,), 3, 5, activation, gated=gated), 2))
    assert min(on_ranks(run_strategies, 4, cases, "uneven")) > 100


@pytest.mark.parametrize(
    ("a", "b", "dtype"), [(8, 16, torch.bfloat16), (4, 8, torch.float32), (3, 5, torch.float32)]
)
def test_grouped_products_equal_one_product_for_each_group(a, b, dtype):
    torch.manual_seed(0)
    for sizes in ([3, 0, 1, 5], [0, 0, 1], [0, 0], [4], []):
        rows, other = (torch.randint(-3, 4, (sum(sizes), n)).to(dtype) for n in (a, b))
        fused = torch.randint(-3, 4, (len(sizes), 2 * b, a)).to(dtype)
        grouping = Grouping(sizes, rows.device)
        owner = torch.tensor(
            [group for group, size in enumerate(sizes) for _ in range(size)], dtype=torch.int64
        )
        assert torch.equal(
            grouping.times(rows, fused[:, b:].mT), torch.einsum("ra,rba->rb", rows, fused[owner, b:])
        )
        want = torch.zeros(len(sizes), a, b, dtype=dtype).index_add_(
            0, owner, rows[:, :, None] * other[:, None]
        )
        assert torch.equal(grouping.outer(rows, other), want)


def with_one_expert(name):
    """Every token's only choice is one expert, so three ranks of four get no rows."""
    model = zoo.model(name, num_experts_per_tok=1, norm_topk_prob=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 20
        for layer in model.model.layers:
            if hasattr(layer.mlp, "gate"):
                layer.mlp.gate.weight[1, 0] = 0.5
    return model


def with_frozen_experts(name):
    model = zoo.model(name)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("experts." not in key)
    return model


def run_cases(cases):
    """Each rank builds its models: one that was unpickled records no router logits."""
    for build, inputs, plans in cases:
        for plan in plans:
            assert_step_matches(build(), plan, inputs)


RECIPES = [
    ("shard=4,ep=2", {"micro_batch": 1, "recompute": "full"}),
    ("replicate=4,ep=2", {"recompute": "selective"}),
    ("shard=2,ep=2,tp=2,sp=1", {"recompute": "selective"}),
    ("replicate=2,ep=2,tp=2", {"recompute": "full"}),
    ("shard=2,ep=2,cp=2", {"recompute": "none", "freeze": ["*experts.*"]}),
    ("replicate=2,shard=2,ep=4,zero=1", {"micro_batch": 1, "recompute": "none"}),
]


@pytest.mark.parametrize("name", zoo.MIXTURES)
def test_mixtures_equal_plain_pytorch(name):
    number = list(zoo.MIXTURES).index(name)
    inputs, graph = zoo.inputs(name, batch=8), zoo.graph(name, 8)
    plans = [recipe_plan(graph, "shard=4,ep=4", recompute="none", **ANY_ROUTING)]
    frozen = []
    for recipe, options in share(RECIPES, number, 3):
        plan = recipe_plan(graph, recipe, **options, **ANY_ROUTING)
        (frozen if "freeze" in options else plans).append(plan)
    plans += [random_plan(graph, (2, 2), seed, **ANY_ROUTING) for seed in share(range(3), number, 3)]
    if not number:
        plans.append(
            shardplan.plan(graph, SLOW_DEVICES, mesh=(2, 2), micro_batch=2, time_limit=3, **ANY_ROUTING)
        )
    on_ranks(
        run_cases,
        4,
        [(partial(zoo.model, name), inputs, plans), (partial(with_frozen_experts, name), inputs, frozen)],
    )


def sent_and_priced(plan, inputs):
    sharded = shardplan.parallelize(Dealt(), plan)
    with sharded._runner.groups.recording() as log:
        shardplan.accumulate(sharded, inputs)
    return [
        row
        for row in traffic(sharded._runner.live.engine.reading.routes(), log)
        if row["kind"] == "all_to_all"
    ]


class Dealt(torch.nn.Module):
    """Experts whose routing is an input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.router = torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)
        self.up, self.down = (torch.nn.Parameter(torch.randn(8, 8, 8)) for _ in range(2))

    def forward(self, x, chosen):
        h = self.first(x)
        return shardplan.apply_experts(h, chosen, self.router(h), self.up, self.down).square().mean()


def dealt_case(imbalance, experts, precision="fp32"):
    """The tokens' choices go round these experts."""
    inputs = {
        "x": torch.randn(4, 12, 8),
        "chosen": torch.tensor(experts).repeat(96 // len(experts)).view(4, 12, 2),
    }
    options = {"precision": precision, "recompute": "none", "imbalance": imbalance}
    return recipe_plan(shardplan.capture(Dealt(), inputs), "replicate=4,ep=4", **options), inputs


def run_special_cases(dealt, half, cases):
    run_cases(cases)
    assert_step_matches(Dealt(), *half, tolerance=0.03)
    return [sent_and_priced(*case) for case in dealt]


def test_one_expert_for_all_the_auxiliary_loss_and_the_bytes_sent():
    cases = []
    for name in zoo.MIXTURES:
        model, inputs = with_one_expert(name), zoo.inputs(name, batch=8)
        picks = []
        for module in (m for key, m in model.named_modules() if key.endswith("mlp.experts")):
            hook = module.register_forward_pre_hook(lambda _, given, picks=picks: picks.append(given[1]))
            model(**inputs)
            hook.remove()
        assert picks and all(len(chosen.unique()) == 1 for chosen in picks), name
        recompute = "full" if name == "mixtral" else "none"
        plan = recipe_plan(
            shardplan.capture(model, inputs), "shard=4,ep=4", recompute=recompute, **ANY_ROUTING
        )
        cases.append((partial(with_one_expert, name), inputs, [plan]))
    for name in ("mixtral", "qwen3_moe"):
        build, inputs = partial(zoo.model, name, output_router_logits=True), zoo.inputs(name, batch=8)
        graph = shardplan.capture(build(), inputs)
        plans = [
            recipe_plan(graph, recipe, **ANY_ROUTING) for recipe in ("shard=4,ep=4", "shard=2,ep=2,tp=2,sp=1")
        ]
        cases.append((build, inputs, plans))
    dealt = [dealt_case(1, range(8)), dealt_case(2, [0, 2, 1, 4, 0, 6, 1, 3])]
    fullest, *_ = on_ranks(run_special_cases, 4, dealt, dealt_case(4, [0, 2, 1, 7], "bf16-mixed"), cases)
    for (row,) in fullest:
        assert (row["calls"], row["bytes"]) == (row["predicted_calls"], row["predicted_bytes"])
