"""State-space and linear-attention models on real ranks against plain PyTorch, and their shards and memory."""

import copy
from functools import cache

import pytest
import torch
import transformers

import shardplan
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.export.capture import capture_module
from shardplan.graph.ops.operators import has_rule
from shardplan.graph.ops.scan_ops import SCANS
from shardplan.plans.reading import Reading
from shardplan.validation.full_size import dry_run
from tests import hybrid_zoo, zoo
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, assert_step_matches, recipe_plan

FP32 = {"precision": "fp32", "batch": 4, "recompute": "none"}
SCAN_OF = {
    "mamba2": "ssd_scan",
    "jamba": "selective_scan",
    "qwen3_5": "delta_rule",
    "kimi_linear": "channel_delta_rule",
}


@cache
def graph(name):
    return capture_module(hybrid_zoo.model(name), zoo.inputs(name))


def assert_is_one_graph(sharded, name):
    live = sharded._runner.live
    nodes = live.engine.graph.nodes
    assert {node.kind for node in nodes} & SCANS.keys() == {"causal_conv", SCAN_OF[name]}
    assert live.variants.traces == 1 and not live.opaque and all(map(has_rule, nodes))


def run_steps(cases):
    """The batches are padded, and the second has another length."""
    for name, plan in cases:
        tolerance = 2e-4 if plan.workload.precision == "fp32" else 0.15
        sharded, plain = assert_step_matches(hybrid_zoo.model(name), plan, zoo.inputs(name), tolerance)
        longer = zoo.inputs(name, seq=20, seed=1)
        plain(**longer).loss.backward()
        shardplan.accumulate(sharded, longer)
        assert_gradients_match(sharded, plain, tolerance, name)
        assert_is_one_graph(sharded, name)


def test_hybrids_train_as_in_plain_pytorch():
    ways = {
        "shard=2": {"micro_batch": 1, "recompute": "full"},
        "tp=2,sp=1": {"recompute": "selective"},
        "pp=2": {"micro_batch": 2},
    }
    cases = [(name, *way) for name in ("mamba2", "jamba") for way in ways.items()]
    cases += [("kimi_linear", "tp=2", {}), ("qwen3_5", "ulysses=2", {"precision": "bf16-mixed"})]
    on_ranks(run_steps, 2, [(name, recipe_plan(graph(name), r, **FP32 | more)) for name, r, more in cases])


def run_packed(name, plan, by_rank):
    """The oracle takes each document alone, which needs no kernel."""
    plain = hybrid_zoo.model(name, use_cache=False)
    sharded, rank = shardplan.parallelize(copy.deepcopy(plain), plan), torch.distributed.get_rank()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    tokens = zoo.inputs(name)["input_ids"]
    for step in ([[5, 4, 3], [2, 10]], [[12], [3, 2, 2, 5]]):
        rows = [row.split(lengths) for row, lengths in zip(tokens, step[: 1 + by_rank], strict=False)]
        for document in (document[None] for row in rows for document in row):
            share = (document.numel() - 1) / sum(12 - len(row) for row in rows)
            (plain(input_ids=document, labels=document).loss * share).backward()
        batch = collate([{"input_ids": document} for document in rows[rank * by_rank]])
        shardplan.accumulate(sharded, sharded.shard_inputs(batch) if by_rank else batch)
        assert_gradients_match(sharded, plain, label=f"{name}, {step}")
    assert_is_one_graph(sharded, name)
    with pytest.raises(shardplan.InputError, match="pass use_cache=False"):
        sharded(**collate([{"input_ids": document} for document in rows[0]]), use_cache=True)
    if by_rank and name == "qwen3_5":
        with pytest.raises(shardplan.InputError, match="Pass seq_idx"):
            sharded.shard_inputs(batch | {"seq_idx": None})


def run_cached(name, plan):
    """A call that asks for a cache gets the states, and the next call starts from them."""
    plain, tokens = hybrid_zoo.model(name).eval(), zoo.inputs(name)["input_ids"]
    sharded, cache = shardplan.parallelize(copy.deepcopy(plain), plan), None
    with torch.no_grad():
        wanted = plain(input_ids=tokens).logits
        for span in (slice(0, 7), slice(7, 11), slice(11, 12)):
            result = sharded(input_ids=tokens[:, span], past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            torch.testing.assert_close(result.logits + 0, wanted[:, span], atol=1e-4, rtol=1e-4)
            assert span.start or any(
                node.attrs.get("output") for node in sharded._runner.live.engine.graph.nodes
            )


def run_packed_and_cached(plans):
    run_packed("qwen3_5", plans["one sample"], False)
    run_packed("qwen3_5", plans["qwen3_5"], True)
    run_packed("mamba2", plans["mamba2"], True)
    run_cached("qwen3_5", plans["one sample"])


def test_packed_documents_stay_apart_and_caches_carry_the_state():
    plans = {
        name: recipe_plan(graph(name), "shard=2", **FP32 | {"batch": 2}) for name in ("qwen3_5", "mamba2")
    }
    plans["one sample"] = recipe_plan(graph("qwen3_5"), "tp=2", **FP32 | {"batch": 1})
    on_ranks(run_packed_and_cached, 2, plans)


WIDE = {"hidden_size": 256, "vocab_size": 128}
SIZED = {
    "mamba2": WIDE | {"num_heads": 8, "head_dim": 64, "state_size": 32, "n_groups": 2, "chunk_size": 64},
    "qwen3_5": WIDE | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


@cache
def sized(name):
    return capture_config(hybrid_zoo.config(name, **SIZED[name]), name, 1024)


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize(("recipe", "moves"), [("tp=2", set()), ("cp=2", {"all_to_all"})])
def test_a_mixer_is_split_by_heads(name, recipe, moves):
    """As in Megatron, tensor parallelism moves no activation between the two projections."""
    plan = recipe_plan(sized(name), recipe, batch=2, seq=1024, recompute="none")
    routes = Reading(plan).routes()
    analysis = routes.analysis
    scans = [index for index in analysis.operators if analysis.rows[index].scan]
    mixers = {analysis.nodes[index].module for index in scans}
    inside = [i for i in analysis.operators if analysis.nodes[i].module.removesuffix(".norm") in mixers]
    edges = [(i, route) for i in inside for route in routes.into(i) if analysis.facts[route.source].is_inner]
    assert {step.kind for _, route in edges for step in (*route.forward, *route.backward)} == moves
    assert all(routes.sharding.strategy(index).uses in [("g",), ("h",)] for index in scans)
    assert not any(
        route.forward
        for i, route in edges
        if i in scans and route.slot == 0 and "conv" not in analysis.nodes[i].op
    )


@pytest.mark.parametrize(
    ("name", "recipe"), [("mamba2", "shard=2"), ("mamba2", "cp=2"), ("qwen3_5", "tp=2"), ("qwen3_5", "pp=2")]
)
def test_the_peak_is_the_dry_runs(name, recipe):
    report = dry_run(recipe_plan(sized(name), recipe, batch=4, seq=1024, micro_batch=2, recompute="none"))
    assert report["peak_bytes"] == pytest.approx(report["predicted_peak_bytes"], rel=0.03)
