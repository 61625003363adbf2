"""Loads each folder's config with torchtitan's loader, builds its model on the meta device, and reports on both."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.testing._internal.distributed.fake_pg import FakeStore

# torchtitan imports these two names of torch 2.15 that it does not use here.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    setattr(pipelining, name, getattr(pipelining, name, object))


def placement(model, degrees, ranks):
    """The layers of each chunk, and the groups of ranks."""
    from torchtitan.distributed import parallelism_context
    from torchtitan.distributed.pipeline_parallel import _split_module

    names = degrees.pipeline_parallel_module_fqns_per_model_part
    parts = [_split_module(model, modules) for modules in names] if names else [model]
    held = [name for part in parts for name, _ in part.named_parameters()]
    assert sorted(held) == sorted(name for name, _ in model.named_parameters())
    parallelism_context.device_type = "cpu"
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    topology = parallelism_context.DistributedTopology(ranks)
    context = parallelism_context.ParallelismContext.from_config(degrees, topology, dump_folder="")
    context.build_mesh()
    groups = {}
    for axis, kind in (("pp", "dense"), ("ep", "sparse"), ("tp", "dense")):
        mesh = context._global_meshes[kind]
        grid = mesh.mesh.movedim(mesh.mesh_dim_names.index(axis), -1)
        groups[axis] = sorted(grid.reshape(-1, grid.shape[-1]).tolist())
    dist.destroy_process_group()
    return {"chunks": [[int(number) for number in part.layers] for part in parts], "groups": groups}


def routing(model, logits):
    """Each token's weight for each expert, and the balancing loss if every layer has these logits."""
    routers = [module for name, module in model.named_modules() if name.endswith(".router")]
    router, logits = routers[0], torch.tensor(logits)
    router.gate = torch.nn.Identity()
    weights, chosen, taken = router.eval()(logits)
    loss = 0.0
    if router.aux_loss:
        router.aux_loss.inject = lambda total, **_: total * router.aux_loss.coeff / len(logits)
        with torch.compiler.set_stance("force_eager"):
            loss = router.aux_loss(logits.softmax(-1), taken, carrier=None, denominator=None).item()
    return {
        "weights": torch.zeros_like(logits).scatter(1, chosen, weights).tolist(),
        "balancing": len(routers) * loss,
    }


def read(folder, ranks, logits=None):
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
    kept, placed = None, placement(model, degrees, ranks)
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
    inside = degrees.context_parallel_degree * degrees.tensor_parallel_degree
    return placed | {
        "ranks": data_ranks * inside * degrees.pipeline_parallel_degree,
        "schedule": [degrees.pipeline_parallel_schedule, degrees.num_pp_microbatches],
        "passes": training.num_tokens_per_train_step
        / training.num_tokens_per_microbatch_per_dp_rank
        / data_ranks,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "kept": kept,
        "routing": logits and routing(model, logits),
    }


print(json.dumps([read(*job) for job in json.load(sys.stdin)]))
