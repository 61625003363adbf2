"""Compares shardplan's predictions with published measurements: python -m benchmarks.predictions

Each run goes through `shardplan.estimate`, with constants that were fitted without its family of models.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np

import shardplan
from benchmarks.predictions import published, timings
from benchmarks.predictions.constants import FOLDS_FILE, KERNELS, LINKS, launchers_with, tables
from benchmarks.predictions.published import GIB, Run
from benchmarks.predictions.steps import workload_for
from shardplan.cluster.presets import presets_with

SHARDING = ("dp", "tp", "pp", "cp", "micro_batch")


@dataclass(frozen=True)
class Result:
    run: Run
    seconds: float
    low: float
    high: float
    peak_bytes: int
    fits: bool

    @property
    def error(self) -> float:
        return self.seconds / self.run.seconds - 1


def predict(run: Run, folds: dict) -> Result:
    constants = folds["all"] | folds.get(run.fold, {})
    fitted = tables(constants)
    cluster = run.cluster(presets_with(fitted), constants["slow_h100.peak"])
    # The baselines beside an estimate, and folding its graph anew, take most of its time and change no figure.
    with (
        launchers_with(fitted),
        patch("shardplan.search.baselines.baselines", return_value=[]),
        patch("shardplan.request.make_workload", workload_for),
    ):
        plan = shardplan.estimate(run.graph, cluster, **run.options)
    return Result(run, plan.step_seconds, *plan.step_seconds_range, plan.memory.peak_bytes, plan.fits)


def spread(errors: Iterable[float]) -> str:
    errors = np.array(list(errors))
    median, tail = np.quantile(abs(errors), [0.5, 0.9])
    return f"{len(errors):4} rows, median {median:5.1%}, 90th percentile {tail:5.1%}, bias {np.median(errors):+.1%}"


def grouped(results: Sequence[Result], key) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result.run)].append(result)
    return dict(sorted(groups.items()))


def report_steps(results: Sequence[Result]) -> None:
    print("Step time")
    for source, some in grouped(results, lambda run: run.source).items():
        inside = np.mean([r.low <= r.run.seconds <= r.high for r in some])
        print(f"  {source:14}{spread(r.error for r in some)}, in the range {inside:.0%}")
    for source, some in grouped(results, lambda run: run.row["source"]).items():
        if source.startswith("vtrain"):
            print(f"  {source:14}{spread(r.error for r in some)}")
    print(f"  {'all':14}{spread(r.error for r in results)}")
    for result in sorted(results, key=lambda r: -abs(r.error))[:8]:
        print(f"  {result.run.row['id']}: {result.error:+.0%}, {describe(result.run)}")


def describe(run: Run) -> str:
    return " ".join(f"{key}={run.row[key]}" for key in ("model", "gpu", "seq", *SHARDING, "precision"))


def report_trends(results: Sequence[Result]) -> None:
    """A mistake in a pipeline's model would show as a bias that grows along one of these."""
    keys = {
        "stages": lambda run: run.count("pp"),
        "passes for each stage, at least": lambda run: (
            2.0 ** math.floor(math.log2(run.passes / run.count("pp")))
        ),
        "micro-batch": lambda run: run.micro_batch,
    }
    for source, rows in grouped(results, lambda run: run.row["source"]).items():
        for name, key in keys.items() if source.startswith("vtrain") else ():
            print(f"{source} by {name}")
            for value, some in grouped(rows, key).items():
                print(f"  {value:<14g}{spread(r.error for r in some)}")


