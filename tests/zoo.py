"""Small models of many families, with inputs. Sizes are odd on purpose, so that shards come out uneven."""

import importlib
from dataclasses import replace

import torch
import transformers

import shardplan
from shardplan.frontend.cache import cached_graph
from shardplan.frontend.huggingface.building import build_model
from tests.diffusion import DiffusionTransformer, UNet

VOCAB = 67
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | {
    "vocab_size": VOCAB,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = DECODER | {"num_key_value_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 64,
        "vocab_size": VOCAB,
    }
    | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2},
    "llama": GROUPED | {"model_type": "llama"},
    "qwen3": GROUPED | {"model_type": "qwen3", "head_dim": 16},
    "gemma2": GROUPED
    | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.01},
    "phi3": GROUPED | {"model_type": "phi3", "sliding_window": 5, "original_max_position_embeddings": 64},
    "pythia": DECODER | {"model_type": "gpt_neox"},
    "falcon": {key: value for key, value in DECODER.items() if key != "intermediate_size"}
    | {"model_type": "falcon", "multi_query": True},
    "bert": DECODER | NO_DROPOUT | {"model_type": "bert"},
    "t5": {"model_type": "t5", "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4}
    | {"vocab_size": VOCAB, "dropout_rate": 0.0},
    "vit": TEXT | NO_DROPOUT | {"model_type": "vit", "image_size": 12, "patch_size": 4, "num_labels": 5},
    "resnet": {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
    | {"layer_type": "basic", "num_labels": 5},
    "whisper": {"model_type": "whisper", "d_model": 32, "vocab_size": VOCAB, "num_mel_bins": 6}
    | {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
    }
    | {"max_source_positions": 10, "max_target_positions": 32, "decoder_start_token_id": 1}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}

ROUTED = GROUPED | {"num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": ROUTED | {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen3_moe": ROUTED
    | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 20, "head_dim": 8}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True, "router_aux_loss_coef": 0.5},
    "deepseek_v3": ROUTED
    | {"model_type": "deepseek_v3", "n_routed_experts": 8, "moe_intermediate_size": 20, "n_group": 4}
    | {"topk_group": 2, "num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
}
"""`model(name, output_router_logits=True)` adds the auxiliary loss, which DeepSeek-V3 does not have."""

OUR_OWN = {"dit": DiffusionTransformer, "unet": UNet}
NAMES = [*CONFIGS, *OUR_OWN]


def model(name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    if name in OUR_OWN:
        return OUR_OWN[name]().to(dtype)
    built = build_model((CONFIGS | MIXTURES)[name] | changes, dtype)
    built.set_attn_implementation("eager")  # the plainest attention is the oracle
    if name in MIXTURES:
        built.set_experts_implementation("eager")
    with torch.no_grad():
        for key, buffer in built.named_buffers():
            if key.endswith("e_score_correction_bias"):
                buffer.add_(torch.randn_like(buffer) * 0.05)
        for parameter in built.parameters():  # zero biases and unit norms would hide mistakes
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return built


def inputs(name, batch=4, seq=12, seed=0):
    """Text is padded on the left and on the right, and the samples count different numbers of labels."""
    generator = torch.Generator().manual_seed(seed)
    if name in OUR_OWN:
        images, noise = torch.randn(2, batch, 3, 12, 12, generator=generator)
        return {
            "images": images.clone(),
            "noise": noise.clone(),
            "steps": torch.randint(100, (batch,), generator=generator),
        }
    if name in ("vit", "resnet"):
        size = 12 if name == "vit" else 24
        pixels = torch.randn(batch, 3, size, size, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(5, (batch,), generator=generator)}
    tokens = torch.randint(3, VOCAB, (batch, seq), generator=generator)
    mask = torch.ones_like(tokens)
    mask[0, -5:] = 0
    mask[1::2, :3] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[1::2, 3] = -100  # predicted from a padded position, whose output is undefined
    if name == "whisper":
        return {"labels": labels, "input_features": torch.randn(batch, 6, 20, generator=generator)}
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def graph(name, batch=4):
    """Of the plain model and inputs. Traced once in a run, whichever worker asks first."""
    traced = cached_graph({"zoo": name}, lambda: shardplan.capture(model(name), inputs(name)))
    return replace(traced, symbols={**traced.symbols, "batch": batch})


transformers.logging.set_verbosity_error()
for _config in (CONFIGS | MIXTURES).values():  # ranks are forked from a process that has imported this module
    importlib.import_module("transformers.models.{0}.modeling_{0}".format(_config["model_type"]))
