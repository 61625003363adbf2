"""Validation shrinks a multimodal model's towers, and gives it batches as its processor would."""

import pytest
import torch
import transformers

import shardplan
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.huggingface.building import build_model
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.validation import scaling
from shardplan.validation.multimodal import media_batch, smaller_media
from shardplan.validation.rebuilding import small_config
from tests import multimodal_zoo as zoo
from tests.training.oracle import recipe_plan

INPUTS = tuple(Node(name, "input", (), (2, 2), "float32") for name in ("pixel_values", "input_features"))


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl", "llava_next", "gemma3", "voxtral"])
def test_a_full_size_config_shrinks_to_a_model_that_runs_its_tower(model_type):
    config = small_config(transformers.CONFIG_MAPPING[model_type]().to_dict())
    with torch.device("meta"):
        assert build_model(config, torch.float32).num_parameters() < scaling.MOST_UNSHRINKABLE_PARAMETERS
    config["text_config"] |= {"intermediate_size": 8}
    model, graph = build_model(config, torch.float32), Graph(INPUTS, "pixel_values", model_type)
    media = smaller_media(model, graph)
    assert 0 < media.tokens < 100
    with torch.no_grad():
        assert model(**media_batch(model, graph, media, 2)).loss.isfinite()


def test_a_scaled_plan_agrees_with_transformers_model_on_images(monkeypatch):
    monkeypatch.setattr(scaling, "MOST_PARAMETERS", 1000)
    settings = zoo.CONFIGS["llava"] | {"vision_config": zoo.CLIP | {"image_size": 16}}
    plan = recipe_plan(capture_config(settings, "llava", 96), "shard=2", batch=4, precision="fp32")
    report = shardplan.validate(plan, steps=1)
    assert report["ok"], report
    assert "sequence 96 to 40" in report["ran"] and "LlavaForConditionalGeneration" in report["ran"]