def report_choice(results: Sequence[Result]) -> None:
    losses, misses = defaultdict(list), []
    for group in grouped(results, lambda run: run.row["group"]).values():
        if len({tuple(r.run.row[key] for key in SHARDING) for r in group}) < 3:
            continue
        best = min(group, key=lambda r: r.run.seconds)
        ours = min(group, key=lambda r: r.seconds)
        thumb = min(group, key=lambda r: (-r.run.count("dp"), r.run.count("tp"), -r.run.micro_batch))
        for name, chosen in (("shardplan", ours), ("rule of thumb", thumb)):
            losses[name].append(chosen.run.seconds / best.run.seconds - 1)
        misses.append((losses["shardplan"][-1], ours.run, best.run))
    chosen, fastest = (sum(miss[place].is_pipelined for miss in misses) for place in (1, 2))
    print(f"Choice, in {len(misses)} groups; a pipeline is chosen in {chosen}, and is the best in {fastest}")
    for name, lost in losses.items():
        print(
            f"  {name:14}loses {np.mean(lost):.2%} on average, {max(lost):.1%} at worst; best in {lost.count(0)}"
        )
    for lost, ours, best in sorted(misses, key=lambda miss: -miss[0])[:6]:
        print(f"  {lost:.1%}: {describe(ours)}, not", *(f"{key}={best.row[key]}" for key in SHARDING))


def report_memory(results: Sequence[Result]) -> None:
    print("Memory")
    for column in ("peak_allocated_gib", "peak_reserved_gib"):
        for source, some in grouped(
            [r for r in results if r.run.row[column]], lambda run: run.source
        ).items():
            errors = [r.peak_bytes / GIB / float(r.run.row[column]) - 1 for r in some]
            print(f"  tensors against {source}'s {column}: {spread(errors)}")
    ran = [r for r in results if r.run.source != "vtrain"]
    print(f"  predicted to fit: {sum(r.fits for r in ran)} of {len(ran)}")
    for result in ran:
        if not result.fits:
            print(f"  {result.run.row['id']}: {result.peak_bytes / GIB:.1f} GiB, {describe(result.run)}")


def report_timings(folder: Path, constants: dict) -> None:
    kernels, collectives = (published.table(folder, name) for name in ("kernels", "collectives"))
    errors = np.expm1(
        timings.held_out(
            constants, timings.kernel_errors, kernels, KERNELS, timings.kernel_shape, timings.teaches_kernels
        )
    )
    print(f"Kernels       {spread(errors)}")
    for kind in ("gemm", "attention"):
        print(f"  {kind:12}{spread(errors[[row['kind'] == kind for row in kernels]])}")
    errors = np.expm1(
        timings.held_out(
            constants,
            timings.collective_errors,
            collectives,
            LINKS,
            timings.collective_series,
            timings.teaches_links,
        )
    )
    large = np.array([int(row["bytes"]) >= 2**20 for row in collectives])
    across = np.array([row["nodes"] != "1" for row in collectives])
    print(f"Collectives from 1 MiB {spread(errors[large])}\n  two nodes   {spread(errors[large & across])}")


def report(results: Sequence[Result]) -> None:
    if flat := [result for result in results if not result.run.is_pipelined]:
        print("WITHOUT PIPELINES")
        for part in (report_steps, report_choice, report_memory):
            part(flat)
    if pipelined := [result for result in results if result.run.is_pipelined]:
        print("WITH PIPELINES, to which nothing was fitted")
        for part in (report_steps, report_trends, report_memory):
            part(pipelined)
    print("ALL RUNS")
    report_choice(results)


def points_of(results: Sequence[Result]) -> dict[str, list[tuple[float, float, bool]]]:
    by_source = grouped(results, lambda run: run.source)
    return {
        name: [(r.run.seconds, r.seconds, r.run.is_pipelined) for r in some]
        for name, some in by_source.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=published.FOLDER)
    parser.add_argument("--source", action="append", help="only these, such as simumax")
    parser.add_argument("--plot", type=Path, help="draw predicted against measured into this file")
    given = parser.parse_args()
    folds = json.loads(FOLDS_FILE.read_text("utf-8"))
    runs = [run for run in published.runs(given.folder) if not given.source or run.source in given.source]
    results = []
    for run in runs:
        results.append(predict(run, folds))
        print(f"{run.row['id']}: {results[-1].seconds:.5g} s, measured {run.seconds:.5g} s", file=sys.stderr)
    report(results)
    report_timings(given.folder, folds["all"])
    if given.plot:
        from benchmarks.predictions.plot import draw

        draw(points_of(results), given.plot)


if __name__ == "__main__":
    main()
