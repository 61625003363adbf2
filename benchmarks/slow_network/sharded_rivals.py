"""Torch's DDP, FSDP2, tensor parallelism and their hybrid, each set up as one who wants speed would."""

import contextlib
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from benchmarks.slow_network.contenders import ADAMW, EmbeddingSplit, Trainer, adamw

DDP_WARM_STEPS = 2  # it orders its buckets in its second step


@cache
def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _own_part(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def _accumulation(loss_of, inputs, setting, context):
    """`context` takes whether the micro-batch is the last, and gives what to run it in."""
    count = setting.micro_batches
    micro_batches = list(zip(*(tensor.chunk(count) for tensor in inputs), strict=True))

    def accumulate():
        total = 0.0
        for number, given in enumerate(micro_batches, 1):
            with context(number == count):
                loss = loss_of(*given) / count
                loss.backward()
            total += loss.item()
        return total / dist.get_world_size()

    return accumulate


def _replicated(module, setting):
    """The module under DDP, and its optimizer."""
    module = DistributedDataParallel(
        module,
        gradient_as_bucket_view=True,
        init_sync=False,
        broadcast_buffers=False,
        bucket_cap_mb=setting.bucket_mb,
    )
    if not setting.zero:
        return module, adamw(module.parameters())
    return module, ZeroRedundancyOptimizer(
        module.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )


def ddp(setting, model, inputs):
    model, optimizer = _replicated(model, setting)
    accumulate = _accumulation(
        model,
        map(_own_part, inputs),
        setting,
        lambda last: contextlib.nullcontext() if last else model.no_sync(),
    )
    return Trainer(accumulate, [optimizer], DDP_WARM_STEPS)


def fsdp(setting, model, inputs, mesh=None):
    """The top stays gathered after forward, as backward starts with it."""
    mesh = mesh or _mesh()
    if not setting.one_group:
        for module in (model.first, *model.blocks):
            # An embedding's backward needs no weight, but FSDP2 would gather it again.
            reshard = setting.reshard_after_forward and module is not model.first
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        fully_shard(model.top, mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)

    def context(last):
        model.set_requires_gradient_sync(last or setting.reduce_each)
        model.set_reshard_after_backward(last or setting.reduce_each)
        model.set_is_last_backward(last or setting.reduce_each)
        return contextlib.nullcontext()

    accumulate = _accumulation(model, map(_own_part, inputs), setting, context)
    return Trainer(accumulate, [adamw(model.parameters())])


def tensor_parallel(setting, model, inputs):
    """Megatron's layouts, above `data_blocks` blocks that are under DDP."""
    trunk, upper = list(model.blocks[: setting.data_blocks]), model.blocks[setting.data_blocks :]
    between = Shard(1) if setting.sequence_parallel else Replicate()
    entry = Shard(0) if trunk else between
    is_first_split = setting.embedding is not EmbeddingSplit.NONE
    if is_first_split:
        style = RowwiseParallel if setting.embedding is EmbeddingSplit.VOCABULARY else ColwiseParallel
        _split(model.first, style(input_layouts=Replicate(), output_layouts=entry))
    for module in [each for each in upper.modules() if hasattr(each, "columns")]:
        # The input becomes a DTensor once, so that q, k and v share one collective.
        _split(module, PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()))
        _split(module, {name: ColwiseParallel() for name in module.columns})
        _split(module, {name: RowwiseParallel(output_layouts=between) for name in module.rows})
    if has_vocabulary := isinstance(model.first, nn.Embedding):
        _split(model.top.head, ColwiseParallel(output_layouts=Shard(-1), use_local_output=False))

    optimizers, held = [], set()
    if trunk:
        trunk, optimizer = _replicated(
            nn.Sequential(*trunk if is_first_split else (model.first, *trunk)), setting
        )
        trunk.register_comm_hook(None, _sum_bucket)
        optimizers, held = [optimizer], set(trunk.parameters())
    optimizers.append(adamw(each for each in model.parameters() if each not in held))
    saw_part = [
        each for each in upper.parameters() if setting.sequence_parallel and not isinstance(each, DTensor)
    ]

    def loss_of(x, labels):
        if trunk:
            x = _moved(trunk(model.first(x) if is_first_split else _own_part(x)), entry, between)
        else:
            x = model.first(x) if is_first_split else _moved(model.first(x), Replicate(), between)
        loss = model.top(_moved(upper(x), between, Replicate()), labels)
        return loss.to_local() if has_vocabulary else loss

    @contextlib.contextmanager
    def context(last):
        with (
            loss_parallel() if has_vocabulary else contextlib.nullcontext(),
            trunk.no_sync() if trunk and not last else contextlib.nullcontext(),
        ):
            yield
        if last and saw_part:
            _sum_together([each.grad for each in saw_part])

    accumulate = _accumulation(loss_of, inputs, setting, context)
    return Trainer(accumulate, optimizers, DDP_WARM_STEPS if trunk else 1)


def _split(module, style):
    parallelize_module(module, _mesh(), style, src_data_rank=None)


def _moved(local, source, target):
    if source == target:
        return local
    return DTensor.from_local(local, _mesh(), [source]).redistribute(placements=[target]).to_local()


def _sum_bucket(_, bucket):
    """The loss is the whole batch's mean, so the trunk's gradients add up where DDP would average them."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def _sum_together(gradients):
    """As in Megatron, norms that saw part of the sequence share one all-reduce. SequenceParallel has one for each."""
    bucket = torch.cat([each.flatten() for each in gradients])
    dist.all_reduce(bucket)
    for each, part in zip(gradients, bucket.split([each.numel() for each in gradients]), strict=True):
        each.copy_(part.view_as(each))
