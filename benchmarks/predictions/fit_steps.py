"""Fits the constants that only whole steps show, with the simulator itself as the model, and then the ranges.

The simulator's times are linearised in the constants' logarithms, starting from the last fit. It also writes
folds.json: for each model, the constants and the ranges that come out without any of its runs.
"""

import json
import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.predictions import fitting, published
from benchmarks.predictions.fitting import Constants, robust
from benchmarks.predictions.linearised import Linearised, Simulators
from benchmarks.predictions.published import GIB, Run
from benchmarks.predictions.step_constants import FOLDS_FILE, MOST, PRIOR, tables
from shardplan.cluster.fitted import merged
from shardplan.plans.error_range import RunKind

CREDITS = """\
LLM Foundry (Apache-2.0, MosaicML), vTrain (MIT, VIA Research Group at KAIST),
torchtitan (BSD-3-Clause, Meta Platforms), SimuMax (Apache-2.0, Moore Threads Technology),
Hugging Face's Ultra-Scale Playbook (Apache-2.0), and NVIDIA's NeMo,
Megatron Bridge and Automodel (Apache-2.0), Megatron-LM (BSD-3-Clause) and dgxc-benchmarking (MIT)."""
ROUNDS = 3
PULL = 0.04
MOST_OF_A_MODEL = 60
"""Of one source's runs. More would only take longer."""
SWEEP_WEIGHT = 0.3
"""It timed single steps, of another framework than the one that it is priced as."""
UNUSUAL = ("deterministic mode", "power-limited")
"""Notes on runs that teach nothing, since no request says that. They count in the errors and the ranges."""
COVERAGE = 0.9
FULL_SOURCE = 20
"""A source with fewer runs of a kind weighs less in its range. All others weigh the same."""


def sample(runs: Sequence[Run]) -> list[Run]:
    cells = defaultdict(list)
    for run in runs:
        cells[run.source, run.model].append(run)
    rng = random.Random(0)
    return [run for some in cells.values() for run in rng.sample(some, min(len(some), MOST_OF_A_MODEL))]


def weights_of(runs: Sequence[Run]) -> np.ndarray:
    """Runs of one model and source share their errors, so n of them count as the square root of n."""
    counts = Counter((run.source, run.model) for run in runs)
    weights = np.array([counts[run.source, run.model] ** -0.25 for run in runs])
    weights[[run.table == "sweep" for run in runs]] *= SWEEP_WEIGHT
    weights[[any(note in run.row["notes"] for note in UNUSUAL) for run in runs]] = 0
    return weights


def moves(constants: Constants, centre: Constants) -> np.ndarray:
    return np.log([constants[name] / centre[name] for name in PRIOR])


def solved(centre: Constants, errors: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> Constants:
    return fitting.fit(lambda c: weights * robust(errors + slopes @ moves(c, centre)), PRIOR, MOST, PULL)


def ranges(runs: Sequence[Run], kinds: Sequence[str], errors: np.ndarray) -> dict[str, dict[str, float]]:
    """By kind, the multiples of a prediction between which most measured times lie.

    A new model has an error of its own, which the few that are known show only in part. So, as a prediction interval
    for a sample of n does, each range is widened by the square root of 1 + 1 / n.
    """
    found = {}
    for kind in (RunKind.ANY, *sorted(set(kinds))):
        places = [place for place, each in enumerate(kinds) if kind in (each, RunKind.ANY)]
        counts = Counter(runs[place].source for place in places)
        weights = [1 / max(counts[runs[place].source], FULL_SOURCE) for place in places]
        shares = [(1 - COVERAGE) / 2, 0.5, (1 + COVERAGE) / 2]
        low, middle, high = np.quantile(-errors[places], shares, weights=weights, method="inverted_cdf")
        widening = math.sqrt(1 + 1 / len({runs[place].model for place in places}))
        ends = (math.exp(middle + widening * (end - middle)) for end in (low, high))
        found[str(kind)] = dict(zip(("low", "high"), ends, strict=True))
    return found


def reserve_share(runs: Sequence[Run]) -> float:
    """What the allocator holds beyond the tensors, as a share of all that it holds."""
    rows = [run.row for run in runs if run.row["peak_allocated_gib"] and run.row["peak_reserved_gib"]]
    return fmean(1 - float(row["peak_allocated_gib"]) / float(row["peak_reserved_gib"]) for row in rows)


def cache_share(runs: Sequence[Run], found: Sequence[Linearised]) -> float:
    """torchtitan's reserved memory beyond the predicted tensors. It sets a headroom, so the upper quartile."""
    shares = [
        1 - each.peak_bytes / GIB / float(run.row["peak_reserved_gib"])
        for run, each in zip(runs, found, strict=True)
        if run.source == "torchtitan" and run.row["peak_reserved_gib"] and not run.is_pipelined
    ]
    return float(np.quantile(shares, 0.75))


def _rounded(document: object) -> object:
    return json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.3g}"))


def fit(folder: Path) -> dict:
    last = json.loads(FOLDS_FILE.read_text("utf-8"))["all"]["constants"] if FOLDS_FILE.exists() else {}
    constants = {name: last.get(name, prior) for name, prior in PRIOR.items()}
    every = [run for run in published.runs(folder) if run.ran]
    asked = sample(every)
    with Simulators(asked) as simulators:
        first = simulators.linearised(constants, list(PRIOR))
        runs, found = ([each for each, it in zip(side, first, strict=True) if it] for side in (asked, first))
        slopes, weights = np.array([each.slopes for each in found]), weights_of(runs)
        for number in range(ROUNDS):
            found = list(filter(None, simulators.linearised(constants, []))) if number else found
            centre, errors = (
                constants,
                np.array([each.log_seconds for each in found]) - np.log([r.seconds for r in runs]),
            )
            constants = solved(centre, errors, slopes, weights)
            print(f"Round {number + 1}: median error {np.median(abs(errors)):.1%}", file=sys.stderr)
    models, kinds = np.array([run.model for run in runs]), [each.kind for each in found]
    folds = {
        str(name): solved(centre, errors, slopes, weights * (models != name)) for name in sorted(set(models))
    }
    left_out = errors + np.array(
        [row @ moves(folds[name], centre) for row, name in zip(slopes, models, strict=True)]
    )

    def entry(own: Constants, without: str | None) -> dict:
        places = np.flatnonzero(models != without)
        return {
            "constants": own,
            "ranges": ranges(*([side[p] for p in places] for side in (runs, kinds)), left_out[places]),
        }

    entries = {"all": entry(constants, None)} | {name: entry(own, name) for name, own in folds.items()}
    lines = (f" {json.dumps(name)}: {json.dumps(_rounded(each))}" for name, each in entries.items())
    FOLDS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    measured = {
        "reserve": {"share": reserve_share([run for run in every if run.source == "simumax"])},
        "launchers": {"torchtitan": {"cache": cache_share(runs, found)}},
        "ranges": entries["all"]["ranges"],
        "checked": {
            "devices": sorted({published.preset_name(run.row["gpu"]) for run in runs}),
            "launchers": sorted({run.launcher for run in runs}),
            "most_devices": max(run.count("gpus") for run in runs),
            "most_stages": max(run.count("pp") for run in runs),
            "longest": max(run.count("seq") for run in runs),
        },
    }
    return merged(tables(constants), measured)


def report(folder: Path) -> None:
    print("Steps: python -m benchmarks.predictions")
