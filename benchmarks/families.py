"""Every causal language model class of transformers, built tiny, under a plan from its config beside plain PyTorch.

    python -m benchmarks.families [CLASS ...]

Each takes one step under `shard=2` on two gloo ranks, with every random draw fixed on both sides. It is `right` if
the loss and all gradients agree. The verdict fails if any is `wrong` or `crashed`.
"""

import copy
import re
import sys
import warnings
from collections import Counter

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardplan
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.huggingface.building import build_model
from shardplan.frontend.noise import FixedNoise
from shardplan.runtime import run_on_ranks
from shardplan.runtime.local_ranks import RankError
from tests.training.oracle import assert_gradients_match, recipe_plan

BATCH, SEQ, VOCAB, MOST_PARAMETERS, TIMEOUT = 4, 8, 96, 30_000_000, 240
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


def shrunk(settings):
    small = {}
    for key, value in settings.items():
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, str(key))]
        if key == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = shrunk(value)
        elif sizes and type(value) is int:
            value = min(value, 5 if key == "sliding_window" else 1 if sizes[0] is None else sizes[0])
        elif value is None and re.fullmatch(SIZES_IF_NONE, str(key)):
            value = sizes[0]
        elif value and isinstance(value, list) and re.search(BY_LAYER, key):
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            value = [sizes[0]] * 2 if sizes and sizes[0] else value
        small[key] = value
    return small


def tiny(name):
    """Settings with which plain PyTorch can take a step, with that model and its loss."""
    kind = getattr(transformers, name).config_class
    settings = shrunk(kind().to_dict()) | OWN_SETTINGS.get(kind.model_type, {})
    settings |= {"model_type": kind.model_type, "architectures": [name], "is_decoder": True}
    derived = {
        key: value for key, value in settings.items() if value is not None and not isinstance(value, list)
    }
    for attempt in (base | more for more in RETRIES for base in (settings, derived)):
        try:
            with torch.device("meta"):
                if build_model(attempt, torch.float32).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = build_model(attempt, torch.float32)
            plain = copy.deepcopy(model)
            with FixedNoise():
                (loss := plain(**inputs()).loss).backward()
            if loss.isfinite():
                return attempt, model, plain, loss.detach()
        except Exception:
            continue
    return None


def inputs():
    tokens = torch.randint(3, VOCAB, (BATCH, SEQ), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens.clone()}


def outcome(name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        built = tiny(name)
    except Exception:
        built = None
    if built is None:
        return "not tiny", ""
    settings, model, plain, expected = built
    plans = [None]
    if dist.get_rank() == 0:
        try:
            graph = capture_config(settings, name, SEQ)
            plans[0] = recipe_plan(graph, "shard=2", batch=BATCH, precision="fp32", recompute="none")
        except shardplan.ShardplanError as error:
            plans[0] = str(error)
    dist.broadcast_object_list(plans)
    if isinstance(plans[0], str):
        return "refused", plans[0]
    try:
        shardplan.parallelize(model, plans[0])
        with FixedNoise():
            loss = shardplan.accumulate(model, inputs())
    except shardplan.ShardplanError as error:
        return "refused", str(error)
    try:
        torch.testing.assert_close(loss, expected, atol=1e-5, rtol=1e-4)
        assert_gradients_match(model, plain, 1e-3)
    except AssertionError as error:
        return "wrong", str(error)
    live = model._runner.live
    if live.engine is None:
        return "right, eagerly", str(live.obstacle)
    return "right, with opaque parts" if any(
        n.kind == "opaque" for n in live.engine.graph.nodes
    ) else "right", ""


def main(names):
    counts = Counter()
    for name in names or sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())):
        try:
            verdict, detail = run_on_ranks(outcome, 2, name, timeout=TIMEOUT, preload=["tests.warm"])[0]
        except RankError as error:
            verdict, detail = "too slow" if "did not finish" in str(error) else "crashed", str(error)
        counts[verdict] += 1
        print(f"{name}: {verdict}", " ".join(detail.split())[:400], flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
