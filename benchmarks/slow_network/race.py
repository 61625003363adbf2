"""Trains a case on the link's four ranks in several ways, and counts seconds and bytes."""

import pickle
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardplan
from benchmarks.slow_network.baselines import BASELINES, HYBRIDS
from benchmarks.slow_network.link import ADDRESSES, PORT, crossed_bytes
from shardplan.runtime.local_ranks import Rendezvous, run_on_ranks


@dataclass(frozen=True)
class Result:
    times: list[float]
    crossed_bytes: float
    """In one step and one direction, headers included."""
    loss: float
    """Of the last step."""

    @property
    def seconds(self):
        return statistics.median(self.times)


def race(link, case, contenders, steps):
    """`contenders` maps names to Plans, or to None for a baseline of that name. One more step warms each up."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "race")
        file.write_bytes(pickle.dumps((case, contenders, steps)))
        link.python(lambda index: ["-c", f"from {__name__} import host; host()", file, index])
        return pickle.loads(file.with_suffix(".results").read_bytes())


def host():
    file, index = Path(sys.argv[1]), int(sys.argv[2])
    preload = [__name__, "shardplan.runtime.module.parallelized", "torch._dynamo"]
    meeting = Rendezvous(ADDRESSES[0], PORT, 2, index)
    results = run_on_ranks(_rank, 2, file.read_bytes(), timeout=1800, preload=preload, rendezvous=meeting)
    if index == 0:
        file.with_suffix(".results").write_bytes(pickle.dumps(results[0]))


def _rank(job):
    case, contenders, steps = pickle.loads(job)
    results = {}
    for name, plan in contenders.items():
        model, inputs = case.build()
        if plan:
            accumulate = partial(
                shardplan.accumulate, shardplan.parallelize(model, plan, check=False), inputs
            )
        else:
            accumulate = partial((BASELINES | HYBRIDS)[name](model).accumulate, inputs, case.micro_batch)
        results[name] = _train(model, accumulate, steps)
    dist.barrier()
    return results


def _train(model, accumulate, steps):
    optimizer, times, counts = _optimizer(model), [], []
    for _ in range(steps + 1):
        dist.barrier()
        started, before = time.perf_counter(), sum(crossed_bytes())
        loss = accumulate()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        times.append(time.perf_counter() - started)
        counts.append((sum(crossed_bytes()) - before) / 2)
    mean = torch.tensor(float(loss) / dist.get_world_size())
    dist.all_reduce(mean)
    return Result(times[1:], statistics.median(counts[1:]), mean.item())


def _optimizer(model):
    """Torch's tensor parallelism leaves norms as plain tensors, which a fused step cannot mix with DTensors."""
    groups = {}
    for parameter in model.parameters():
        groups.setdefault(type(parameter.data), []).append(parameter)
    return torch.optim.AdamW([{"params": group} for group in groups.values()], 1e-4, fused=True)


def unsharded_loss(case, steps):
    """What every contender's last loss should be."""
    model, inputs = case.build()
    optimizer = _optimizer(model)
    for _ in range(steps):
        model(*inputs).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(*inputs).item()
