"""Tiny vision-language and audio-language configs, one for each form of input."""

import torch

from shardplan.frontend.huggingface.building import build_model, example_inputs
from shardplan.frontend.huggingface.media.sample_media import sample_media
from shardplan.sharding.sample import Sample

TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MROPE = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
VIT = {
    "hidden_size": 16,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
PATCHES = {"hidden_size": 16, "intermediate_size": 28, "depth": 2, "num_heads": 2, "patch_size": 2}
QWEN = {"image_token_id": 98, "video_token_id": 97, "vision_start_token_id": 96, "vision_end_token_id": 95}
WHISPER = {"d_model": 16, "encoder_ffn_dim": 28, "encoder_layers": 2, "encoder_attention_heads": 2}
LLAVA = {"text_config": TEXT | {"model_type": "llama"}, "image_token_index": 98}
CLIP = VIT | {"model_type": "clip_vision_model"}
CONFIGS = {
    "llava": LLAVA | {"vision_config": CLIP, "vision_feature_layer": -1},
    "llava_next": LLAVA | {"vision_config": CLIP, "image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]},
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VIT | {"model_type": "pixtral", "image_size": 16, "head_dim": 8},
        "image_token_index": 98,
    },
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": VIT,
        "mm_tokens_per_image": 4,
        "image_token_index": 98,
        "boi_token_index": 97,
        "eoi_token_index": 96,
    },
    "qwen2_5_vl": QWEN
    | {
        "text_config": MROPE,
        "vision_config": PATCHES | {"out_hidden_size": 32, "window_size": 8, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": QWEN
    | {
        "text_config": MROPE,
        "vision_config": PATCHES
        | {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    },
    "qwen2_audio": {
        "text_config": TEXT | {"model_type": "qwen2"},
        "audio_config": WHISPER | {"num_mel_bins": 6, "max_source_positions": 12},
        "audio_token_index": 98,
    },
    "voxtral": {
        "text_config": TEXT | {"model_type": "llama"},
        "audio_config": {k: v for k, v in VIT.items() if k not in ("image_size", "patch_size")}
        | {"intermediate_size": 64, "num_mel_bins": 6, "max_source_positions": 12},
        "audio_token_id": 98,
    },
}
CONFIGS = {name: settings | {"model_type": name} for name, settings in CONFIGS.items()}
SAMPLES = dict.fromkeys(CONFIGS, Sample()) | {
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "mistral3"), Sample(image_size=(8, 12))),
    **dict.fromkeys(("qwen2_audio", "voxtral"), Sample(audio_seconds=0.24)),
}
"""For each config, a sample that fits in 64 tokens."""


def model_and_batch(name, batch=4, seq=64, sample=None):
    """A model with random biases and norms, and a batch that it can run."""
    torch.manual_seed(0)
    model = build_model(CONFIGS[name], torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model, example_inputs(model, batch, seq, sample_media(model, sample or SAMPLES[name]))
