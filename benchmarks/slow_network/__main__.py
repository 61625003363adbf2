"""Calibrates on a slow link between two hosts, plans for it, and races the plans against torch's own ways.

It also races the best plan without a pipeline.

    sudo .venv/bin/python -m benchmarks.slow_network [CASE ...] [--rate 50Mb/s] [--steps 3] [--cluster FILE]

It needs Linux, root and iproute2, and a machine that does nothing else.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

import shardplan
from benchmarks.slow_network.baselines import BASELINES, HYBRIDS
from benchmarks.slow_network.link import UnavailableError, slow_link
from benchmarks.slow_network.models import CASES
from benchmarks.slow_network.race import race, unsharded_loss
from shardplan.inputs.units import parse_bandwidth

MOST_ERROR, LEAST_BEST_SPEEDUP = 0.2, 1.2
TIE = 0.02  # medians this close count as equal
FLAT = "planner, with no pipeline"
RECIPES = ("replicate=4", "replicate=2,shard=2,zero=1")


def run_case(link, name, cluster, steps):
    """Gives the misses, and how many times faster the plan is than the best baseline."""
    case = CASES[name]
    graph = shardplan.capture(*case.build())
    options = {"precision": "fp32", "micro_batch": case.micro_batch}
    plans = {
        "planner": shardplan.plan(graph, cluster, **options),
        FLAT: shardplan.plan(graph, cluster, stages=1, **options),
    }
    plans |= {recipe: shardplan.estimate(graph, cluster, recipe=recipe, **options) for recipe in RECIPES}
    ours = plans["planner"]
    print(
        f"\n{name}: {ours.workload.parameter_count:,} parameters, batch {case.batch}. {ours.summary}",
        flush=True,
    )
    print(f"  With no pipeline: {plans[FLAT].summary}", flush=True)
    results = race(link, case, plans | dict.fromkeys(BASELINES | HYBRIDS), steps)
    misses, loss = [], unsharded_loss(case, steps)
    for label, result in results.items():
        line = f"  {label:28} {result.seconds:6.3f} s ({min(result.times):.3f} to {max(result.times):.3f})"
        line += f" {result.crossed_bytes / 1e6:6.2f} MB"
        if label in plans:
            error = plans[label].step_seconds / result.seconds - 1
            line += f"  predicted {plans[label].step_seconds:.3f} s ({error:+.1%})"
            misses += [f"{name}: the prediction for {label} is {error:+.0%} off"] * (abs(error) > MOST_ERROR)
        if abs(result.loss / loss - 1) > 1e-4:
            misses.append(f"{name}: {label} ends with a loss of {result.loss}, and plain PyTorch with {loss}")
        print(line)
    best, hybrid = (min(kind, key=lambda label: results[label].seconds) for kind in (BASELINES, HYBRIDS))
    speedups = {label: results[label].seconds / results["planner"].seconds for label in (FLAT, best, hybrid)}
    for label, speedup in speedups.items():
        print(f"  The plan is {speedup:.2f} times as fast as: {label}", flush=True)
    if ours.pipeline and speedups[FLAT] < 1 + TIE:
        misses.append(f"{name}: the pipeline is no faster than the best plan without one")
    return misses + [f"{name}: the plan is slower than {best}"] * (speedups[best] < 1 - TIE), speedups[best]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--rate", default="50Mb/s", help="of the link, in each direction")
    parser.add_argument("--steps", type=int, default=3, help="to time")
    parser.add_argument("--cluster", type=Path, help="keeps the calibration, which is reused if it is there")
    asked = parser.parse_args()
    if asked.steps < 1 or set(asked.cases) - set(CASES):
        parser.error(f"give at least one step, and cases among {', '.join(CASES)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the namespaces are removed
    with (
        tempfile.TemporaryDirectory() as folder,
        slow_link(8 * parse_bandwidth(asked.rate, "the rate")) as link,
    ):
        cluster = (asked.cluster or Path(folder, "cluster.yaml")).resolve()
        if not cluster.exists():
            link.torchrun("-m", "shardplan_service", "calibrate", "-o", cluster)
        print(cluster.read_text(), flush=True)
        outcomes = [run_case(link, name, cluster, asked.steps) for name in asked.cases or CASES]
    misses = [miss for found, _ in outcomes for miss in found]
    if not asked.cases and max(speedup for _, speedup in outcomes) < LEAST_BEST_SPEEDUP:
        misses.append(f"No plan is {LEAST_BEST_SPEEDUP} times as fast as the best baseline")
    return "\n".join(misses) or 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UnavailableError, shardplan.ShardplanError) as error:
        sys.exit(str(error))
