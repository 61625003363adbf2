"""Fits every constant in cluster/fitted.toml to published measurements: python -m benchmarks.predictions.fit

It also writes folds.json: for each family of models, the constants fitted without its runs. The search starts
from the last fit. With no folds.json, run it twice. Runs with pipelines teach no constant: they only set their range.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.predictions import published, timings
from benchmarks.predictions.constants import (
    FOLDS_FILE,
    KERNELS,
    LINKS,
    STEPS,
    Constants,
    as_toml,
    rounded,
    tables,
)
from benchmarks.predictions.published import GIB, Run
from benchmarks.predictions.steps import fit_steps, sample, simulated
from shardplan.cluster import fitted

HEADER = """\
# Written by `python -m benchmarks.predictions.fit`. docs/predictions.md explains each constant.
#
# Fitted to measurements published by:
#   Kernels: aiconfigurator (Apache-2.0, NVIDIA) and SimuMax (Apache-2.0, Moore Threads Technology).
#   Collectives: aiconfigurator, vidur (MIT, Microsoft), vTrain (MIT, VIA Research Group at KAIST),
#     awsome-distributed-training (MIT-0, Amazon.com), cluster-toolkit (Apache-2.0, Google) and
#     SkyPilot (Apache-2.0, the SkyPilot authors).
#   Steps: LLM Foundry (Apache-2.0, MosaicML), vTrain and torchtitan (BSD-3-Clause, Meta Platforms).
#   The reserve: SimuMax, whose steps also count towards the errors.
#   The errors of pipelines: vTrain, SimuMax, torchtitan, NeMo and Megatron Bridge (Apache-2.0, NVIDIA).
"""
COVERAGE = 0.9


def reserve_share(folder: Path) -> float:
    """What the allocator holds beyond the tensors, as a share of all that it holds."""
    rows = [row for row in published.table(folder, "training_runs") if row["peak_allocated_gib"]]
    return fmean(1 - float(row["peak_allocated_gib"]) / float(row["peak_reserved_gib"]) for row in rows)


def cache_share(runs: Sequence[Run], constants: Constants) -> float:
    """Reserved memory beyond the predicted tensors, as a share. It is for a warning, so the upper quartile."""
    shares = [
        1 - simulated(run, constants).peak.nbytes / GIB / float(run.row["peak_reserved_gib"])
        for run in runs
        if run.row["peak_reserved_gib"]
    ]
    return float(np.quantile(shares, 0.75))


def longest_checked(runs: Iterable[Run], ratios: np.ndarray, low: float, high: float) -> int:
    """The last length before the first at which some source's median run leaves the range."""
    groups = defaultdict(list)
    for run, ratio in zip(runs, ratios, strict=True):
        groups[run.count("seq"), run.source].append(ratio)
    outside = [seq for (seq, _), some in groups.items() if not low <= median(some) <= high]
    return max(seq for seq, _ in groups if seq < min(outside, default=np.inf))


def error_range(ratios: Sequence[float] | np.ndarray, weights: Iterable[float]) -> tuple[float, float]:
    """The ratios are of the measured time to the predicted."""
    tails = [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2]
    low, high = np.quantile(ratios, tails, weights=list(weights), method="inverted_cdf")
    return float(low), float(high)


def pipeline_errors(
    runs: Sequence[Run], seconds: Sequence[float], low: float, high: float
) -> dict[str, float]:
    """Each source weighs the same. A stage is priced as a whole model is, so its range is no narrower."""
    counts = Counter(run.source for run in runs)
    ratios = [run.seconds / predicted for run, predicted in zip(runs, seconds, strict=True)]
    least, most = error_range(ratios, (1 / counts[run.source] for run in runs))
    return {"low": min(least, low), "high": max(most, high)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=published.FOLDER)
    folder = parser.parse_args().folder
    last = json.loads(FOLDS_FILE.read_text("utf-8"))["all"] if FOLDS_FILE.exists() else {}
    constants = (
        KERNELS | LINKS | STEPS | {"torchtitan.cache": 0.0} | last | {"reserve": reserve_share(folder)}
    )
    kernels = list(filter(timings.teaches_kernels, published.table(folder, "kernels")))
    collectives = list(filter(timings.teaches_links, published.table(folder, "collectives")))
    constants = timings.fitted_to(constants, timings.kernel_errors, kernels, KERNELS)
    constants = rounded(timings.fitted_to(constants, timings.collective_errors, collectives, LINKS))
    every = published.runs(folder)
    flat, pipelined = ([run for run in every if run.is_pipelined == wanted] for wanted in (False, True))
    constants["torchtitan.cache"] = cache_share([r for r in flat if r.source == "torchtitan"], constants)
    runs = sample(flat)
    constants, folds, errors = fit_steps(runs, constants)
    low, high = error_range(np.exp(-errors), runs.values())
    seconds = [simulated(run, folds.get(run.fold, constants)).step_seconds for run in pipelined]
    devices = {published.preset_name(run.row["gpu"]) for run in runs}
    document = tables(rounded(constants)) | {
        "errors": {"low": low, "high": high},
        "pipeline_errors": pipeline_errors(pipelined, seconds, low, high),
        "checked": {
            "devices": sorted(devices),
            "launchers": sorted({run.options["launcher"] for run in runs}),
            "most_devices": max(run.count("gpus") for run in runs),
            "most_stages": max(run.count("pp") for run in pipelined),
            "longest": longest_checked(runs, np.exp(-errors), low, high),
        },
    }
    Path(fitted.__file__).with_suffix(".toml").write_text(HEADER + as_toml(document), "utf-8")
    without = {name: rounded({key: fold[key] for key in STEPS}) for name, fold in folds.items()}
    lines = (
        f"{json.dumps(name)}: {json.dumps(c)}" for name, c in {"all": rounded(constants), **without}.items()
    )
    FOLDS_FILE.write_text("{\n " + ",\n ".join(lines) + "\n}\n", "utf-8")
    print(f"Fitted to {len(kernels)} kernels, {len(collectives)} collectives and {len(runs)} runs.")


if __name__ == "__main__":
    main()
