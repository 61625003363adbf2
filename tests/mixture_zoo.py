"""Tiny mixtures whose experts are more than a gate and two matrices, with their models and batches."""

import importlib

import torch

import shardplan
from shardplan.frontend.cache import cached_graph
from shardplan.frontend.huggingface.building import build_model
from tests import zoo

TINY = zoo.GROUPED | {"num_experts_per_tok": 2, "head_dim": 8, "use_cache": False}
CONFIGS = {
    "gpt_oss": TINY
    | {"model_type": "gpt_oss", "num_local_experts": 6, "intermediate_size": 20}
    | {"sliding_window": 5, "swiglu_limit": 0.4},
    "deepseek_v4": {key: value for key, value in TINY.items() if key != "intermediate_size"}
    | {"model_type": "deepseek_v4", "n_routed_experts": 6, "moe_intermediate_size": 20, "swiglu_limit": 0.4}
    | {"num_hidden_layers": 2, "num_key_value_heads": 1, "q_lora_rank": 12, "qk_rope_head_dim": 4}
    | {"o_groups": 2, "o_lora_rank": 6, "index_n_heads": 8, "index_head_dim": 8, "index_topk": 2}
    | {"hc_mult": 3, "hc_sinkhorn_iters": 2, "sliding_window": 5, "num_nextn_predict_layers": 0}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}}
    | {"mlp_layer_types": ["hash_moe", "moe"]},
    "llama4_text": TINY
    | {"model_type": "llama4_text", "num_local_experts": 6, "intermediate_size": 20}
    | {"intermediate_size_mlp": 28, "attention_chunk_size": 5, "no_rope_layers": [1, 0]},
    "ergo": TINY
    | {"model_type": "ergo", "num_experts": 6, "moe_intermediate_size": 20, "shared_intermediate_size": 12},
}


def model(name, **changes):
    """transformers' plainest code, with no zero bias, unit norm or constant table of experts."""
    torch.manual_seed(0)
    built = build_model((CONFIGS | zoo.MIXTURES)[name] | changes, torch.float32)
    built.set_attn_implementation("eager")
    built.set_experts_implementation("eager")
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
        for key, buffer in built.named_buffers():
            if key.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), 6).topk(buffer.shape[1]).indices)
    return built


def inputs(batch=4, seq=12):
    tokens = torch.randint(3, zoo.VOCAB, (batch, seq), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def graph(name):
    return cached_graph({"mixture zoo": name}, lambda: shardplan.capture(model(name), inputs()))


for _name in ("gpt_oss", "deepseek_v4", "llama4", "ergo"):  # ranks are forked from a process that has these
    importlib.import_module(f"transformers.models.{_name}.modeling_{_name}")
