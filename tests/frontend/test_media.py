"""Batches for vision- and audio-language configs. The oracle is the model: it checks its placeholders when it runs."""

import random

import pytest
import torch
import transformers

from shardplan.errors import InputError
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.huggingface.building import build_model, check_config, example_inputs, fitted_media
from shardplan.frontend.huggingface.configs import clean_config
from shardplan.frontend.huggingface.media.sample_media import sample_media
from shardplan.frontend.recording import discovery
from shardplan.sharding.sample import Sample
from tests import multimodal_zoo as zoo

QWEN = zoo.CONFIGS["qwen2_5_vl"]
FLAT_QWEN = {key: value for key, value in QWEN.items() if key != "text_config"} | zoo.MROPE
"""As Qwen publishes it, with the language model's sizes at the top."""
del FLAT_QWEN["head_dim"]
LLAVA = zoo.CONFIGS["llava"]


def weightless(settings):
    with torch.device("meta"):
        return build_model(settings, torch.bfloat16)


def without(settings, key):
    return {name: value for name, value in settings.items() if name != key}


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_the_model_trains_its_tower_on_any_made_up_sample(name):
    rng = random.Random(name)
    size = None if name in ("llava", "gemma3") else (rng.randint(3, 20), rng.randint(3, 20))
    sample = Sample(images=rng.randint(2, 3), image_size=size, audio_seconds=rng.uniform(0.3, 0.6))
    model, batch = zoo.model_and_batch(name, 3, 320, sample)
    model(**batch).loss.backward()
    first = next(module for module in model.modules() if isinstance(module, torch.nn.modules.conv._ConvNd))
    assert first.weight.grad.any()
    assert (
        int((batch["input_ids"] == 98).sum())
        == 3 * sample_media(weightless(zoo.CONFIGS[name]), sample).tokens
    )
    assert (batch["labels"] != 98).all()


@pytest.mark.parametrize(
    ("model_type", "sample", "used", "tokens"),
    [
        ("llava", Sample(images=2), {"images": 2, "image_size": [336, 336]}, 2 * 576),
        ("llava_next", Sample(image_size=(672, 672)), {"images": 1, "image_size": [672, 672]}, 2928),
        ("qwen2_vl", Sample(image_size=(100, 300)), {"images": 1, "image_size": [112, 308]}, 4 * 11),
        ("qwen3_vl", Sample(images=0), {"images": 0}, 0),
        ("qwen2_audio", Sample(), {"audio_seconds": 30}, 750),
        ("qwen2_audio", Sample(audio_seconds=10), {"audio_seconds": 10}, 250),
        ("voxtral", Sample(audio_seconds=31), {"audio_seconds": 31}, 2 * 375),
        ("llama", Sample(), {}, 0),
    ],
)
def test_full_size_towers_give_the_tokens_that_their_makers_state(model_type, sample, used, tokens):
    media = sample_media(weightless({"model_type": model_type}), sample)
    assert (media.used, media.tokens) == (used, tokens)


