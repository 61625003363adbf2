"""A training step under a recipe, beside torch's own DDP, FSDP2 and tensor parallelism, on 4 CPU ranks.

    python -m benchmarks.training [--unfused]

Both sides use fused AdamW, unless --unfused. They take turns, so that other load on the machine slows both alike.
In the last row a hook tests each part's output for NaN, on both sides, so that every part with weights is opaque.
"""

import contextlib
import copy
import statistics
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import shardplan
from shardplan.frontend.huggingface.building import build_model
from shardplan.runtime import run_on_ranks

RANKS, BATCH, SEQ, ROUNDS, TARGET, OPAQUE_TARGET = 4, 8, 128, 15, 1.05, 1.10
CONFIG = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 4096, "use_cache": False}


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    columns = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    rows = {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    ends = {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate())}
    ends |= {"lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
    with warnings.catch_warnings(action="ignore"):  # the patterns also try modules that have no such child
        return parallelize_module(model, init_device_mesh("cpu", (RANKS,)), columns | rows | ends)


def finite(module, args, output):
    if not output.isfinite().all():
        raise FloatingPointError


def all_opaque(model):
    model = copy.deepcopy(model)
    for part in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
        part.register_forward_hook(finite)
    return model


def optimizer(model, fused):
    """torch's tensor parallelism leaves norms as plain tensors, which a fused step cannot mix with DTensors."""
    kinds = {type(parameter.data) for parameter in model.parameters()}
    groups = [
        {"params": [p for p in model.parameters() if type(p.data) is kind]} for kind in sorted(kinds, key=str)
    ]
    return torch.optim.AdamW(groups, 1e-4, fused=fused)


def race(model, plan, theirs, tokens, fused):
    """Each side's step times, and its last loss."""
    index, count = plan.data_shard(dist.get_rank())
    mine = tokens.chunk(count)[index]
    ours, other = shardplan.parallelize(copy.deepcopy(model), plan), theirs(model)

    def our_pass():
        return shardplan.accumulate(ours, {"input_ids": tokens, "labels": tokens})

    def their_pass():
        with loss_parallel() if theirs is tensor_parallel else contextlib.nullcontext():
            loss = other(input_ids=mine, labels=mine).loss
            loss.backward()
        return loss

    sides = [
        (our_pass, optimizer(ours, fused)),
        (their_pass, optimizer(other, fused)),
    ]
    times, losses = [[], []], [0.0, 0.0]
    for round_ in range(ROUNDS + 2):
        for side in (0, 1) if round_ % 2 else (1, 0):
            dist.barrier()
            started = time.perf_counter()
            loss = sides[side][0]()
            sides[side][1].step()
            sides[side][1].zero_grad()
            dist.barrier()
            times[side].append(time.perf_counter() - started)
            losses[side] = loss.item()
    assert ours._runner.live.engine is not None, ours._runner.live.obstacle
    return [side[2:] for side in times], losses


def main() -> int:
    torch.manual_seed(0)
    llama, tokens = build_model(CONFIG, torch.float32), torch.randint(CONFIG["vocab_size"], (BATCH, SEQ))
    failed, fused = False, "--unfused" not in sys.argv
    rows = [(llama, "replicate", ddp), (llama, "shard", fsdp), (llama, "tp", tensor_parallel)]
    for model, recipe, theirs in (*rows, (all_opaque(llama), "shard", fsdp)):
        graph = shardplan.capture(model, {"input_ids": tokens, "labels": tokens})
        readers = {user.kind for weight in graph.sources("parameter") for user in graph.users[weight.name]}
        assert model is llama or readers == {"opaque"}, readers
        options = {
            "precision": "fp32",
            "recompute": "none",
            "micro_batch": BATCH if recipe == "tp" else BATCH // RANKS,
        }
        plan = shardplan.estimate(graph, f"cpu:{RANKS}", recipe={recipe: RANKS}, **options)
        results = run_on_ranks(
            race,
            RANKS,
            model,
            plan,
            theirs,
            tokens,
            fused,
            timeout=900,
            preload=["shardplan.validation", type(model).__module__],
        )
        ours, other = results[0][0]
        ratio = statistics.median(a / b for a, b in zip(ours, other, strict=True))
        losses = [statistics.mean(result[1][side] for result in results) for side in (0, 1)]
        failed |= ratio > (TARGET if model is llama else OPAQUE_TARGET) or abs(losses[0] - losses[1]) > 1e-2
        print(
            f"{recipe}={RANKS}{'' if model is llama else ', all opaque'}: {statistics.median(ours):.3f} s against "
            f"{statistics.median(other):.3f} s for {theirs.__name__}, ratio {ratio:.2f}; "
            f"last losses {losses[0]:.4f} and {losses[1]:.4f}",
            flush=True,
        )
    return failed


if __name__ == "__main__":
    sys.exit(main())
