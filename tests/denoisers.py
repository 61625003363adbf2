"""Tiny diffusion transformers with odd sizes, batches for them, and a wrapper that computes their loss."""

from functools import cache

import torch
from torch.nn import functional

from shardplan.frontend.diffusion.denoiser_capture import build_denoiser
from shardplan.frontend.diffusion.denoiser_inputs import Prompting, denoiser_inputs
from shardplan.frontend.models import find_model
from shardplan.sharding.sample import Sample

HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4}
CONFIGS = {
    "flux": {"_class_name": "FluxTransformer2DModel", **HEADS, "num_layers": 1, "num_single_layers": 2}
    | {
        "joint_attention_dim": 10,
        "pooled_projection_dim": 7,
        "guidance_embeds": True,
        "axes_dims_rope": [4, 4, 4],
    },
    "sd3": {
        "_class_name": "SD3Transformer2DModel",
        **HEADS,
        "num_layers": 2,
        "out_channels": 4,
        "sample_size": 8,
    }
    | {"joint_attention_dim": 10, "caption_projection_dim": 24, "pooled_projection_dim": 7}
    | {"pos_embed_max_size": 8, "qk_norm": "rms_norm"},
    "wan": {"_class_name": "WanTransformer3DModel", **HEADS, "num_layers": 2, "out_channels": 4}
    | {"text_dim": 10, "freq_dim": 8, "ffn_dim": 19, "rope_max_seq_len": 8},
    "cogview4": {"_class_name": "CogView4Transformer2DModel", **HEADS, "num_layers": 2, "out_channels": 4}
    | {
        "text_embed_dim": 10,
        "time_embed_dim": 14,
        "condition_dim": 4,
        "sample_size": 8,
        "rope_axes_dim": [8, 8],
    },
}
LATENTS = {"flux": (6, 10), "sd3": (6, 10), "wan": (3, 2, 10), "cogview4": (6, 10)}
TEXT = 5


@cache
def graph_of(name):
    return find_model(CONFIGS[name]).graph(TEXT, Sample(latent_size=LATENTS[name]))


def denoiser(name):
    torch.manual_seed(0)
    model, _ = build_denoiser(CONFIGS[name], torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def batch_for(model, latent_size, samples=4, text=TEXT):
    torch.manual_seed(1)
    blanks = denoiser_inputs(model, Prompting(latent_size, text), samples, torch.float32)
    return {name: torch.rand(blank.shape) for name, blank in blanks.items()}


class FlowMatching(torch.nn.Module):
    def __init__(self, transformer):
        super().__init__()
        self.transformer = transformer

    def forward(self, target, **inputs):
        return functional.mse_loss(self.transformer(**inputs).sample.float(), target)
