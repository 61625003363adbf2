"""What takes part in a race: a plan, or one of torch's own ways with its settings."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardplan

ADAMW = {"lr": 1e-4, "fused": True}


class Kind(StrEnum):
    DDP = "DDP"
    FSDP = "FSDP2"
    TP = "TP"
    HYBRID = "DDP under TP"
    ONE_F_ONE_B = "1F1B"
    INTERLEAVED = "Interleaved 1F1B"
    ZERO_BUBBLE = "Interleaved zero-bubble"
    ZBV = "ZBV zero-bubble"
    DUALPIPE_V = "DualPipeV"


class EmbeddingSplit(StrEnum):
    NONE = "none"
    VOCABULARY = "vocabulary"
    WIDTH = "width"


@dataclass(frozen=True)
class Setting:
    """One way to run a rival. A kind reads only the fields that concern it."""

    kind: Kind
    micro_batches: int = 1
    checkpointed: int = 0
    """The first so many blocks are recomputed."""
    cuts: tuple[int, ...] = ()
    """The first block of each chunk but the first. A chunk may have only the first layer, or only the top."""
    bucket_mb: int = 4
    zero: bool = False
    """ZeroRedundancyOptimizer updates what DDP holds."""
    one_group: bool = False
    """FSDP2 gathers the whole model at once."""
    reshard_after_forward: bool = False
    reduce_each: bool = False
    """FSDP2 reduces gradients and frees weights after every micro-batch, not only after the last."""
    sequence_parallel: bool = False
    embedding: EmbeddingSplit = EmbeddingSplit.NONE
    data_blocks: int = 0
    """The first so many blocks are data parallel, and the rest tensor parallel."""

    def __str__(self):
        changed = [each.name for each in fields(self)[1:] if getattr(self, each.name) != each.default]
        return " ".join(f"{name}={getattr(self, name)}" for name in changed) or "defaults"

    def to_dict(self):
        return asdict(self)

    @classmethod
    def from_dict(cls, saved):
        typed = {"kind": Kind, "cuts": tuple, "embedding": EmbeddingSplit}
        return cls(**saved | {name: convert(saved[name]) for name, convert in typed.items()})


@dataclass(frozen=True)
class Trainer:
    """A contender on one rank."""

    accumulate: Callable[[], float]
    """Runs forward and backward on the batch. The ranks' results add up to the loss."""
    optimizers: list[torch.optim.Optimizer]
    warm_steps: int = 1

    def step(self):
        loss = self.accumulate()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss


def adamw(parameters):
    """Torch's tensor parallelism leaves norms as plain tensors, which a fused step cannot mix with DTensors."""
    groups = {}
    for parameter in parameters:
        groups.setdefault(type(parameter.data), []).append(parameter)
    return torch.optim.AdamW([{"params": group} for group in groups.values()], **ADAMW)


def recompute(blocks):
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def half_alone(model, inputs):
    """No way to train, but a yardstick: half the batch and every other weight's update, with nothing sent."""
    half, by_size = [t.chunk(2)[dist.get_rank()] for t in inputs], sorted(model.parameters(), key=torch.numel)

    def accumulate():
        model.zero_grad()
        (loss := model(*half)).backward()
        return loss.item() / 2

    return Trainer(accumulate, [adamw(by_size[::2])])


def planned(plan, model, inputs):
    model = shardplan.parallelize(model, plan, check=False)
    ranks = dist.get_world_size()
    return Trainer(lambda: shardplan.accumulate(model, inputs).item() / ranks, [adamw(model.parameters())])
