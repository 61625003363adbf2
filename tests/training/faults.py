"""Breaks the runtime. Imported by validation ranks, it does so in the way that SHARDPLAN_TEST_FAULT names."""

import os
import time
from pathlib import Path

import torch.distributed as dist

from shardplan.runtime.training import edges


def install(fault):
    """Faults that stop a rank strike rank 1."""
    run_steps = edges.run_steps

    def faulty(local, shape, source, steps, groups):
        kinds = [step.kind for step in steps]
        if fault == "dropped reduction" and kinds == ["all_reduce"] and len(shape) > 1:
            return local
        if dist.get_rank() == 1 and "all_gather" in kinds:
            if fault == "raises":
                raise ValueError("the fault of rank 1")
            if fault == "exits":
                os._exit(7)
            if fault == "sleeps":
                Path(os.environ["SHARDPLAN_TEST_PIDS"], "asleep").touch()
                time.sleep(3600)
        result = run_steps(local, shape, source, steps, groups)
        if fault == "swapped shard" and kinds == ["all_gather"]:
            return result.roll(result.shape[1] // 2, 1)
        return result

    edges.run_steps = faulty


if "RANK" in os.environ and "SHARDPLAN_TEST_FAULT" in os.environ:
    install(os.environ["SHARDPLAN_TEST_FAULT"])
    Path(os.environ["SHARDPLAN_TEST_PIDS"], str(os.getpid())).touch()
