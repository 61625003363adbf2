"""Loads each folder's config with torchtitan's loader, builds its model on the meta device, and reports on both."""

import json
import os
import sys

import torch
from torch.distributed import pipelining

# torchtitan imports these two names of torch 2.15 for pipelines, which no export uses.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    setattr(pipelining, name, getattr(pipelining, name, object))


def read(folder, ranks):
    from torchtitan.config import ConfigLoader
    from torchtitan.config.validation import validate_model_training_config

    os.environ["WORLD_SIZE"] = str(ranks)
    sys.path.insert(0, folder)
    sys.modules.pop("titan_config", None)
    config = ConfigLoader().load(["--module", "titan_config", "--config", "config"])
    degrees, training = config.parallelism, config.training
    validate_model_training_config(
        config.model,
        parallelism=degrees,
        training=training,
        debug=config.debug,
        activation_remat=config.activation_remat,
        max_num_documents=config.dataloader.max_num_documents,
    )
    with torch.device("meta"):
        model = config.model.build()
    data_ranks = degrees.data_parallel_replicate_degree * degrees.data_parallel_shard_degree
    kept = None
    if config.activation_remat:
        config.activation_remat.apply(model)
        layer = model.get_submodule("layers.0")
        parts = {
            "attention.wo": "linear",
            "attention.qkv_linear.wqkv": "linear",
            "feed_forward.w13": "linear",
        }
        kept = [
            path
            for path, region in parts.items()
            if not layer.get_submodule(path).remat_should_recompute(region)
        ]
    return {
        "ranks": data_ranks * degrees.context_parallel_degree * degrees.tensor_parallel_degree,
        "passes": training.num_tokens_per_train_step
        / training.num_tokens_per_microbatch_per_dp_rank
        / data_ranks,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "kept": kept,
    }


print(json.dumps([read(*job) for job in json.load(sys.stdin)]))
