"""What the launchers need in order to start as priced. tests/optional/ asks the launchers themselves."""

import ast
import json

import pytest

import shardplan
from tests.launchers.jobs import planned


def megatron_flags(recipe, family="llama"):
    lines = shardplan.export(planned(recipe, family), "megatron").config.splitlines()
    return dict(line.partition(" ")[::2] for line in lines)


@pytest.mark.parametrize("zero", [2, 3])
def test_megatrons_fsdp_has_float32_gradients_and_starts_on_the_meta_device(zero):
    flags = megatron_flags(f"shard=4,zero={zero}")
    assert flags["--megatron-fsdp-main-grads-dtype"] == "fp32" and "--init-model-with-meta-device" in flags


def test_megatron_builds_whole_what_it_would_not_initialise_from_the_meta_device():
    assert "--init-model-with-meta-device" not in megatron_flags("shard=4,zero=1")
    assert "--init-model-with-meta-device" not in megatron_flags("shard=4", "gpt2")


def test_megatron_is_refused_where_it_would_train_another_model():
    with pytest.raises(shardplan.InputError, match="adds a norm"):
        megatron_flags("shard=4", "deepseek_yarn")
    sizes = {"model_type": "gpt2", "n_embd": 8192, "n_head": 64, "n_layer": 32}
    plan = shardplan.estimate(sizes, "h100:8", recipe="shard=8", batch=8, seq=128, recompute="none")
    with pytest.raises(shardplan.InputError, match="learned positions"):
        shardplan.export(plan, "megatron")


@pytest.mark.parametrize(("recipe", "rows"), [("replicate=4", "104"), ("tp=4", "128")])
def test_megatron_makes_no_mask_and_takes_the_vocabulary_from_the_plan(recipe, rows):
    flags = megatron_flags(recipe)
    assert "--no-create-attention-mask-in-dataloader" in flags and flags["--padded-vocab-size"] == rows


def test_torchtitan_caps_no_documents_deletes_no_save_and_splits_its_vocabulary_evenly():
    config = shardplan.export(planned("shard=2,tp=2"), "torchtitan").config
    given = {
        node.arg: ast.unparse(node.value)
        for node in ast.walk(ast.parse(config))
        if isinstance(node, ast.keyword)
    }
    assert "max_num_documents" not in given and given["disable_cuda_graphs"] == "True"
    assert (given["keep_latest_k"], given["global_vocab_size"]) == ("0", "102")


def test_deepspeed_under_tp_states_no_batch_that_trainer_would_refuse():
    assert "train_batch_size" not in json.loads(shardplan.export(planned("shard=2,tp=2"), "deepspeed").config)
