"""shardplan's runtime against torch's own, on the same recipe, cuts and micro-batches.

The link is the fast one, where a runtime's own costs show most.
"""

from dataclasses import replace
from functools import partial

import shardplan
from benchmarks.slow_network.contenders import EmbeddingSplit, Kind, Setting
from benchmarks.slow_network.link_ranks import calibrated
from benchmarks.slow_network.race import JOBS, LEAST
from benchmarks.slow_network.turns import in_turns, plain_losses, wrong_losses

JOB, OURS = JOBS["llama16-fast"], "shardplan"
STAGES = {"recipe": "pp=2", "micro_batch": 4, "schedule": "1f1b"}
RECIPES = {
    "ddp": ({"recipe": "replicate=2", "micro_batch": 8}, [Setting(Kind.DDP, bucket_mb=mb) for mb in (4, 25)]),
    "fsdp": ({"recipe": "shard=2", "micro_batch": 8}, [Setting(Kind.FSDP, reshard_after_forward=True)]),
    "tp": ({"recipe": "tp=2", "micro_batch": 16}, [Setting(Kind.TP, embedding=EmbeddingSplit.VOCABULARY)]),
    "1f1b": (STAGES, [Setting(Kind.ONE_F_ONE_B)]),
    "interleaved": (STAGES | {"interleave": 2}, [Setting(Kind.INTERLEAVED)]),
    "zero-bubble": (STAGES | {"schedule": "zero-bubble"}, [Setting(Kind.ZERO_BUBBLE)]),
}
"""The options of `estimate`, and torch's settings, of which the fastest counts."""


def compare_recipes(names, clusters, rounds):
    """Returns the misses."""
    misses, graph, expected = [], shardplan.capture(*JOB.build()), plain_losses(JOB)
    with calibrated(JOB.megabits, clusters) as (ranks, cluster):
        print(JOB)
        estimate = partial(
            shardplan.estimate, graph, cluster, precision="fp32", recompute="none", fused_loss=False
        )
        for name in names:
            options, settings = RECIPES[name]
            try:
                plan = estimate(**options)
                cuts = tuple(plan.pipeline.cuts) if plan.pipeline else ()
                theirs = [replace(each, micro_batches=plan.passes, cuts=cuts) for each in settings]
                theirs = {f"{each.kind}, {each}": each for each in theirs}
                results = ranks.call(in_turns, JOB, {OURS: plan} | theirs, rounds)
            except shardplan.ShardplanError as error:
                misses.append(f"{name}: {error}")
                continue
            speedup = min(results[label].seconds for label in theirs) / results[OURS].seconds
            print(
                f"\n{name}: {speedup:.3f} times as fast as torch; predicted {1e3 * plan.step_seconds:.1f} ms"
            )
            for label, result in results.items():
                print(f"  {result}  {label}", flush=True)
            misses += [f"{name}: {miss}" for miss in wrong_losses(results, expected)]
            if speedup < LEAST:
                misses.append(f"{name}: shardplan is {speedup:.3f} times as fast as torch, under {LEAST}")
    return misses
