"""The unhinted plan against the best of torch's own ways, each tuned."""

import json
import statistics
from functools import partial

import shardplan
from benchmarks.slow_network.contenders import Setting, half_alone
from benchmarks.slow_network.link_ranks import calibrated
from benchmarks.slow_network.models import Job, llama, vision_transformer, wide_top
from benchmarks.slow_network.tuning import tune
from benchmarks.slow_network.turns import in_turns, plain_losses, trial, wrong_losses

LEAST_MEAN, LEAST = 1.15, 0.97
SLOW, FAST, MIB = 500, 10_000, 2**20
PLAN, YARDSTICK = "The plan", "Half the work, alone"
JOBS = {
    "llama4-slow": Job(partial(llama, batch=4), SLOW),
    "llama16-slow": Job(partial(llama, batch=16), SLOW),
    "wide-slow": Job(partial(wide_top, batch=8), SLOW),
    "long-tight": Job(partial(llama, batch=4, seq=256), SLOW, 112 * MIB),
    "llama16-fast": Job(partial(llama, batch=16), FAST),
    "wide-fast": Job(partial(wide_top, batch=8), FAST),
    "vit-fast": Job(partial(vision_transformer, batch=32), FAST),
    "llama16-tight": Job(partial(llama, batch=16), FAST, 96 * MIB),
}


def race(names, clusters, rounds, tuned_file, tuning_seconds, hints):
    """Returns the misses. `hints` maps the labels of further plans to their options."""
    misses, speedups, ceilings = [], {}, {}
    for megabits in dict.fromkeys(JOBS[name].megabits for name in names):
        with calibrated(megabits, clusters) as (ranks, cluster):
            for name in (name for name in names if JOBS[name].megabits == megabits):
                print(f"\n{name}: {JOBS[name]}", flush=True)
                try:
                    rivals = _tuned(ranks, JOBS[name], tuned_file, tuning_seconds)
                    speedups[name], ceilings[name], found = final(
                        ranks, JOBS[name], cluster, rivals, rounds, hints
                    )
                except shardplan.ShardplanError as error:
                    found = [str(error)]
                misses += [f"{name}: {miss}" for miss in found]
    print("\nThe best rival's time over the plan's, and over that of half the work alone:")
    for name, speedup in speedups.items():
        print(f"  {name:16} {speedup:.3f} {ceilings[name]:.3f}")
        if speedup < LEAST:
            misses.append(f"{name}: the plan is {speedup:.3f} times as fast as the best rival, under {LEAST}")
    if speedups:
        mean, ceiling = (statistics.geometric_mean(each.values()) for each in (speedups, ceilings))
        print(
            f"  Geometric mean of {len(speedups)} of the {len(JOBS)} jobs: {mean:.3f} {ceiling:.3f}",
            flush=True,
        )
        if set(names) == set(JOBS) and mean < LEAST_MEAN:
            misses.append(f"The geometric mean is {mean:.3f}, under {LEAST_MEAN}")
    return misses


def _tuned(ranks, job, file, seconds):
    saved = json.loads(file.read_text()) if file and file.exists() else {}
    if str(job) not in saved:
        saved[str(job)] = [setting.to_dict() for setting in tune(ranks, job, seconds)]
        if file:
            file.write_text(json.dumps(saved, indent=1) + "\n")
    return list(map(Setting.from_dict, saved[str(job)]))


def _plans(job, cluster, hints):
    graph, given = shardplan.capture(*job.build()), {"precision": "fp32", "memory_limit": job.memory_limit}
    plans = {PLAN: shardplan.plan(graph, cluster, **given)}
    for label, options in hints.items():
        options = given | options
        make = shardplan.estimate if options.pop("estimate", False) else shardplan.plan
        try:
            plans[label] = make(graph, cluster, **options)
        except shardplan.ShardplanError as error:
            print(f"  {label} gives no plan: {error}")
    return plans


def final(ranks, job, cluster, settings, rounds, hints):
    """How many times as fast the plan and the yardstick are as the best rival, and the misses."""
    plans, rivals = _plans(job, cluster, hints), {str(setting.kind): setting for setting in settings}
    peaks, misses = {}, []
    if job.memory_limit:
        peaks = {name: ranks.call(trial, job, each)[1] for name, each in (plans | rivals).items()}
        for name in [name for name in rivals if peaks[name] > job.memory_limit]:
            print(f"  {name} is out, with a peak of {peaks[name] / MIB:.1f} MiB: {rivals.pop(name)}")
        if peaks[PLAN] > job.memory_limit:
            misses.append(f"the plan's peak of {peaks[PLAN] / MIB:.2f} MiB is over the limit")
    if not rivals:
        raise shardplan.ShardplanError("no rival can run this job")
    everyone = plans | rivals | {YARDSTICK: half_alone}
    results = ranks.call(partial(in_turns, may_drop=list(rivals)), job, everyone, rounds, timeout=600)
    for name, result in sorted(results.items(), key=lambda item: item[1].seconds):
        peak = f" {peaks[name] / MIB:6.1f} MiB" if name in peaks else ""
        print(f"  {name:24} {result}{peak}  {rivals.get(name, '')}")
    for name, plan in plans.items():
        error = plan.step_seconds / results[name].seconds - 1
        cuts = f", {plan.pipeline.schedule} with cuts {plan.pipeline.cuts}" if plan.pipeline else ""
        print(f"  {name}: {plan.summary}; {plan.passes} micro-batches, recompute {plan.recompute}{cuts}")
        print(
            f"    Predicted {1e3 * plan.step_seconds:.1f} ms ({error:+.1%}), {plan.memory.peak_bytes / MIB:.1f} MiB"
        )
    best = min(rivals, key=lambda name: results[name].seconds)
    speedup = results[best].seconds / results[PLAN].seconds
    print(f"  The plan is {speedup:.3f} times as fast as {best}", flush=True)
    ceiling = results[best].seconds / results.pop(YARDSTICK).seconds
    return speedup, ceiling, misses + wrong_losses(results, plain_losses(job))
