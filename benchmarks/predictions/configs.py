"""The Hugging Face config of a published run's model."""

import json
from collections.abc import Mapping
from pathlib import Path

MODEL_CONFIGS = Path(__file__).parents[3] / "shared" / "model-configs"
_SHAPE = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "intermediate_size": "ffn",
    "vocab_size": "vocab",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
}


def config_of(row: Mapping[str, str]) -> dict:
    if row["family"].startswith("deepseek-v") and row["layers"]:
        return _latent_mixture(row)
    if row.get("config"):
        return _stored(row["config"])
    shape = {key: int(row[column]) for key, column in _SHAPE.items()}
    if row.get("experts"):
        experts = {"num_local_experts": int(row["experts"]), "num_experts_per_tok": int(row["top_k"])}
        return {"model_type": "mixtral", **shape, **experts, "intermediate_size": int(row["expert_ffn"])}
    if row["gated_mlp"] == "true":
        kind = "qwen2" if row["family"] == "qwen2" else "llama"
        return {"model_type": kind, **shape, "tie_word_embeddings": row["tied_embeddings"] == "true"}
    return _gpt(row, shape)


def _stored(path: str) -> dict:
    return json.loads((MODEL_CONFIGS / Path(path).name).read_text("utf-8"))


def _latent_mixture(row: Mapping[str, str]) -> dict:
    """Some are cut to a few layers. DeepSeek-V2 has no config here, and V3's differs only in sizes and the router."""
    config = _stored(row["config"] or "deepseek-v3.json")
    config |= {key: int(row[column]) for key, column in _SHAPE.items()}
    width = int(row["expert_ffn"])
    config |= {
        "first_k_dense_replace": int(row["dense_layers"]),
        "n_routed_experts": int(row["experts"]),
        "num_experts_per_tok": int(row["top_k"]),
        "moe_intermediate_size": width,
        "n_shared_experts": int(row["shared_expert_ffn"]) // width,
    }
    return config if row["config"] else config | {"n_group": 1, "topk_group": 1}


def _gpt(row: Mapping[str, str], shape: dict) -> dict:
    """MPT and NeMo's GPT train without dropout, and Megatron's own default is 0.1."""
    dropout = 0.1 if row["source"].startswith("vtrain") or "default dropout" in row["notes"] else 0.0
    if row["kv_heads"] != row["heads"]:  # StarCoder2 is a GPT with grouped keys, and rotary positions
        rates = dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout"), dropout)
        tied = row["tied_embeddings"] == "true"
        return {
            "model_type": "starcoder2",
            **shape,
            **rates,
            "hidden_act": "gelu",
            "tie_word_embeddings": tied,
        }
    seq = int(row["seq"])
    return {
        "model_type": "gpt2",
        "n_layer": int(row["layers"]),
        "n_embd": int(row["hidden"]),
        "n_head": int(row["heads"]),
        "n_inner": int(row["ffn"]),
        "vocab_size": int(row["vocab"]),
        "n_positions": max(seq, 2048) if seq <= 8192 else 65536,
        "activation_function": "gelu",
        **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout),
    }
