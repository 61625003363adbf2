"""What the ranks run: one contender on trial, or several in turns.

A contender is a Plan, a Setting, or a function from a model and its inputs to a Trainer.
"""

import contextlib
import math
import statistics
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from benchmarks.slow_network.contenders import Kind, Setting, adamw, planned, recompute
from benchmarks.slow_network.link import crossed_bytes
from benchmarks.slow_network.live_bytes import counting_bytes
from benchmarks.slow_network.pipeline_rivals import SCHEDULES, pipeline
from benchmarks.slow_network.sharded_rivals import ddp, fsdp, tensor_parallel
from shardplan import Plan
from shardplan.compat.distributed import keep_gloo_from_preempting

RIVALS = {Kind.DDP: ddp, Kind.FSDP: fsdp, Kind.TP: tensor_parallel, Kind.HYBRID: tensor_parallel}
RIVALS |= dict.fromkeys(SCHEDULES, pipeline)
ROUNDS = 15
CHECKED_STEPS, LOSS_TOLERANCE = 3, 1e-4
FIRST_ROUNDS, FINALISTS, CLOSE = 2, 3, 1.1
"""After the first rounds, only the fastest few rivals go on, and any other that is close to the fastest."""


@dataclass
class Result:
    times: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    """Of every step, also those that warmed up."""
    crossed_bytes: float = 0
    """In the last step and one direction, headers included."""

    @property
    def seconds(self):
        return statistics.median(self.times)

    def __str__(self):
        spread = f"{1e3 * min(self.times):.0f} to {1e3 * max(self.times):.0f} in {len(self.times)}"
        return f"{1e3 * self.seconds:6.1f} ms {f'({spread})':20} {self.crossed_bytes / 1e6:5.1f} MB"


def make_trainer(contender, model, inputs):
    if isinstance(contender, Plan):
        return planned(contender, model, inputs)
    if isinstance(contender, Setting):
        recompute(model.blocks[: contender.checkpointed])
        return RIVALS[contender.kind](contender, model, inputs)
    return contender(model, inputs)


def _over_ranks(number, operation):
    dist.all_reduce(tensor := torch.tensor(number, dtype=torch.float64), operation)
    return tensor.item()


def _step(trainer, result):
    """Times a whole step, from when all ranks are ready until all are done."""
    before = sum(crossed_bytes())
    dist.barrier()
    started = time.perf_counter()
    loss = trainer.step()
    dist.barrier()
    result.times.append(_over_ranks(time.perf_counter() - started, dist.ReduceOp.MAX))
    result.crossed_bytes = (sum(crossed_bytes()) - before) / 2
    result.losses.append(_over_ranks(loss, dist.ReduceOp.SUM))


def _warmed(job, contender):
    trainer, result = make_trainer(contender, *job.build()), Result()
    keep_gloo_from_preempting()  # as shardplan does for its own groups, so that the rivals gain from it too
    for _ in range(trainer.warm_steps):
        _step(trainer, result)
    return trainer, Result(losses=result.losses)


def _trial(job, contender, again_under, peak_of):
    trainer, result = _warmed(job, contender)
    peak = int(_over_ranks(peak_of(trainer.step), dist.ReduceOp.MAX)) if peak_of else 0
    if again_under is None:
        return math.nan, peak
    _step(trainer, result)
    if result.seconds < again_under and peak <= (job.memory_limit or 0):
        _step(trainer, result)
    return min(result.times), peak


def trial(job, contender, again_under=None):
    """A step's seconds and, under a limit, the fullest rank's peak bytes in another step.

    A step faster than `again_under` is timed twice. Without it, none is timed.
    """
    _ = job.example  # so that it is not counted
    with counting_bytes() if job.memory_limit else contextlib.nullcontext() as peak_of:
        return _trial(job, contender, again_under, peak_of)


def in_turns(job, contenders, rounds=ROUNDS, *, may_drop=()):
    """Each named contender's Result. A round has one step of each, and each round starts with another."""
    trainers, results = {}, {}
    for name, contender in contenders.items():
        trainers[name], results[name] = _warmed(job, contender)
    running = list(contenders)
    for number in range(rounds):
        if number == FIRST_ROUNDS and may_drop:
            fastest = sorted(min(results[name].times) for name in may_drop)[:FINALISTS]
            cutoff = max(fastest[-1], CLOSE * fastest[0])
            running = [name for name in running if name not in may_drop or min(results[name].times) <= cutoff]
        running = running[1:] + running[:1]
        for name in running:
            _step(trainers[name], results[name])
    return results


def plain_losses(job, steps=CHECKED_STEPS):
    """The losses of the first steps of plain PyTorch in one process."""
    model, inputs = job.build()
    optimizer, losses = adamw(model.parameters()), []
    for _ in range(steps):
        (loss := model(*inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def wrong_losses(results, expected):
    """A line for each contender whose first losses are not plain PyTorch's."""
    return [
        f"{name} has the losses {result.losses[: len(expected)]}, and plain PyTorch {expected}"
        for name, result in results.items()
        if not all(
            math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in zip(result.losses, expected, strict=False)
        )
    ]
