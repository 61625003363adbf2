"""Finds, for a class of transformers, a tiny config with which plain PyTorch can take a step."""

import re
from dataclasses import dataclass

import torch
import transformers

from benchmarks.families import image_text_sizes as towers
from shardplan.frontend.huggingface.building import build_model, example_inputs
from shardplan.frontend.huggingface.configs import strict_json
from shardplan.frontend.huggingface.media.images import VisionTower
from shardplan.frontend.huggingface.media.sample_media import SPECIAL_TOKEN, sample_media
from shardplan.frontend.noise import FixedNoise
from shardplan.sharding.sample import Sample

BATCH, SEQ, VOCAB, MOST_PARAMETERS = 4, 8, 96, 30_000_000
SIZES = {
    r"(text_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab": VOCAB,
    r"hidden_size|n_embd|d_model|emb_dim|d_embed|word_embed_proj_dim|embedding_(size|dim)|attention_hidden_size"
    r"|lru_width|hidden_size_global|(in|out)put_embedding_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_ff|dff|d_inner|dim_ff": 48,
    r"(num_)?(hidden_|decoder_|encoder_)?layers|n_layers?|num_blocks": 2,
    r"(num_|decoder_|encoder_|num_decoder_|num_encoder_)attention_heads|n_heads?|num_heads|mamba_n(um)?_heads": 4,
    r"num_key_value_heads|num_kv_heads|linear_num_(key|value)_heads": 4,
    r"head_dim|d_head|qk_(rope|nope)_head_dim|v_head_dim|linear_(key|value)_head_dim|kv_channels|global_head_dim": 8,
    r"rotary_dim|.*(state_size|d_state)|.*chunk_size|(moe_)?(num|n)_(local_|routed_)?experts|time_step_rank": 4,
    r"mamba_(d_head|head_dim)|(q|kv)_lora_rank|hidden_size_per_layer_input": 16,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group|(mamba_)?n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len|context_length": 64,
    r"sliding_window|.*token_id": None,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
SIZES_IF_NONE = r"num_experts_per_tok|n_routed_experts|n_group|topk_group"
BY_LAYER = (
    r"layer_types|block_type|per_layer|layers_block|no_rope_layers|_limits|intermediate_size|sparsity_pattern"
)
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "attn_layer_indices": [1]}
RETRIES = (
    {},
    {"head_dim": 16, "num_heads": 4},
    {"head_dim": 8, "pad_token_id": 0, "n_shared_experts": 1},
    {"use_cache": False} | MAMBA,
    {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3},
    {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
)
"""What some families need beyond SIZES. Each is tried in turn."""
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
OWN_SETTINGS = {
    "bailing_hybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "expert_swiglu_limit_list": None,
        "share_expert_swiglu_limit_list": None,
        "num_expert_group": 1,
        "use_cache": False,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
        "index_num_heads": 1,
        "head_dim": 16,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"qk_head_dim": 16, "zero_expert_num": 2},
    "marian": {"decoder_vocab_size": VOCAB, "is_encoder_decoder": False},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [2, 4], "attn_layers": ["local", "lsh"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "mamba_headdim": 8,
        "hybrid_layer_ids": [1],
    },
}


@dataclass(frozen=True)
class Tiny:
    settings: dict
    sample: Sample

    def build(self):
        """The model and a batch, the same in every process."""
        torch.manual_seed(0)
        model = build_model(self.settings, torch.float32)
        media = sample_media(model, self.sample)
        if media.attachments:
            return model, example_inputs(model, BATCH, media.least_seq + SEQ, media)
        tokens = torch.randint(3, VOCAB, (BATCH, SEQ), generator=torch.Generator().manual_seed(0))
        return model, {"input_ids": tokens, "labels": tokens.clone()}


def shrunk(settings, more_sizes):
    small = {}
    for key, value in settings.items():
        sizes = [size for pattern, size in (more_sizes | SIZES).items() if re.fullmatch(pattern, str(key))]
        if key == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = shrunk(value, more_sizes)
        elif sizes and isinstance(sizes[0], list):
            value = sizes[0] if value and isinstance(value, list | tuple) else value
        elif sizes and type(value) is int:
            value = min(value, 5 if key == "sliding_window" else 1 if sizes[0] is None else sizes[0])
        elif value is None and re.fullmatch(SIZES_IF_NONE, str(key)):
            value = sizes[0]
        elif value and isinstance(value, list) and re.search(BY_LAYER, key):
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            value = [sizes[0]] * 2 if sizes and sizes[0] else value
        elif sizes and key in ("image_size", "patch_size") and value:
            value = [sizes[0]] * len(value)
        small[key] = value
    return small


def with_special_tokens(small, large, tokens):
    """Gives the tokens that mark images and audio ids of their own, at the end of the small vocabulary."""
    for key, value in large.items():
        if isinstance(value, dict) and key in small:
            with_special_tokens(small[key], value, tokens)
        elif SPECIAL_TOKEN.fullmatch(str(key)) and not re.match("bos|eos|pad|decoder", key):
            if type(value) is int:
                small[key] = tokens.setdefault(value, VOCAB - 3 - len(tokens))
            elif value:
                small[key] = [tokens.setdefault(each, VOCAB - 3 - len(tokens)) for each in value]


def merged(settings, changes):
    return settings | {
        key: merged(settings[key], value) if key.endswith("config") and settings.get(key) and value else value
        for key, value in changes.items()
    }


def without_derived(settings):
    return {
        key: without_derived(value) if key == "text_config" else value
        for key, value in settings.items()
        if value is not None and not isinstance(value, list)
    }


def attempts(name):
    kind = getattr(transformers, name).config_class
    own = {"model_type": kind.model_type, "architectures": [name]}
    large = strict_json(kind(**towers.STATED.get(kind.model_type, {})).to_dict())
    if not towers.has_tower(name):
        settings = shrunk(large, {}) | OWN_SETTINGS.get(kind.model_type, {}) | own | {"is_decoder": True}
        return [base | more for more in RETRIES for base in (settings, without_derived(settings))]
    settings = shrunk(large, towers.SIZES)
    with_special_tokens(settings, large, {})
    settings = merged(settings, towers.OWN_SETTINGS.get(kind.model_type, {})) | own
    return [merged(settings, more) for more in towers.RETRIES if more.keys() <= settings.keys()]


def tiny(name):
    """Raises the first attempt's error if none gives a finite loss."""
    errors = []
    for settings in attempts(name):
        try:
            with torch.device("meta"):
                model = build_model(settings, torch.float32)
            if model.num_parameters() > MOST_PARAMETERS:
                raise ValueError(f"{model.num_parameters():,} parameters are left")
            size = None if VisionTower(model).own_size else towers.IMAGE_SIZE
            seconds = 0 if settings["model_type"] in towers.WITHOUT_AUDIO else towers.AUDIO_SECONDS
            found = Tiny(settings, Sample(image_size=size, audio_seconds=seconds))
            model, inputs = found.build()
            with FixedNoise():
                (loss := model(**inputs).loss).backward()
            if not loss.isfinite():
                raise ValueError("the loss is not finite")
            return found
        except Exception as error:
            errors.append(error)
    raise errors[0]
