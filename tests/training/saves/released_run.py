"""The run that wrote released_save/: `python released_run.py released_save`, with release 2be3d3a on the path.

Give a relative folder, since the save's metadata records it.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import shardplan
from shardplan.runtime.local_ranks import run_on_ranks

STEPS = 2
FOLDER = Path(__file__).parent / "released_save"


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.fc.weight.data, self.fc.bias.data = torch.arange(12.0).sin().view(3, 4), torch.arange(3.0)
        self.register_buffer("gain", torch.tensor([0.5, 1.0, 2.0]))

    def forward(self, x):
        return (self.fc(x) * self.gain).square().mean()


def batch(step):
    return ((torch.arange(16.0) + step).cos().view(4, 4),)


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        model(*batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def make_plan(recipe="shard=2"):
    graph = shardplan.capture(Tiny(), batch(0))
    return shardplan.estimate(graph, cluster="cpu:2", recipe=recipe, precision="fp32")


def write(folder, plan):
    model = shardplan.parallelize(Tiny(), plan)
    optimizer, scheduler = make_optimizer(model)
    train(model, optimizer, scheduler, range(STEPS))
    extra = {"step": STEPS, "scheduler": scheduler.state_dict(), "seen": torch.tensor([3, 1, 4])}
    shardplan.save(folder, model, optimizer, extra=extra)


if __name__ == "__main__":
    run_on_ranks(write, 2, sys.argv[1], make_plan())
