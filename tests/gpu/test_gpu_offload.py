"""Saved tensors that go through pinned memory on a stream of their own, against plain PyTorch on the CPU."""

import pytest
import torch

from shardplan.validation.full_size import measure
from tests import zoo
from tests.gpu.targets import Target, on_each_target
from tests.gpu.test_gpu_training import FP32, follow_plain_pytorch
from tests.models import llama
from tests.saved_tensors import with_random_fates
from tests.training.oracle import recipe_plan


@on_each_target
@pytest.mark.parametrize("recipe", ["shard=2", "pp=2"])
def test_two_ranks_that_offload_train_as_plain_pytorch_does(target, recipe):
    plan = with_random_fates(recipe_plan(zoo.graph("llama"), recipe, **FP32, micro_batch=1), 0, offloaded=1)
    assert plan.memory.host_bytes > 0
    target.run(follow_plain_pytorch, 2, target, "llama", plan)


def measured_peak(plan):
    torch.cuda.reset_peak_memory_stats()
    return measure(plan, steps=1)["peak_bytes"]


@pytest.mark.gpu
def test_offloading_frees_the_gpus_memory():
    kept = recipe_plan(llama(8), "shard=1", batch=4, seq=2048, micro_batch=4, recompute="none")
    plan = with_random_fates(kept, 0, remade=0, offloaded=1)
    before, after = (Target("cuda", "nccl").run(measured_peak, 1, each)[0] for each in (kept, plan))
    assert before - after == pytest.approx(kept.memory.peak_bytes - plan.memory.peak_bytes, rel=0.1)
