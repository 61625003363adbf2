"""The schedules of torch.distributed.pipelining on two ranks."""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from benchmarks.slow_network.contenders import Kind, Trainer, adamw

SCHEDULES = {
    Kind.ONE_F_ONE_B: (pipelining.Schedule1F1B, [2]),
    Kind.INTERLEAVED: (pipelining.ScheduleInterleaved1F1B, [2, 4, 6, 8]),
    Kind.ZERO_BUBBLE: (pipelining.ScheduleInterleavedZeroBubble, [2, 4, 6, 8]),
    Kind.ZBV: (pipelining.ScheduleZBVZeroBubble, [4]),
    Kind.DUALPIPE_V: (pipelining.ScheduleDualPipeV, [4]),
}
"""Each with the numbers of chunks that it can take."""


class Chunk(nn.Module):
    """The last chunk returns the loss. If it returned the logits, torch would keep them until their backward."""

    def __init__(self, layers, top=None):
        super().__init__()
        self.layers, self.top = nn.Sequential(*layers), top

    def forward(self, x, labels):
        x = self.layers(x)
        if self.top:
            return self.top(x, labels)
        return (
            x if x._base is None else x.clone()
        )  # a split backward detaches it in place, which no view allows


def rank_of(kind, chunk):
    return min(chunk, 3 - chunk) if kind in (Kind.ZBV, Kind.DUALPIPE_V) else chunk % 2


def make_schedule(kind, chunks, micro_batches):
    """Of this rank's chunks. Raises ValueError if the schedule cannot take so many micro-batches."""
    stages = [
        pipelining.PipelineStage(chunk, index, len(chunks), torch.device("cpu"))
        for index, chunk in enumerate(chunks)
        if rank_of(kind, index) == dist.get_rank()
    ]
    return SCHEDULES[kind][0](
        stages[0] if kind is Kind.ONE_F_ONE_B else stages,
        micro_batches,
        loss_fn=lambda loss, _: loss / micro_batches,
        scale_grads=False,  # which would be one more pass over all gradients
    )


def pipeline(setting, model, inputs):
    layers = [model.first, *model.blocks]
    spans = list(pairwise([0, *(cut + 1 for cut in setting.cuts), None]))
    chunks = [Chunk(layers[start:stop], None if stop else model.top) for start, stop in spans]
    schedule = make_schedule(setting.kind, chunks, setting.micro_batches)
    own = nn.ModuleList(each for i, each in enumerate(chunks) if rank_of(setting.kind, i) == dist.get_rank())
    first, labels = inputs[:1] if dist.get_rank() == 0 else (), inputs[1]

    def accumulate():
        losses = []
        schedule.step(*first, labels=labels, target=labels, losses=losses, return_outputs=False)
        return sum((loss.item() for loss in losses), 0.0)

    return Trainer(accumulate, [adamw(own.parameters())])
