"""The simulator's peak beside the dry run's, for full-size plans; with --validate, also scaled validation.

python benchmarks/memory.py [--validate] [MODEL...]
"""

import sys
import time

import shardplan

TOLERANCE, VALIDATION_SECONDS = 0.03, 120
LLAMA = {"seq": 8192}
BERT = {"batch": 1024, "seq": 512}
CASES = [
    ("llama3-8b", "h100:8x8", "shard=64", LLAMA | {"batch": 128}),
    ("llama3-8b", "h100:8x8", "replicate=8,shard=8", LLAMA | {"batch": 128, "recompute": "full"}),
    ("llama3-8b", "h100:8x8", "shard=8,tp=8,sp=1", LLAMA | {"batch": 64}),
    ("llama3-8b", "h100:8x8", "shard=16,cp=4,zero=2", LLAMA | {"batch": 32}),
    ("llama3-8b", "h100:8x8", None, LLAMA | {"batch": 32}),
    ("llama3-70b", "h100:32x8", "shard=256", LLAMA | {"batch": 512}),
    ("llama3-70b", "h100:32x8", "shard=32,tp=8,sp=1", LLAMA | {"batch": 512}),
    ("llama3-70b", "h100:32x8", "shard=32,tp=8,zero=1", LLAMA | {"batch": 512}),
    ("bert-base", "h100:2x8", "replicate=16", BERT),
    ("bert-base", "h100:2x8", "shard=16", BERT | {"recompute": "full", "micro_batch": 8}),
    ("bert-base", "h100:2x8", "replicate=4,tp=4", BERT),
    ("mixtral-8x7b", "h100:16x8", None, {}),
    ("deepseek-v3", "h100:256x8", None, {}),
    ("llama3-405b", "h100:1024x8", None, {}),
    ("mixtral-8x7b", "h100:16x8", "pp=4,shard=32,ep=8,zero=1", {"interleave": 8}),
    ("deepseek-v3", "h100:256x8", "pp=16,shard=128,ep=8,zero=1", {"interleave": 2}),
    # Short of memory, so that single tensors are recomputed and offloaded
    ("llama3-8b", "h100:8", "shard=8", LLAMA | {"batch": 32, "micro_batch": 4, "offload": "activations"}),
    ("llama3-8b", "l40s:4", None, LLAMA | {"batch": 32}),
    ("llama3-8b", "h100:8", None, {"batch": 8, "seq": 131072}),
    ("llama3-70b", "h100:2x8", None, {"batch": 64, "seq": 4096, "offload": "none"}),
]


def main() -> int:
    failed = False
    models = [argument for argument in sys.argv[1:] if argument != "--validate"]
    for model, cluster, recipe, options in (case for case in CASES if case[0] in models or not models):
        plan = (
            shardplan.estimate(model, cluster, recipe=recipe, **options)
            if recipe
            else shardplan.plan(model, cluster, **options)
        )
        started, dry = time.process_time(), shardplan.validate(plan, dry_run=True)
        peak, seconds = dry["peak_bytes"], time.process_time() - started
        error = plan.memory.peak_bytes / peak - 1
        failed |= abs(error) > TOLERANCE
        line = f"{model:12} {cluster:11} {recipe or 'searched':22} recompute {plan.recompute:5}"
        line += f" dry run {peak / 2**30:6.2f} GiB in {seconds:.0f} s, simulator {error:+.2%}"
        if saved := plan.saved_tensors:
            line += f", {len(saved.recomputed)} tensors recomputed and {len(saved.offloaded)} offloaded"
        if "host_bytes" in dry:
            error = dry["predicted_host_bytes"] / dry["host_bytes"] - 1
            failed |= abs(error) > TOLERANCE
            line += f", host {dry['host_bytes'] / 2**30:.2f} GiB, simulator {error:+.2%}"
        for row in dry.get("stages", []):
            error = row["predicted_peak_bytes"] / row["peak_bytes"] - 1
            failed |= abs(error) > TOLERANCE
            line += f", stage {row['stage']} {error:+.2%}"
        if "--validate" in sys.argv:
            started = time.perf_counter()
            report = shardplan.validate(plan)
            seconds = time.perf_counter() - started
            failed |= not report["ok"] or seconds > VALIDATION_SECONDS
            line += f"; validation {'passed' if report['ok'] else report['failures']} in {seconds:.0f} s"
        print(line, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
