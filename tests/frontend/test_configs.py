"""A config is planned as the model that it describes, or refused."""

import json
import math
import runpy

import pytest
import torch
import transformers

import shardplan
from shardplan import InputError
from shardplan.api import graph_of
from shardplan.frontend.huggingface import building as huggingface
from shardplan.frontend.huggingface.configs import clean_config
from shardplan.launchers.exporting import export
from tests import zoo
from tests.models import SHARED, llama_config

LLAMA, GPT2, MIXTRAL = llama_config(1, 64), zoo.CONFIGS["gpt2"], zoo.MIXTURES["mixtral"]
QWEN2 = LLAMA | {"model_type": "qwen2", "head_dim": 8}
HYBRID = zoo.GROUPED | {"head_dim": 8, "layers_block_type": ["mlp", "attention"]}


def warnings_of(config):
    return huggingface.check_config(clean_config(config))


@pytest.mark.parametrize(
    ("config", "right", "wrong"),
    [
        (LLAMA, "intermediate_size", "ffn_dim"),
        (LLAMA, "intermediate_size", "expanded"),
        (LLAMA, "num_key_value_heads", "n_kv_heads"),
        (LLAMA, "num_key_value_heads", "gqa"),
        (LLAMA, "num_hidden_layers", "num_layers"),
        (LLAMA, "num_hidden_layers", "depth"),
        (LLAMA, "hidden_size", "hiden_size"),
        (LLAMA, "hidden_size", "dim"),
        (LLAMA, "vocab_size", "n_words"),
        (QWEN2, "head_dim", "kv_channels"),
        (GPT2 | {"n_inner": 48}, "n_inner", "intermediate_size"),
        (GPT2, "n_positions", "n_ctx"),
        (GPT2, "n_positions", "block_size"),
        (LLAMA | {"tie_word_embeddings": True}, "tie_word_embeddings", "tie_embeddings"),
        (MIXTRAL | {"num_experts_per_tok": 1}, "num_experts_per_tok", "moe_top_k"),
        (MIXTRAL | {"num_experts_per_tok": 1}, "num_experts_per_tok", "top_k"),
        (zoo.MIXTURES["deepseek_v3"], "kv_lora_rank", "kv_rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
def test_a_size_under_another_name_never_falls_back_to_its_default(config, right, wrong):
    with pytest.raises(InputError, match=f"no key '{wrong}'.* (Did you mean|sizes such as) '{right}'"):
        graph_of({wrong if key == right else key: value for key, value in config.items()})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPT2 | {"hidden_size": 64}, "one size twice: 'n_embd' says 32, and 'hidden_size' says 64"),
        (LLAMA | {"ffn_dim": 128}, "one size twice: 'ffn_dim' says 128, and 'intermediate_size' says 256"),
        (MIXTRAL | {"num_experts": 8}, "one size twice"),
        ({"model_type": "bloom", "n_layer": 1, "n_embed": 32, "hidden_size": 64}, "one size twice"),
        (HYBRID | {"model_type": "nemotron_h", "num_hidden_layers": 1}, "'layers_block_type' says 2"),
        (LLAMA | {"num_local_experts": 8}, "has no experts"),
        (GPT2 | {"num_key_value_heads": 1}, "has no grouped heads"),
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 1, "ffn_dim": 64}},
            "text_config has no key 'ffn_dim'",
        ),
        ({"model_type": "gemma3", "num_hidden_layers": 1}, "Did you mean 'text_config.num_hidden_layers'"),
        (LLAMA | {"auto_map": {"AutoModelForCausalLM": "mine.Wider"}}, "code of its own, mine.Wider"),
        (LLAMA | {"quantization_config": {"quant_method": "bitsandbytes"}}, r"quantization_config \(bitsand"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "packed weights"),
        (LLAMA | {"notes": json.loads("[" * 500 + "]" * 500)}, "nests too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_of_two_minds_or_for_another_model_is_refused(config, cause):
    with pytest.raises(InputError, match=cause):
        graph_of(config)


def test_numbers_that_change_nothing_are_let_be():
    older = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    assert warnings_of(older | {"max_sequence_length": 2048, "image_token_id": 7, "tp_size": 8}) == []
    assert warnings_of(LLAMA | {"ffn_dim": 256, "quantization_config": None, "trained_epochs": 3}) == []
    assert warnings_of(GPT2 | {"n_ctx": 32, "hidden_size": 32}) == []


def test_whole_numbers_may_have_a_point():
    config = zoo.MIXTURES["deepseek_v3"]
    pointed = {key: float(value) if isinstance(value, int) else value for key, value in config.items()}
    assert huggingface.read_config(clean_config(pointed)) == huggingface.read_config(config)


def test_what_is_assumed_is_said():
    assert "n_embd = 768" in warnings_of({"model_type": "gpt2", "n_layer": 1})[0]
    assert "dequantize" in warnings_of(LLAMA | {"quantization_config": {"quant_method": "fp8"}})[0]
    assert "was not run" in warnings_of(LLAMA | {"auto_map": {"AutoModel": "modeling_llama.LlamaModel"}})[0]


@pytest.mark.parametrize(
    "name",
    [
        "resnet",
        "convnext",
        "segformer",
        "gpt2",
        "t5",
        "bart",
        "whisper",
        "vit",
        "falcon",
        "opt",
        "bloom",
        "gemma3",
        "deepseek_v3",
        "nemotron_h",
        "zamba2",
    ],
)
def test_a_config_that_transformers_wrote_is_read_back_whole(name):
    written = transformers.CONFIG_MAPPING[name]().to_json_string()
    assert warnings_of(json.loads(written)) == []
    assert huggingface.read_config(clean_config(json.loads(written))).to_json_string() == written


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published configs in ../shared")
def test_published_configs_are_accepted():
    configs = [json.loads(file.read_text()) for file in (SHARED / "model-configs").glob("*.json")]
    known = [config for config in configs if config["model_type"] in transformers.CONFIG_MAPPING]
    assert len(known) > 20
    assert not any("leaves sizes out" in warning for config in known for warning in warnings_of(config))


def test_a_model_type_that_transformers_renames_is_followed(tmp_path):
    config = LLAMA | {
        "model_type": "mistral",
        "sliding_window": 4,
        "layer_types": ["full_attention"],
        "head_dim": 4,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path)
    )
    assert type(huggingface.build_model(config, torch.float32)) is type(expected)


def test_an_infinity_survives_from_the_config_to_a_saved_plan_and_its_script(tmp_path):
    written = transformers.NemotronHConfig(**HYBRID)
    written.save_pretrained(tmp_path)
    bare = json.loads(json.dumps(written.to_diff_dict()))
    assert clean_config(bare) == clean_config(json.loads((tmp_path / "config.json").read_text()))
    shardplan.estimate(tmp_path, "h100:2", recipe="shard=2", batch=2, seq=16).save(tmp_path / "plan.json")
    plan = shardplan.Plan.load(tmp_path / "plan.json")
    validated = huggingface.build_model(plan.graph["origin"]["config"], torch.float32).config
    (tmp_path / "train.py").write_text(export(plan, "torch").files["train.py"])
    _, exported = runpy.run_path(str(tmp_path / "train.py"))["hugging_face_class"](None)
    assert list(validated.time_step_limit) == list(exported.time_step_limit) == [0, math.inf]
