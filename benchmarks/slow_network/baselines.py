"""Torch's own ways to train on two hosts of two ranks, each set up to move as few bytes as it can."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Baseline:
    model: torch.nn.Module
    part: int
    parts: int
    """Of the batch."""
    in_pass: Callable
    """Takes whether the pass is the last, and gives the context to run it in."""

    def accumulate(self, inputs, micro_batch):
        mine = [tensor.chunk(self.parts)[self.part] for tensor in inputs]
        passes = list(zip(*(tensor.split(micro_batch or len(tensor)) for tensor in mine), strict=True))
        total = 0.0
        for number, given in enumerate(passes, 1):
            with self.in_pass(number == len(passes)):
                loss = self.model(*given) / len(passes)
                loss.backward()
            total += loss.item()
        return total


@cache
def _mesh(*names):
    return init_device_mesh("cpu", (2, 2) if len(names) == 2 else (4,), mesh_dim_names=names)


def ddp(model):
    """Small buckets, or these models would fill only one and nothing would overlap."""
    model = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False, bucket_cap_mb=1)
    return Baseline(
        model, dist.get_rank(), 4, lambda last: contextlib.nullcontext() if last else model.no_sync()
    )


def fsdp(names, model):
    """Memory is ample, so weights are gathered once a step and gradients reduced once."""
    for module in (*model.blocks, model):
        fully_shard(module, mesh=_mesh(*names), reshard_after_forward=False)

    def in_pass(last):
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)
        return contextlib.nullcontext()

    return Baseline(model, dist.get_rank(), 4, in_pass)


def tensor_parallel(names, model):
    """Replicas, if the mesh has them, average their gradients in one all-reduce a step."""
    mesh = _mesh(*names)
    parallelize_module(model, mesh["tp"], model.tensor_parallel_styles(), src_data_rank=None)
    replicas = mesh["dp"] if "dp" in names else None

    @contextlib.contextmanager
    def in_pass(last):
        with loss_parallel() if isinstance(model.head.weight, DTensor) else contextlib.nullcontext():
            yield
        if last and replicas:
            _average([parameter.grad for parameter in model.parameters()], replicas.get_group())

    return Baseline(model, replicas.get_local_rank() if replicas else 0, 2 if replicas else 1, in_pass)


@torch.no_grad()
def _average(gradients, group):
    local = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
    bucket = torch.cat([each.flatten() for each in local]).div_(group.size())
    dist.all_reduce(bucket, group=group)
    for each, part in zip(local, bucket.split([each.numel() for each in local]), strict=True):
        each.copy_(part.view_as(each))


BASELINES = {
    "DDP": ddp,
    "FSDP2": partial(fsdp, ["shard"]),
    "HSDP": partial(fsdp, ["replicate", "shard"]),
    "TP": partial(tensor_parallel, ["tp"]),
}
# Put together by hand from torch's tensor parallelism and an all-reduce.
HYBRIDS = {
    "TP in hosts": partial(tensor_parallel, ["dp", "tp"]),
    "TP across hosts": partial(tensor_parallel, ["tp", "dp"]),
}
