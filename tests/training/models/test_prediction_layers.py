"""Multi-token prediction: counted for Megatron, stated otherwise, and no hindrance to the live model."""

import math
from dataclasses import replace

import pytest
import torch
from transformers.modeling_layers import MtpModel

import shardplan
from shardplan import InputError
from shardplan.cluster import load_cluster
from shardplan.frontend.huggingface.building import build_model
from shardplan.graph.prediction_layers import missing_layers, with_prediction_layers
from shardplan.runtime.module.agreement import mismatch
from shardplan.validation.full_size import dry_run
from tests import zoo
from tests.launchers.jobs import BATCH, CONFIGS, SEQ, graph, planned
from tests.launchers.test_stages_and_experts import flags
from tests.ranks import on_ranks
from tests.training.oracle import assert_step_matches

SIZES = CONFIGS["deepseek_v3"]


def both(recipe, **options):
    return (planned(recipe, "deepseek_v3", "h100:2", launcher=name, **options) for name in (None, "megatron"))


def test_they_are_counted_for_megatron_and_stated_otherwise():
    with torch.device("meta"):
        model = build_model(SIZES, torch.float32)
        size = sum(weight.numel() for weight in MtpModel(model, 1).layers.parameters())
    own, theirs = both("pp=2")
    names = dict(model.named_parameters()).keys()
    assert own.parameters.keys() == names == theirs.parameters.keys() and not own.prediction_parameters
    assert theirs.workload.parameter_count == own.workload.parameter_count + size
    assert any(
        f"about {size:,} parameters, which transformers' class does not" in each for each in own.warnings
    )
    added = shardplan.Plan.from_dict(theirs.to_dict()).prediction_parameters
    assert {tuple(each.stages) for each in added.values()} == {(1,)}
    assert theirs.parameters["model.embed_tokens.weight"].stages == [0, 1]

    chosen, hidden = SIZES["num_experts_per_tok"] / SIZES["n_routed_experts"], SIZES["hidden_size"]
    shapes = (each.shape for each in added.values() if len(each.shape) > 1)
    active = sum(math.prod(shape) * (chosen if len(shape) == 3 else 1) for shape in shapes)
    head = SIZES["qk_nope_head_dim"] + SIZES["qk_rope_head_dim"] + SIZES["v_head_dim"]
    a_token = active + SIZES["vocab_size"] * hidden + SEQ * SIZES["num_attention_heads"] * head
    peak = load_cluster("h100:2").peak_flops("bfloat16")
    before, after = (plan.mfu * plan.step_seconds * peak for plan in (own, theirs))
    assert after - before == pytest.approx(6 * a_token * BATCH * SEQ)

    assert "mtp-num-layers" not in flags(own) and "only if the plan" in str(
        shardplan.export(own, "megatron").notes
    )
    assert flags(theirs)["mtp-num-layers"] == "1"
    assert flags(theirs)["pipeline-model-parallel-layout"] == "Et*2|mL"
    with pytest.raises(InputError, match="builds no multi-token prediction"):
        shardplan.export(theirs, "torch")


def test_the_option_overrules_the_launcher():
    own, theirs = both("pp=2")
    counted, _ = both("pp=2", mtp=True)
    assert counted.workload.parameter_count == theirs.workload.parameter_count
    assert counted.step_seconds > own.step_seconds
    _, without = both("pp=2", mtp=False)
    assert "mtp-num-layers" not in flags(without) and not any("multi-token" in w for w in without.warnings)
    with pytest.raises(InputError, match="has none such"):
        planned("pp=2", "llama", "h100:2", mtp=True)
    with pytest.raises(InputError, match="neither --inference"):
        planned("shard=2", "deepseek_v3", "h100:2", mtp=True, inference=True)


def test_megatron_never_gets_them_on_its_first_stage():
    _, plan = both("pp=2", interleave=2)
    assert plan.pipeline.cuts == [1, 2, 3]
    with pytest.raises(InputError, match="first stage cannot hold multi-token"):
        shardplan.export(plan, "megatron")


def test_the_config_says_how_many_and_of_which_kind_and_none_is_added_twice():
    def configured(**keys):
        return replace(graph("llama-7"), origin={"config": keys})

    assert not missing_layers(configured(num_nextn_predict_layers=0))
    twice = with_prediction_layers(configured(text_config={"mtp_num_hidden_layers": 2}))
    assert sum(node.kind == "cross_entropy_loss" for node in twice.nodes) == 3
    assert with_prediction_layers(twice) is twice
    hybrid = configured(num_mtp_layers=1, layers_block_type="ababacc", mtp_layers_block_type="ba")
    assert missing_layers(hybrid) == [["model.layers.3", "model.layers.4"]]


def run(plan):
    assert_step_matches(zoo.model("deepseek_v3"), plan, zoo.inputs("deepseek_v3"))


def test_a_plan_that_counts_them_trains_the_model_that_lacks_them():
    options = {"batch": 4, "micro_batch": 1, "precision": "fp32", "recompute": "none", "interleave": 3}
    plan = shardplan.estimate(
        zoo.graph("deepseek_v3"), "cpu:2", recipe="pp=2", launcher="megatron", **options
    )
    assert plan.pipeline.cuts == [0, 1, 2, 3, 4]  # so without them, a chunk only passes its input on
    on_ranks(run, 2, plan)


def test_validation_takes_the_model_that_lacks_them_and_finds_the_planned_peak():
    plan = planned("pp=2", "deepseek_v3", "h100:2", mtp=True, seq=256)
    assert mismatch(build_model(SIZES, torch.float32), shardplan.Graph.from_dict(plan.graph)) is None
    assert dry_run(plan)["peak_bytes"] == pytest.approx(plan.memory.peak_bytes, rel=0.03)
