"""One recipe with a technique and without it: the measured gain beside the predicted.

Overlap is measured on a slower link than the race's. At 500 Mbit/s, shaping the link takes all of a rank's one core, so
that nothing can hide behind compute.
"""

from dataclasses import dataclass
from functools import partial

import shardplan
from benchmarks.slow_network.link_ranks import calibrated
from benchmarks.slow_network.models import Job, llama, mixture, vision_transformer
from benchmarks.slow_network.race import FAST
from benchmarks.slow_network.turns import in_turns, plain_losses, wrong_losses

MOST_ERROR = 0.15
SLOWEST = 125


@dataclass(frozen=True)
class Technique:
    job: Job
    options: dict
    option: str
    on: str | bool
    off: str | bool


def _overlap(make, **options):
    return Technique(Job(make, SLOWEST), options, "overlap", "auto", "none")


def _schedule(name):
    return Technique(
        Job(partial(llama, batch=8), FAST), {"recipe": "pp=2", "micro_batch": 2}, "schedule", name, "1f1b"
    )


def _kernel(option, make):
    return Technique(Job(make, FAST), {"recipe": "replicate=2", "micro_batch": 8}, option, True, False)


TECHNIQUES = {
    "pipeline-overlap": _overlap(
        partial(llama, batch=128, vocab=256, width=64, layers=2), recipe="pp=2", micro_batch=16
    ),
    "tp-overlap": _overlap(
        partial(llama, batch=8, vocab=2048, width=512, layers=2), recipe="tp=2", micro_batch=8
    ),
    # On two ranks, the search takes a ring only for attention that is not causal.
    "cp-overlap": _overlap(
        partial(vision_transformer, batch=1, patches=8192, width=64, layers=1), recipe="cp=2"
    ),
    "ep-overlap": _overlap(partial(mixture, batch=16), recipe="replicate=2,ep=2", micro_batch=4),
    "zero-bubble": _schedule("zero-bubble"),
    "dualpipe-v": _schedule("dualpipe-v"),
    "fused-loss": _kernel("fused_loss", partial(llama, batch=16, seq=128, width=128, layers=2)),
    "compile": _kernel("compile", partial(llama, batch=16, seq=128, vocab=256, width=128, layers=4)),
}


def compare_techniques(names, clusters, rounds):
    """Returns the misses."""
    misses = []
    for megabits in dict.fromkeys(TECHNIQUES[name].job.megabits for name in names):
        with calibrated(megabits, clusters) as (ranks, cluster):
            for name in (name for name in names if TECHNIQUES[name].job.megabits == megabits):
                print(f"\n{name}: {TECHNIQUES[name].job}", flush=True)
                try:
                    found = _compare(ranks, cluster, TECHNIQUES[name], rounds)
                except shardplan.ShardplanError as error:
                    found = [str(error)]
                misses += [f"{name}: {miss}" for miss in found]
    return misses


def _compare(ranks, cluster, technique, rounds):
    job, option = technique.job, technique.option
    graph = shardplan.capture(*job.build())
    options = {"precision": "fp32", "recompute": "none", "fused_loss": False} | technique.options
    plans = {
        f"{option}={value}": shardplan.estimate(graph, cluster, **options | {option: value})
        for value in (technique.on, technique.off)
    }
    results = ranks.call(in_turns, job, plans, rounds, timeout=600)
    for label, plan in plans.items():
        print(f"  {label:22} {results[label]}  predicted {1e3 * plan.step_seconds:6.1f} ms  {plan.summary}")
    on, off = plans
    measured, predicted = (
        results[off].seconds / results[on].seconds,
        plans[off].step_seconds / plans[on].step_seconds,
    )
    error = predicted / measured - 1
    print(f"  {measured:.3f} times as fast, and predicted {predicted:.3f} ({error:+.1%})", flush=True)
    misses = wrong_losses(results, plain_losses(job))
    if predicted == 1:
        misses.append(f"{on} is priced just as {off}, so it is not in the plan")
    if abs(error) > MOST_ERROR:
        misses.append(f"the gain is {measured:.3f}, and predicted {predicted:.3f}")
    return misses
