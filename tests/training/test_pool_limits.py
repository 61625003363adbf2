"""On a mixed cluster, each stage of a call is held to the memory of its own device."""

import pytest
import torch
from torch import nn

import shardplan
from tests.ranks import on_ranks

INPUTS = (torch.ones(4096, 64),)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(4))
        )

    def forward(self, x):
        return self.layers(x).mean()


def filling(graph, *shares):
    """A plan whose stages take these shares of their devices."""

    def estimate(memories):
        levels = [{"size": 1, "bandwidth": "1 GB/s"}]
        pools = [{"device": {"preset": "cpu", "memory": each}, "levels": levels} for each in memories]
        options = {"recipe": "pp=2", "micro_batch": 1024, "recompute": "none", "precision": "fp32"}
        return shardplan.estimate(graph, cluster={"pools": pools}, **options)

    stages = estimate(["1 GiB"] * 2).pipeline.stages
    return estimate([int(stage.peak_bytes / share) for stage, share in zip(stages, shares, strict=True)])


def hooked(plan, layer):
    model = shardplan.parallelize(Stack(), plan)
    model.layers[layer].register_forward_hook(lambda module, args, output: output.tanh().tanh().tanh())
    return model


def hooked_steps(roomy, full):
    shardplan.accumulate(hooked(roomy, 0), INPUTS)
    model = hooked(full, 2)
    with pytest.raises(shardplan.InputError, match="no longer fits"):
        shardplan.accumulate(model, INPUTS)
    model(INPUTS[0][:64]).backward()


def test_a_call_may_make_another_stage_the_fullest():
    graph = shardplan.capture(Stack(), INPUTS)
    roomy, full = filling(graph, 0.55, 0.56), filling(graph, 0.9, 0.89)
    assert roomy.fits and full.fits and roomy.memory.limit_bytes < full.memory.limit_bytes
    on_ranks(hooked_steps, 2, roomy, full)
