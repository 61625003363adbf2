"""Small state-space and linear-attention models. Sizes are odd on purpose, so that shards come out uneven."""

import importlib

import torch

from shardplan.frontend.huggingface.building import build_model
from tests.zoo import DECODER, GROUPED, VOCAB

TOKENS = {key: DECODER[key] for key in DECODER if key.endswith("token_id")} | {"vocab_size": VOCAB}
DELTA = {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
SSD = {"mamba_n_heads": 8, "mamba_d_state": 5, "mamba_chunk_size": 5}
CONFIGS = {
    "mamba2": TOKENS
    | {"hidden_size": 15, "num_hidden_layers": 2, "num_heads": 6, "head_dim": 5, "state_size": 7}
    | {"n_groups": 3, "chunk_size": 5, "use_bias": True, "time_step_limit": [0.002, 0.05]},
    "nemotron_h": {key: value for key, value in GROUPED.items() if key != "num_hidden_layers"}
    | {"hybrid_override_pattern": "M*EM", "head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 5}
    | {"ssm_state_size": 7, "n_groups": 2, "chunk_size": 5, "n_routed_experts": 4}
    | {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 12},
    "jamba": GROUPED
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "mamba_d_state": 5,
    }
    | {"mamba_dt_rank": 3, "mamba_proj_bias": True},
    "mamba": TOKENS | {"hidden_size": 15, "num_hidden_layers": 2, "state_size": 5, "time_step_rank": 3},
    "falcon_h1": GROUPED | SSD | {"mamba_d_ssm": 24, "ssm_multipliers": [0.5, 1.5, 2.0, 0.7, 1.2]},
    "qwen3_next": GROUPED
    | DELTA
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    | {"shared_expert_intermediate_size": 12},
    "qwen3_5": GROUPED | DELTA | {"model_type": "qwen3_5_text"},
    "kimi_linear": DECODER
    | {"linear_head_dim": 6, "linear_num_heads": 3, "layer_types": DELTA["layer_types"]}
    | {"mlp_layer_types": ["dense", "dense"], "num_key_value_heads": 4, "kv_lora_rank": 10}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
}


def config(name, **changes):
    return {"model_type": name} | CONFIGS[name] | changes


def model(name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    built = build_model(config(name, **changes), dtype)
    built.set_attn_implementation("eager")
    built.set_experts_implementation("eager")
    with torch.no_grad():
        for key, parameter in built.named_parameters():
            # A state that lasts a few tokens, and inputs large enough for it to matter.
            if key.endswith("A_log"):
                parameter.uniform_(-2, 0)
            parameter.add_(torch.randn_like(parameter) * (0.3 if "conv1d" in key else 0.1))
    return built


for _name in CONFIGS:  # ranks are forked from a process that has imported this module
    importlib.import_module(f"transformers.models.{_name}.modeling_{_name}")
