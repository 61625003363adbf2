"""What makes an image-text model tiny, beyond the sizes of its language model."""

import inspect

import transformers

IMAGE_SIZE, AUDIO_SECONDS = (16, 32), 0.32
SIZES = {
    r"(out|text|decoder|encoder|vision|image_text|projector|projection|merged|moe|downsample|subpatch)_hidden_size"
    r"|(image_token_)?embed_dim|(projection|output|projector_(in|out)put|projection_hidden|adapter_(in|out))_dim"
    r"|output_channels|pooler_output_size|adapter_input_size|post_conv_\w+_channels|ple_embed_dim": 32,
    r"(ext_pw|depthwise_separable)_out_channel|nemo_conv_channels": 32,
    r"mlp_dim|share_expert_dim": 48,
    r"image_size|max_image_size|crop_size|window_size": 16,
    r"patch_size": 4,
    r"depth|resampler_depth|conf_num_hidden_layers|decoder_num_layers|num_global_layers": 2,
    r"num_position_embeddings|num_patches|num_image_tokens|n_window|max_source_positions": 16,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_(n|num)_latents|pos_emb_(height|width)": 4,
    r"swa_num_(attention|key_value)_heads": 4,
    r"(swa|linear|resampler)_head_dim|index(er)?_head_dim|hc_lowrank": 8,
    r"qk_head_dim": 16,
    r"unpadded_vocab_size": 96,
    r"ngram_vocab_size_base": 200,
    r"deepstack_visual_indexes|intermediate_layers_indices": [0],
    r"fullatt_block_indexes|global_attn_indexes|cross_attention_layers|moe_layers|full_attn_idxs": [1],
    r"vision_feature_layer": [-1, -2],
    r"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]],
    r"mrope_section": [2, 1, 1],
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
RETRIES = (
    {},
    {"text_config": {"rope_parameters": ROPE}},
    {"text_config": {"num_key_value_heads": 4, "head_dim": 8, "pad_token_id": 0}},
)
"""What some families need beyond SIZES. Each is tried in turn."""
STATED = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        "pad_token_id": 0,
    },
}
"""What a config's class must be given, as it has no default for it."""
VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 32}
SAM = {"sam_config": {"image_size": 32, "window_size": 4, "downsample_channels": [32, 32]}}
DEEPSEEK = {"mlp_layer_types": ["dense", "sparse"]}
MERGER = {"insert_layer_id": 0, "vision_config": {"insert_layer_id": 0}}
WITHOUT_AUDIO = ("apertus1p5",)
"""Its audio codec takes its paddings from buffers, so no count of its tokens can be had without weights."""
OWN_SETTINGS = {
    "apertus1p5": {
        "vision_config": VQ | {"codebook_size": 8},
        "audio_config": {"codebook_dim": 32, "codebook_size": 8, "num_filters": 4},
        "image_token_offset": 60,
        "audio_token_offset": 68,
    },
    "aria": {"projector_patch_to_query_dict": {"16": 4}, "max_value_projector_patch_to_query_dict": 4},
    "chameleon": {
        "vq_config": VQ | {"num_embeddings": 8},
        "code_token_ids": list(
            range(60, 68)
        ),  # or they would be among the labels, and it never predicts them
        "vocabulary_map": {"<image>": 93}
        | {f"IMGIMG{letter}Z": 60 + n for n, letter in enumerate("ABCDEFGH")},
    },
    "cohere_compass": {
        "text_config": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}}
    },
    "deepseek_ocr2": {"vision_config": SAM, "text_config": DEEPSEEK},
    "dots3_note": {
        "audio_config": {"conv_output_size": 512},
        "text_config": {"layer_types": ["indexed_attention"] * 2},
    },
    "emu3": {
        "vq_config": VQ | {"codebook_size": 8, "latent_channels": 4, "attn_resolutions": [1]},
        "vocabulary_map": {"<image>": 93, "<|extra_200|>": 92}
        | {f"<|visual token {n:06}|>": 60 + n for n in range(8)},
    },
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": ROPE | {"mrope_section": [1, 1, 2]}}},
    "florence2": {
        "vision_config": {"depths": [1, 1], "embed_dim": [16, 32], "num_heads": [2, 4], "num_groups": [2, 4]}
        | {
            "patch_size": [7, 3],
            "patch_stride": [4, 2],
            "patch_padding": [3, 1],
            "patch_prenorm": [False, True],
        }
        | {"window_size": 2}
    },
    "glm4v_moe": {"text_config": {"head_dim": 16, "rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1] * 4,
        "vision_config": {"hidden_size": 64},
    },
    "hunyuan_vl": {"text_config": {"head_dim": 8, "rope_parameters": ROPE | {"mrope_section": [1, 1, 1, 1]}}},
    "instructblipvideo": {"video_token_index": 93},
    "janus": {"vq_config": VQ | {"num_embeddings": 8}},
    "llama4": {"vision_config": {"intermediate_size": 128, "vision_output_dim": 32}},
    "minicpm_ocr": MERGER,
    "minicpmv4_6": MERGER,
    "minicpmv4_7": MERGER,
    "mistral_large4": {"text_config": {"kv_source_layers": [0, 1], "indexer_types": ["full", "full"]}},
    "mllama": {"vision_config": {"vision_output_dim": 64}},
    "molmo2": {"text_config": {"rope_scaling_layers": [0, 1]}},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {
        "out_hidden_size": 128,
        "audio_config": {"patch_sizes": [16, 20], "hidden_sizes": [16, 32], "depths": [1, 1]},
    },
    "nemotron_h_omni": {"text_config": {"layers_block_type": ["linear_attention", "full_attention"]}},
    "pix2struct": {"text_config": {"d_kv": 8}, "vision_config": {"d_kv": 8}},
    "qwen3_omni_moe_thinker": {"audio_config": {"n_window": 50}},
    "qwen4_exp": {
        "text_config": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
        | {"indexer_budget": 8, "indexer_compress_ratio": 2}
    },
    "step3p7": {"text_config": {"sliding_window": 5}},
    "unlimited_ocr": {"vision_config": SAM},
}


def has_tower(name):
    return any(
        "pixel" in key or "patches" in key
        for key in inspect.signature(getattr(transformers, name).forward).parameters
    )
