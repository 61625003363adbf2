"""Fine-tuning Qwen2.5-7B on four L40S: each plan's predicted peak beside its dry run's.

python benchmarks/finetuning.py [--validate] [CASE...]
"""

import sys

import peft
import torch

import shardplan
from shardplan.frontend.huggingface.building import build_model
from shardplan.frontend.models import preset

MODEL, CLUSTER, TOLERANCE = "qwen2.5-7b", "l40s:4", 0.03
SIZES = {"batch": 32, "seq": 2048}
LORA = "r=16,targets=all-linear"
SHARDED = {"recipe": "shard=4", "micro_batch": 1, "recompute": "none"}
CASES = {
    "searched": {"lora": LORA},
    "lora": {"lora": LORA, **SHARDED},
    "padded": {"lora": LORA, "padded": True, **SHARDED},
    "peft": SHARDED,
    "tp": {"lora": LORA, **SHARDED, "recipe": "tp=4,sp=1", "recompute": "full"},
    "freeze": {"freeze": ["*embed_tokens*", "*.layers.?.*", "*.layers.1?.*"], **SHARDED},
}


def wrapped_graph():
    with torch.device("meta"):
        config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(build_model(preset(MODEL).settings, torch.bfloat16), config)
        tokens = torch.zeros(2, SIZES["seq"], dtype=torch.int64)
    return shardplan.capture(model, {"input_ids": tokens, "attention_mask": tokens + 1, "labels": tokens + 0})


def main() -> int:
    failed = False
    for name in [word for word in sys.argv[1:] if word != "--validate"] or CASES:
        find = shardplan.estimate if "recipe" in CASES[name] else shardplan.plan
        plan = find(wrapped_graph() if name == "peft" else MODEL, CLUSTER, **SIZES, **CASES[name])
        peak = shardplan.validate(plan, dry_run=True)["peak_bytes"]
        error = plan.memory.peak_bytes / peak - 1
        failed |= abs(error) > TOLERANCE
        print(f"{name:9} dry run {peak / 2**30:6.2f} GiB, simulator {error:+.2%}; {plan.summary}", flush=True)
        if "--validate" in sys.argv:
            report = shardplan.validate(plan)
            failed |= not report["ok"]
            print(
                f"{'':9} {report['failures'] or 'passed'}: {report['ran']}. {' '.join(report['notes'])}",
                flush=True,
            )
    return failed


if __name__ == "__main__":
    sys.exit(main())
