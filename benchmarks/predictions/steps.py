"""Fits the constants that only whole steps show, with the simulator itself as the model.

The simulator's times are linearised in the constants' logarithms, a round at a time. Each fold of the
cross-validation is fitted on the last round's linearisation.
"""

import copy
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.predictions.constants import STEPS, Constants, fit, launchers_with, robust, tables
from benchmarks.predictions.published import Run
from shardplan.cluster import Mesh
from shardplan.cluster.presets import presets_with
from shardplan.costs.launcher_profiles import profile_of
from shardplan.graph.graph import Graph
from shardplan.pricing.prices import Prices
from shardplan.pricing.routes import Routes
from shardplan.search.candidates.recipes import recipe_families
from shardplan.search.progress import silent
from shardplan.search.searcher import Searcher
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe
from shardplan.sharding.workload import Workload, make_workload
from shardplan.simulator.simulation import Simulation, step_seconds_of

ROUNDS = 2
NUDGE = 0.05
MOST_RUNS_OF_A_SOURCE = 100


def sample(runs: Sequence[Run]) -> dict[Run, float]:
    """The runs that a request describes in full, with weights under which each source counts the same.

    Of a large source's single-node runs it takes a seeded sample, and each stands for those not taken.
    """
    rng, usable = np.random.default_rng(0), [run for run in runs if run.is_expressed]
    counts, weights = Counter(run.source for run in usable), {}
    for run in usable:
        chance = 1 if run.count("gpus") > 8 else min(1, MOST_RUNS_OF_A_SOURCE / counts[run.source])
        if rng.random() < chance:
            weights[run] = 1 / chance / counts[run.source]
    return {run: weight * len(weights) / len(counts) for run, weight in weights.items()}


def _teaches(runs: Sequence[Run]) -> np.ndarray:
    """A device with runs of one model only is known by its kernels, so its runs can only check."""
    models = Counter(gpu for gpu, _ in {(run.row["gpu"], run.fold) for run in runs})
    return np.array([models[run.row["gpu"]] > 1 for run in runs])


@cache
def _workload(graph, kernels: tuple) -> Workload:
    return make_workload(graph, Options.read(dict(kernels)))


def workload_for(graph: Graph, options: Options, fuses_loss: None = None) -> Workload:
    """What `make_workload` gives for a run's options. Runs with the same model and kernels share its program."""
    kernels = tuple((key, getattr(options, key)) for key in ("precision", "attention", "compile", "launcher"))
    sizes = {"batch": options.batch, "seq": options.seq}
    return replace(
        _workload(graph, kernels),
        options=options,
        profile=profile_of(options.launcher, options.overlap),
        **sizes,
    )


def simulated(run: Run, constants: Constants) -> Simulation:
    """What `estimate` finds, without its baselines."""
    options = Options.read(run.options)
    fitted = tables(constants)
    with launchers_with(fitted):
        workload = workload_for(run.graph, options)
    cluster = run.cluster(presets_with(fitted), constants["slow_h100.peak"])
    families, searcher = (
        recipe_families(workload, cluster, Recipe(**options.recipe), None, [1]),
        Searcher(30, silent),
    )
    return (searcher.fastest(families, "", counts=False) or searcher.smallest(families)).simulation


def log_seconds(
    runs: Sequence[Run], routes: Sequence[Routes], constants: Constants, known: dict
) -> np.ndarray:
    """The same shardings under other constants. `known` spares the runs that a change does not concern."""
    fitted, found = tables(constants), []
    presets = presets_with(fitted)
    with launchers_with(fitted):
        for run, old in zip(runs, routes, strict=True):
            profile = profile_of(run.options["launcher"], run.overlap)
            key = run, run.cluster(presets, constants["slow_h100.peak"]), profile
            if key not in known:
                workload = copy.copy(old.config.workload)  # which keeps what it has worked out
                object.__setattr__(workload, "profile", key[2])
                config = replace(old.config, workload=workload, mesh=Mesh(old.config.mesh.shape, key[1]))
                prices = Prices(config, old.prices.tables)
                known[key] = step_seconds_of(Routes(prices, replace(old.sharding, config=config)))
                prices._costs.clear()
            found.append(known[key])
    return np.log(found)


def fit_steps(
    weighed: Mapping[Run, float], constants: Constants
) -> tuple[Constants, dict[str, Constants], np.ndarray]:
    """The constants; those fitted without each fold; and each run's error under its own fold's."""
    runs = list(weighed)
    routes, known = [simulated(run, constants).routes for run in runs], {}
    measured, weights = (
        np.log([run.seconds for run in runs]),
        np.sqrt(list(weighed.values())) * _teaches(runs),
    )
    for number in range(ROUNDS):
        centre, times = constants, log_seconds(runs, routes, constants, known)
        print(f"Round {number + 1}: median error {np.median(abs(times - measured)):.1%}", file=sys.stderr)
        nudged = [centre | {name: centre[name] * np.exp(-NUDGE)} for name in STEPS]
        slopes = np.transpose([times - log_seconds(runs, routes, near, known) for near in nudged]) / NUDGE

        def solved(using: np.ndarray, centre=centre, errors=times - measured, slopes=slopes) -> Constants:
            def residuals(other: Mapping[str, float]) -> np.ndarray:
                moves = np.log([other[name] / centre[name] for name in STEPS])
                return using * robust(errors + slopes @ moves)

            return fit(centre, residuals, STEPS, pull=0.2)

        constants = solved(weights)
    names = np.array([run.fold for run in runs])
    folds = {str(name): solved(weights * (names != name)) for name in sorted(set(names))}
    errors = np.zeros(len(runs))
    for name, without in folds.items():
        left_out = np.flatnonzero(names == name)
        errors[left_out] = log_seconds(
            [runs[i] for i in left_out], [routes[i] for i in left_out], without, known
        )
    return constants, folds, errors - measured
