"""Gives each folder's JSON to DeepSpeed's config classes, and to transformers' check against Trainer."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig


def read(folder, ranks):
    given = json.loads(Path(folder, "ds_config.json").read_text())
    tp = TPTrainingConfig(**given.get("tensor_parallel", {})).autotp_size or 1
    deepspeed_config.dist = SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda *_, **__: ranks // tp)
    config = deepspeed_config.DeepSpeedConfig(given)

    settings = json.loads(Path(folder, "training_args.json").read_text()) | {"deepspeed": None}
    both = HfTrainerDeepSpeedConfig(given)
    TrainingArguments.world_size = ranks
    both.trainer_config_process(TrainingArguments(folder, use_cpu=True, **settings))
    return {
        "ranks": config.world_size * tp,
        "passes": config.gradient_accumulation_steps,
        "batch": config.train_batch_size,
        "stage": int(config.zero_optimization_stage),
        "mismatches": both.mismatches,
    }


print(json.dumps([read(*job) for job in json.load(sys.stdin)]))
