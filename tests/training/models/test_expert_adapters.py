"""LoRA on mixtures of experts, against the model that peft makes."""

import peft
import pytest
from peft.utils import transformers_weight_conversion as conversion
from transformers import CONFIG_MAPPING

import shardplan
from shardplan import InputError
from shardplan.frontend.huggingface.adapters import plain_lora
from shardplan.graph.lora_settings import Lora
from shardplan.graph.ops.experts_op import expert_nodes
from shardplan.graph.passes.forms.stacked_targets import RENAMED
from shardplan.graph.passes.lora import with_lora
from tests import mixture_zoo, zoo
from tests.frontend.test_experts import assert_equals_model
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches, recipe_plan

ANY_ROUTING = {"precision": "fp32", "imbalance": 8}


def adapted(name, targets="all-linear", **settings):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(mixture_zoo.model(name), config)


def graph_of(name):
    return zoo.graph(name) if name in zoo.MIXTURES else mixture_zoo.graph(name)


def test_the_families_whose_experts_peft_adapts_are_pefts():
    patterns = conversion._MODEL_TO_CONVERSION_PATTERN.items()
    theirs = {family: conversion._MOE_TARGET_MODULE_MAPPING.get(pattern) for family, pattern in patterns}
    assert {
        family: names for family, names in theirs.items() if names and family in CONFIG_MAPPING
    } == RENAMED


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("mixtral", "all-linear"),
        ("mixtral", ["w2", "q_proj"]),
        ("deepseek_v3", "all-linear"),
        ("qwen3_moe", ["gate_proj", "up_proj", "gate"]),
        ("qwen3_moe", ["experts.down_proj"]),
        ("gpt_oss", "all-linear"),
    ],
)
def test_lora_makes_the_model_that_peft_does(name, targets):
    model = adapted(name, targets)
    graph = with_lora(graph_of(name), Lora.read({"r": 2, "alpha": 6, "targets": targets}))
    planned = {node.name: (node.shape, node.is_trained) for node in graph.sources("parameter")}
    assert planned == {key: (tuple(p.shape), p.requires_grad) for key, p in model.named_parameters()}
    assert_equals_model(graph, model, zoo.inputs(name) if name in zoo.MIXTURES else mixture_zoo.inputs())
    stacks = {graph.by_name[node.operands[4]].shape for node in expert_nodes(graph)}
    assert not [node for node in graph.nodes if node.kind == "matmul" and node.shape in stacks]
    if "experts.down_proj" not in targets:
        again = with_lora(graph_of(name), plain_lora(model))
        assert {node.name for node in again.sources("parameter")} == planned.keys()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mixtral", "targets=w1", "w1 and w3 are one parameter"),
        ("mixtral", "dropout=0.1", "peft has no dropout"),
        (
            "llama4_text",
            "targets=all-linear",
            r"feed_forward\.router' as a linear layer.*Give targets=down_proj\+",
        ),
    ],
)
def test_lora_refuses_what_peft_cannot_do(name, settings, message):
    with pytest.raises(InputError, match=message):
        with_lora(graph_of(name), Lora.read(settings))
    with pytest.raises((ValueError, AttributeError)):
        config = peft.LoraConfig(**Lora.read(settings).for_peft())
        peft.get_peft_model(mixture_zoo.model(name), config)(**mixture_zoo.inputs())


STACKS = {"targets": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def run(cases):
    for name, settings, plan, inputs in cases:
        sharded, _ = assert_step_matches(adapted(name, **settings), plan, inputs)
        assert all("up_a" in node.attrs["body"] for node in expert_nodes(sharded._runner.live.engine.graph))


def test_adapted_experts_train_as_a_graph():
    """GPT-OSS has transposed stacks, which peft adapts only if they are named."""
    inputs, graph = mixture_zoo.inputs(), zoo.graph("mixtral")
    plans = [recipe_plan(graph, recipe, lora="r=2", **ANY_ROUTING) for recipe in ("shard=2,ep=2", "tp=2")]
    cases = [
        ("mixtral", {"use_rslora": bool(n)}, plan, zoo.inputs("mixtral")) for n, plan in enumerate(plans)
    ]
    captured = shardplan.capture(adapted("gpt_oss", **STACKS), inputs)
    cases.append(
        ("gpt_oss", STACKS, recipe_plan(captured, "shard=2,ep=2", recompute="full", **ANY_ROUTING), inputs)
    )
    on_ranks(run, 2, cases)
