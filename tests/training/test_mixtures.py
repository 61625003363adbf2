"""What surrounds experts, on real ranks: the auxiliary loss, adapters, and checkpoints with a key for each expert."""

import copy
import itertools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardplan
from examples import own_experts
from shardplan import InputError
from shardplan.frontend.cache import cached_graph
from shardplan.frontend.huggingface.building import build_model
from shardplan.runtime.weights.expert_files import with_stacks
from shardplan.runtime.weights.weight_files import stored_tensors
from tests import zoo
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, assert_step_matches, recipe_plan

FP32 = {"precision": "fp32", "recompute": "none"}
BALANCED = {"output_router_logits": True}


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_any_slice_of_a_stack_is_read_from_the_experts_own_keys(name, tmp_path):
    model = zoo.model(name)
    model.save_pretrained(tmp_path)
    assert any(".experts.3." in key for key in stored_tensors(tmp_path))
    stored = with_stacks(model, stored_tensors(tmp_path))
    stacks = {key: weight.detach() for key, weight in model.named_parameters() if ".experts." in key}
    assert {key for key in stored if ".experts." in key} == stacks.keys()
    for key, whole in list(stacks.items())[:2]:
        for ranges in itertools.product(*([(0, n), (1, n - 1), (n // 2, n), (n, n)] for n in whole.shape)):
            part = stored[key].read(ranges, torch.float32, whole.device)
            assert torch.equal(part, whole[tuple(slice(*bounds) for bounds in ranges)])


def test_a_missing_or_odd_matrix_is_named(tmp_path):
    model, file = zoo.model("mixtral"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    tensors, key = load_file(file), "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    for odd, message in (
        ({key: tensors.pop(key)[1:]}, r"must be alike.*2\.w3"),
        ({}, "matrix of expert 2 for"),
    ):
        save_file(tensors | odd, other := tmp_path / f"{len(odd)}.safetensors")
        with pytest.raises(InputError, match=message):
            with_stacks(model, stored_tensors(other))


def in_two_passes(model, plan, inputs):
    """The cross-entropy is the whole batch's, and the auxiliary loss the mean of the passes'."""
    plain, sharded = copy.deepcopy(model), shardplan.parallelize(copy.deepcopy(model), plan, check=False)
    passes = [{key: value[rows] for key, value in inputs.items()} for rows in (slice(2), slice(2, 4))]
    expected = plain(**inputs, output_router_logits=False).loss
    expected += plain.router_aux_loss_coef * sum(plain(**each).aux_loss for each in passes) / 2
    expected.backward()
    torch.testing.assert_close(shardplan.accumulate(sharded, inputs), expected.detach())
    assert_gradients_match(sharded, plain)


def adapted(targets):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(zoo.model("mixtral"), config)


def run(folder, plans, own):
    model, inputs = zoo.model("mixtral", **BALANCED), zoo.inputs("mixtral")
    for plan in plans["balanced"]:
        assert_step_matches(model, plan, inputs)
    in_two_passes(model, plans["passes"], inputs)
    assert_step_matches(adapted(["q_proj", "v_proj"]), plans["lora"], inputs)
    assert_step_matches(own[0], plans["own"], own[1])
    for plan in plans["all-linear"]:
        assert_step_matches(adapted("all-linear"), plan, inputs)
    with torch.device("meta"):
        hollow = build_model(zoo.MIXTURES["mixtral"] | BALANCED, torch.float32)
    loaded = shardplan.parallelize(hollow, plans["balanced"][0], weights=folder / "given")
    shardplan.save_weights(folder / "written", loaded, file_size=50_000)


def test_a_mixture_trains_with_its_auxiliary_loss_or_adapters_and_keeps_its_checkpoints_form(tmp_path):
    model, inputs = zoo.model("mixtral", **BALANCED), zoo.inputs("mixtral")
    model.save_pretrained(tmp_path / "given")
    graph = cached_graph({"zoo": "mixtral", "balanced": True}, lambda: shardplan.capture(model, inputs))
    recipes = ["shard=2,ep=2", "cp=2", "tp=2,sp=1", "shard=2"]
    module, (tokens, labels) = own_experts.build()
    own = module, {"tokens": tokens, "labels": labels}
    all_linear = shardplan.capture(adapted("all-linear"), inputs)
    plans = {
        "own": recipe_plan(shardplan.capture(*own), "shard=2,ep=2", **FP32),
        "balanced": [recipe_plan(graph, recipe, **FP32) for recipe in recipes],
        "passes": recipe_plan(graph, "shard=2", micro_batch=1, **FP32),
        "lora": recipe_plan(zoo.graph("mixtral"), "shard=2", lora="r=2,targets=q_proj+v_proj", **FP32),
        "all-linear": [recipe_plan(all_linear, recipe, **FP32) for recipe in ("shard=2", "pp=2")],
    }
    on_ranks(run, 2, tmp_path, plans, own)
    assert stored_tensors(tmp_path / "written").keys() == stored_tensors(tmp_path / "given").keys()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "written")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
