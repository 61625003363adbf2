"""Imported by validation ranks: breaks the runtime in the way that SHARDPLAN_TEST_FAULT names."""

import os
import time
from pathlib import Path

from shardplan.runtime.training import edges

FAULT, RANK = os.environ.get("SHARDPLAN_TEST_FAULT"), os.environ.get("RANK")
run_steps = edges.run_steps


def faulty(local, shape, source, steps, groups):
    kinds = [step.kind for step in steps]
    if FAULT == "dropped reduction" and kinds == ["all_reduce"] and len(shape) > 1:
        return local
    if RANK == "2" and "all_gather" in kinds:
        if FAULT == "raises":
            raise ValueError("the fault of rank 2")
        if FAULT == "exits":
            os._exit(7)
        if FAULT == "sleeps":
            time.sleep(3600)
    result = run_steps(local, shape, source, steps, groups)
    if FAULT == "swapped shard" and kinds == ["all_gather"]:
        return result.roll(result.shape[1] // 2, 1)
    return result


if RANK is not None:
    edges.run_steps = faulty
    Path(os.environ["SHARDPLAN_TEST_PIDS"], str(os.getpid())).touch()
