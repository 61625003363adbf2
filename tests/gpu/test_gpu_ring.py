"""Ring attention with the device's own fused kernels, against plain PyTorch on the CPU."""

import pytest
import torch

import shardplan
from shardplan.validation.tf32 import turn_off_tf32
from tests.gpu.targets import on_each_target
from tests.training.oracle import whole_tensors
from tests.training.rings import Attending, ring_plan

pytestmark = on_each_target


def compare_gradients(inputs, cases):
    turn_off_tf32()
    for sizes, plan, tolerance in cases:
        plain, sharded = Attending(*sizes), shardplan.parallelize(Attending(*sizes), plan)
        plain(**inputs).backward()
        shardplan.accumulate(sharded, inputs)
        found = whole_tensors(sharded, lambda parameter: parameter.grad)
        for name, parameter in plain.named_parameters():
            assert (found[name].cpu() - parameter.grad).norm() < tolerance * parameter.grad.norm(), name


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16-mixed", 0.03)])
def test_a_ring_of_grouped_heads_gives_plain_pytorchs_gradients(target, precision, tolerance):
    """On a GPU, float32 takes the memory-efficient kernel, which pads these 50 queries, and bfloat16 takes flash."""
    inputs, cases = {"x": torch.randn(2, 100, 32)}, []
    for causal in (True, False):
        sizes = 32, 4, 2, 64, causal
        graph = shardplan.capture(Attending(*sizes), inputs)
        cases.append((sizes, ring_plan(graph, "cp=2", precision=precision, recompute="none"), tolerance))
    target.run(compare_gradients, 2, inputs, cases)
