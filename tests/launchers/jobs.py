"""Small models, and plans of chosen recipes for them."""

from functools import cache

import shardplan
from shardplan.api import graph_of

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 101}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "initializer_range": 0.2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
CONFIGS = {
    "llama": {"model_type": "llama", **SIZES, **HEADS},
    "llama3": {
        "model_type": "llama",
        **SIZES,
        **HEADS,
        "max_position_embeddings": 16384,
        "rope_scaling": LLAMA3_ROPE,
    },
    "qwen2": {"model_type": "qwen2", **SIZES, **HEADS},
    "qwen3": {"model_type": "qwen3", **SIZES, **HEADS, "head_dim": 8, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", **SIZES, **HEADS, "sliding_window": 8},
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 32,
        "vocab_size": 101,
    }
    | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
}
BATCH, SEQ = 8, 16


@cache
def graph(family):
    return graph_of(CONFIGS.get(family, family), seq=SEQ if family in CONFIGS else None)


@cache
def planned(recipe, family="llama", cluster="cpu:4", **options):
    usual = {"batch": BATCH, "seq": SEQ, "micro_batch": 1, "recompute": "none"}
    return shardplan.estimate(graph(family), cluster, recipe=recipe, **usual | options)