def test_what_a_model_cannot_take_is_refused_with_the_cause():
    model = weightless(LLAVA)
    with pytest.raises(InputError, match="takes images of 8x8 pixels only, not 16x8"):
        sample_media(model, Sample(image_size=(16, 8)))
    with pytest.raises(InputError, match=r"takes 32 tokens .* Use --seq 38 or more"):
        example_inputs(model, 2, 37, sample_media(model, Sample(images=2)))
    with pytest.raises(InputError, match="67,108,864 patches, and the limit is"):
        sample_media(weightless(QWEN), Sample(image_size=(16384, 16384)))
    odd = {"model_type": "idefics3", "text_config": zoo.TEXT, "vision_config": zoo.VIT | {"image_size": 6}}
    with pytest.raises(InputError, match=r"(?s)cannot run on image input.*--images 0.*scale_factor"):
        sample_media(weightless(odd), Sample())


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (QWEN | {"vision_config": QWEN["vision_config"] | {"out_hidden_size": 20}}, "takes 32 features"),
        (zoo.CONFIGS["gemma3"] | {"mm_tokens_per_image": 64}, "mm_tokens_per_image = 16"),
        (
            {
                "model_type": "llama4",
                "text_config": zoo.TEXT | {"intermediate_size_mlp": 52, "num_local_experts": 2},
                "vision_config": zoo.VIT | {"projector_input_dim": 8, "projector_output_dim": 8},
                "image_token_index": 98,
                "boi_token_index": 97,
                "eoi_token_index": 96,
            },
            "fc1' takes 28 features",
        ),
    ],
)
def test_a_tower_that_does_not_fit_runs_with_the_same_parameters_and_a_warning(settings, warning):
    model = build_model(settings, torch.float32)
    media, warnings = fitted_media(model, settings, Sample(image_size=(8, 8)))
    assert len(warnings) == 1 and warning in warnings[0]
    assert model(**example_inputs(model, 2, 32, media)).loss.isfinite()
    stock = type(model)(transformers.AutoConfig.for_model(**settings))
    assert model.num_parameters() == stock.num_parameters()


def test_a_tower_that_gets_no_input_is_named():
    settings = {"model_type": "evolla", "num_hidden_layers": 8}
    (warning,) = fitted_media(weightless(settings), settings, Sample())[1]
    assert "protein_encoder_config gets no input" in warning


def test_a_config_that_names_the_language_model_builds_that_alone():
    assert type(weightless({"model_type": "qwen3_5"})).__name__ == "Qwen3_5ForConditionalGeneration"
    alone = weightless({"model_type": "qwen3_5", "architectures": ["Qwen3_5ForCausalLM"]})
    assert type(alone).__name__ == "Qwen3_5ForCausalLM" and not sample_media(alone, Sample()).used


def test_a_model_that_also_speaks_is_planned_as_its_thinker():
    settings = transformers.Qwen2_5OmniConfig().to_dict()
    assert type(weightless(settings)).__name__ == "Qwen2_5OmniThinkerForConditionalGeneration"
    assert "Only the model's thinker has a loss" in check_config(settings)[0]


def test_older_spellings_in_published_configs_are_accepted():
    vision = QWEN["vision_config"] | {"in_chans": 3, "spatial_patch_size": 2}
    assert check_config(FLAT_QWEN | {"vision_config": vision, "vocab_size": 152064}) == []
    assert check_config(LLAVA | {"vocab_size": 99, "vision_config": zoo.CLIP | {"vocab_size": 32000}}) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (without(FLAT_QWEN, "intermediate_size") | {"ffn_dim": 64}, "mean 'text_config.intermediate_size'"),
        (QWEN | {"vision_config": QWEN["vision_config"] | {"in_chans": 1}}, "no key 'in_chans'"),
        (LLAVA | {"vision_config": without(zoo.CLIP, "num_hidden_layers") | {"depth": 2}}, "no key 'depth'"),
        (LLAVA | {"text_config": {}, "hidden_size": 64}, "mean 'text_config.hidden_size'"),
        (without(LLAVA, "vision_config") | {"vision_confg": zoo.CLIP}, "no section 'vision_confg'"),
        (QWEN | {"vision_config": {"depth": 100_000}}, "the limit is 1,024 layers"),
        (LLAVA | {"text_config": zoo.TEXT | {"num_key_value_heads": 3}}, "must be a multiple"),
    ],
)
def test_a_nested_size_that_would_be_lost_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_config(clean_config(settings))


def test_a_tower_without_slots_is_captured_from_its_tape(monkeypatch):
    """The model's own export would trace every layer, which takes minutes at full size."""
    monkeypatch.setattr(discovery, "slotted", lambda *given: None)
    monkeypatch.setattr(discovery, "capture_module", lambda *given: pytest.fail("it was exported"))
    graph = capture_config(zoo.CONFIGS["gemma3"], "gemma3", 32)
    assert graph.symbols == {"batch": 2, "seq": 32}
    assert graph.parameter_count == weightless(zoo.CONFIGS["gemma3"]).num_parameters()
