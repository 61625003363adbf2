"""The predicted gain of the whole search over the best recipe, as a table for the docs.

python -m benchmarks.gains [KIND ...]

The best recipe is tuned over every degree, ZeRO stage, micro-batch and recompute. The best baseline is the
fastest of those that a plan lists, tuned likewise. All get 95% of the memory as an exact limit, so that none gives up
speed for a leaner plan.

The kind `tight` has jobs that are short of memory or of links. There all sides get the fused loss, searches keep the
default time limit, and the geometric mean over the best baseline must reach 1.2. The kind `mixed` checks that a pool of
older GPUs adds as much.
"""

import statistics
import sys
from typing import Any

import shardplan
from shardplan.cluster import load_cluster
from shardplan.inputs.units import format_seconds
from shardplan.sharding.headroom import FREE_SHARE
from shardplan.sharding.recipe import Recipe

TIGHT, MIXED = "tight", "mixed"
LEAST_GAIN, LEAST_TIGHT_JOBS = 1.2, 6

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
    # A large model on few cards
    (TIGHT, "llama3-70b", "h100:2x8", 64, 4096),
    (TIGHT, "llama3-70b", "a100-40gb:6x8", 192, 4096),
    # Long context on one node
    (TIGHT, "llama3-8b", "h100:8", 8, 131072),
    # PCIe boxes
    (TIGHT, "llama3-8b", "l40s:4", 32, 8192),
    (TIGHT, "qwen2.5-7b", "rtx4090:8", 32, 4096),
    # Ethernet
    (TIGHT, "llama3-70b", "h100:4x8, 100 Gb/s a node", 64, 4096),
    (TIGHT, "llama3-8b", "a100-80gb:2x8, 25 Gb/s a node", 32, 4096),
    (TIGHT, "mixtral-8x7b", "h100:4x8, 100 Gb/s a node", 128, 4096),
]


def gain(seconds: float, other: float) -> str:
    return "none" if abs(other / seconds - 1) < 0.005 else f"{other / seconds - 1:.1%}"


def compare(
    kind: str, model: str, cluster: str, batch: int, seq: int | None
) -> tuple[float | None, list[str]]:
    """Prints a row. Returns the best baseline's time over the plan's, if one fits, and the misses."""
    hardware, job = load_cluster(CLUSTERS.get(cluster, cluster)), f"{model} on {cluster}"
    asked = {"cluster": hardware, "batch": batch, "seq": seq}
    asked["memory_limit"] = int((1 - FREE_SHARE) * hardware.device.memory_bytes)
    asked |= {"fused_loss": True} if kind == TIGHT else {"time_limit": 600}
    try:
        free, tuned = (shardplan.plan(CONFIGS.get(model, model), recipe=r, **asked) for r in (None, {}))
    except shardplan.NoFitError as error:
        return None, [f"{job}: {error}"]
    usual = min((b.step_seconds for b in free.baselines if b.fits and b.step_seconds), default=None)
    cells = [kind, model, cluster, f"{batch} × {seq}" if seq else batch, format_seconds(free.step_seconds)]
    cells += [
        gain(free.step_seconds, usual) if usual else "none fits",
        gain(free.step_seconds, tuned.step_seconds),
    ]
    print("|", " | ".join(map(str, [*cells, Recipe(**tuned.recipe or {})])), "|", flush=True)
    timed_out = free.solver.timed_out or tuned.solver.timed_out
    seconds = (
        f"{free.solver.seconds:.0f} and {tuned.solver.seconds:.0f} s{', out of time' if timed_out else ''}"
    )
    print(f"{free.summary}; searches {seconds}", file=sys.stderr)
    misses = []
    if free.step_seconds > tuned.step_seconds * 1.005:
        misses.append(f"{job}: the plan is slower than the best recipe")
    if timed_out and kind != TIGHT:
        misses.append(f"{job}: a search ran out of time")
    return usual / free.step_seconds if usual else None, misses


def judge_tight(speedups: list[float]) -> list[str]:
    """A job in which no baseline fits has no ratio, so it is left out."""
    if len(speedups) < LEAST_TIGHT_JOBS:
        return [f"A baseline fits in only {len(speedups)} of the tight jobs"]
    mean = statistics.geometric_mean(speedups)
    line = f"In {len(speedups)} tight jobs, the plan is {mean:.3f} times as fast as the best baseline in geometric mean"
    print(f"\n{line}")
    return [f"{line}, under {LEAST_GAIN}"] if mean < LEAST_GAIN else []


def judge_mixed() -> list[str]:
    clusters = "h100:4x8", "h100:4x8+a100-80gb:4x8"
    try:
        alone, both = (shardplan.plan("llama3-70b", cluster, batch=512, seq=4096) for cluster in clusters)
    except shardplan.ShardplanError as error:
        return [f"The mixed cluster: {error}"]
    for cluster, plan in zip(clusters, (alone, both), strict=True):
        print(f"\nllama3-70b on {cluster}: {format_seconds(plan.step_seconds)}. {plan.summary}")
    speedup = alone.step_seconds / both.step_seconds
    line = f"With the A100s it is {speedup:.3f} times as fast"
    print(line)
    return [f"{line}, under {LEAST_GAIN}"] if speedup < LEAST_GAIN else []


def main(kinds: list[str]) -> str | int:
    known = [*dict.fromkeys(kind for kind, *_ in SETTINGS), MIXED]
    if set(kinds) - set(known):
        return f"The kinds are: {', '.join(known)}."
    kinds, misses, tight = kinds or known, [], []
    if rows := [row for row in SETTINGS if row[0] in kinds]:
        print(
            "| Kind | Model | Cluster | Batch | Step | Over the best baseline | Over the best recipe | That recipe |"
        )
        print("|---|---|---|---|---|---|---|---|")
    for row in rows:
        speedup, found = compare(*row)
        misses += found
        if row[0] == TIGHT and speedup:
            tight.append(speedup)
    if TIGHT in kinds:
        misses += judge_tight(tight)
    if MIXED in kinds:
        misses += judge_mixed()
    return "\n".join(misses) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
