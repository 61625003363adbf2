"""Each preset is its published config, as transformers reads the two."""

import json

import pytest
import torch
import transformers

from shardplan.frontend.huggingface.building import build_model, check_config
from shardplan.frontend.huggingface.configs import is_diffusers, model_presets, preset_config
from tests.models import SHARED

PUBLISHED = {
    "llama3-8b": ("llama-3-8b", {"pad_token_id": None}),  # the copy is a vendor's, who added it
    "llama3-70b": ("llama-3-70b", {}),
    "llama3-405b": ("llama-3.1-405b", {}),
    "mistral-7b": ("mistral-7b-instruct-v0.3", {}),
    # The preset is the base model, which differs from the instruction-tuned one in these.
    "qwen2.5-7b": ("qwen2.5-7b-instruct", {"max_position_embeddings": 131072, "eos_token_id": 151643}),
    "qwen3-8b": ("qwen3-8b", {}),
    "gemma2-9b": ("gemma-2-9b", {}),
    "mixtral-8x7b": ("mixtral-8x7b", {}),
    "qwen3-30b-a3b": ("qwen3-30b-a3b", {}),
    "deepseek-v3": ("deepseek-v3", {}),
    "deepseek-v4-flash": ("deepseek-v4-flash", {}),
    "gpt-oss-20b": ("gpt-oss-20b", {}),
    "gpt-oss-120b": ("gpt-oss-120b", {}),
    "nemotron3-nano": ("nemotron-3-nano", {}),
}
COUNTS = {"qwen3-vl-8b": 8_767_123_696, "qwen2-audio-7b": 8_397_094_912, "qwen3.5-35b-a3b": 35_107_181_936}
"""Of the makers' weights, as the Hub shows them; Qwen3.5's without its multi-token prediction layer."""


def read(settings):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published configs in ../shared")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_equals_its_published_config(name):
    file, changes = PUBLISHED[name]
    published = json.loads((SHARED / "model-configs" / f"{file}.json").read_text()) | changes
    ours, theirs = read(preset_config(name)[1]).to_dict(), read(published | {"architectures": None}).to_dict()
    assert ours == {key: theirs[key] for key in ours} | {"_name_or_path": ""}


@pytest.mark.parametrize(
    "name", [name for name in model_presets() if not is_diffusers(preset_config(name)[1])]
)
def test_a_preset_passes_the_checks_of_a_config(name):
    assert check_config(preset_config(name)[1]) == []


def test_the_presets_hold_what_transformers_defaults_get_wrong():
    qwen2, qwen3, deepseek = (read(preset_config(n)[1]) for n in ("qwen2.5-7b", "qwen3-8b", "deepseek-v3"))
    assert (qwen2.max_position_embeddings, qwen3.max_window_layers) == (131072, 36)
    rope = deepseek.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["mscale_all_dim"]) == ("yarn", 40, 1)
    assert deepseek.max_position_embeddings == 40 * rope["original_max_position_embeddings"] == 163840


@pytest.mark.parametrize("name", COUNTS)
def test_a_preset_with_a_tower_has_its_published_parameter_count(name):
    with torch.device("meta"):
        assert build_model(preset_config(name)[1], torch.bfloat16).num_parameters() == COUNTS[name]
