"""The predicted gain of the whole search over the best recipe, as a table for the docs.

python -m benchmarks.gains [KIND ...]

The best recipe is tuned over every degree, ZeRO stage, micro-batch and recompute. The best baseline is the
fastest of those that a plan lists, tuned likewise. All get 95% of the memory as an exact limit, so that none gives up
speed for a leaner plan.
"""

import sys
from typing import Any

import shardplan
from shardplan.cluster import load_cluster
from shardplan.inputs.units import format_seconds
from shardplan.sharding.headroom import FREE_SHARE
from shardplan.sharding.recipe import Recipe

# The sizes of ViT-Huge (Dosovitskiy et al.), ResNet-50 (He et al.), and T5 1.1 XL and XXL (Raffel et al.)
VIT_HUGE = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "num_labels": 1000}
VIT_HUGE |= {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32}
VIT_HUGE |= {"num_attention_heads": 16, "patch_size": 14}
RESNET_50 = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"], "num_labels": 1000}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "feed_forward_proj": "gated-gelu"}
T5 |= {"d_kv": 64, "num_layers": 24, "decoder_start_token_id": 0, "tie_word_embeddings": False}
CONFIGS: dict[str, dict[str, Any]] = {
    "ViT-Huge": VIT_HUGE,
    "ResNet-50": RESNET_50,
    "T5-XL": T5 | {"d_model": 2048, "d_ff": 5120, "num_heads": 32},
    "T5-XXL": T5 | {"d_model": 4096, "d_ff": 10240, "num_heads": 64},
}


def ethernet(device: str, nodes: int, within: str, between: str) -> dict[str, Any]:
    levels = [
        {"name": "nodes", "size": nodes, "bandwidth": between, "latency": "50 us"},
        {"name": "gpus", "size": 8, "bandwidth": within, "latency": "5 us"},
    ]
    return {"device": device, "levels": levels}


CLUSTERS = {
    "h100:4x8, 100 Gb/s a node": ethernet("h100", 4, "450 GB/s", "12.5 Gb/s"),
    "a100-80gb:2x8, 25 Gb/s a node": ethernet("a100-80gb", 2, "300 GB/s", "3.125 Gb/s"),
}
SETTINGS = [
    ("dense", "llama3-8b", "h100:8x8", 128, 8192),
    ("dense", "llama3-70b", "h100:32x8", 512, 8192),
    ("dense", "gemma2-9b", "a100-80gb:3x8", 96, 4096),
    ("long context", "llama3-8b", "h100:4x8", 8, 131072),
    ("long context", "qwen2.5-7b", "h100:2x8", 16, 32768),
    ("small batch", "llama3-8b", "h100:32x8", 64, 8192),
    ("small batch", "mistral-7b", "l40s:8", 2, 4096),
    ("slow network", "llama3-8b", "h100:4x8, 100 Gb/s a node", 64, 4096),
    ("slow network", "qwen2.5-7b", "a100-80gb:2x8, 25 Gb/s a node", 8, 2048),
    ("experts", "mixtral-8x7b", "h100:16x8", 256, 4096),
    ("vision", "ViT-Huge", "a100-40gb:2x8", 1024, None),
    ("vision", "ResNet-50", "a100-40gb:8", 1024, None),
    ("encoder-decoder", "T5-XL", "a100-40gb:8", 64, 512),
    ("encoder-decoder", "T5-XXL", "h100:2x8", 32, 1024),
]


def gain(seconds: float, other: float) -> str:
    return "none" if abs(other / seconds - 1) < 0.005 else f"{other / seconds - 1:.1%}"


def main(kinds: list[str]) -> int:
    print(
        "| Kind | Model | Cluster | Batch | Step | Over the best baseline | Over the best recipe | That recipe |"
    )
    print("|---|---|---|---|---|---|---|---|")
    failed = False
    for kind, model, cluster, batch, seq in SETTINGS:
        if kinds and kind not in kinds:
            continue
        hardware = load_cluster(CLUSTERS.get(cluster, cluster))
        asked = {"cluster": hardware, "batch": batch, "seq": seq, "time_limit": 600}
        asked["memory_limit"] = int((1 - FREE_SHARE) * hardware.device.memory_bytes)
        free, tuned = (shardplan.plan(CONFIGS.get(model, model), recipe=r, **asked) for r in (None, {}))
        usual = min((b.step_seconds for b in free.baselines if b.fits and b.step_seconds), default=None)
        cells = [
            kind,
            model,
            cluster,
            f"{batch} × {seq}" if seq else batch,
            format_seconds(free.step_seconds),
        ]
        cells += [
            gain(free.step_seconds, usual) if usual else "none fits",
            gain(free.step_seconds, tuned.step_seconds),
        ]
        print("|", " | ".join(map(str, [*cells, Recipe(**tuned.recipe or {})])), "|", flush=True)
        print(
            f"{free.summary}; searches {free.solver.seconds:.0f} and {tuned.solver.seconds:.0f} s",
            file=sys.stderr,
        )
        failed |= (
            free.step_seconds > tuned.step_seconds * 1.005 or free.solver.timed_out or tuned.solver.timed_out
        )
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
