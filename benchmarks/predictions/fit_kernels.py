"""Fits the speeds of single kernels, one kind after another, for each device that has timings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from benchmarks.predictions import fitting
from benchmarks.predictions.fitting import Constants, held_out, robust, spread
from benchmarks.predictions.kernel_timings import Bench, Timing, timings, unfitted_timings
from shardplan.cluster.hardware import Efficiency
from shardplan.cluster.presets import preset

CREDITS = """aiconfigurator (Apache-2.0, NVIDIA), SimuMax (Apache-2.0, Moore Threads Technology) and
Liger-Kernel (BSD-2-Clause, LinkedIn)."""
NEAREST = {"a100-80gb": "l40s", "l40s": "a100-80gb", "rtx-pro-6000": "l40s", "h100": "h200", "h200": "h100"}
NEAREST |= {"b200": "gb200", "gb200": "b200", "b300": "gb300", "gb300": "b300"}
"""The devices with timings. Each is also predicted from this one's constants, as a preset without timings is."""
BORROWED = dict.fromkeys(("a10g", "rtx4090", "rtx5090"), "rtx-pro-6000")
"""Their links are like the L40S's, but its products are held back by its power limit, which their half rate is not."""
FLASH_ATTENTION_2 = ("a100-80gb", "l40s", "rtx-pro-6000")
SMALL_WEIGHT = 0.3

# Where each search starts, and what a constant stays near if the timings say little about it.
OPERATORS = {"memory": 0.8, "eager": 0.85}
PRODUCTS = {"matmul": 0.8, "matmul_startup": 128, "matmul_tail": 0.1}
ATTENTION_SHAPE = {"attention_startup": 300, "attention_tail": 0.3, "head_64": 0.86, "head_256": 1.05}
LATER = {
    "float8": {"float8": 0.9, "cast_bytes": 4, "other_seconds": 8e-6},
    "float4": {"float4": 0.7, "cast_bytes": 3, "other_seconds": 8e-6},
    "grouped": {"grouped": 0.8, "row_bytes": 2, "inner_bytes": 2, "other_seconds": 2e-5},
    "attention": {"attention": 0.65, **ATTENTION_SHAPE},
}
"""By kind of timing. What is no efficiency belongs to the benchmark, and is not kept."""
TRAINING = {"sustained": 0.7, "backward": 0.85}
MOST = {"matmul_startup": 2000, "attention_startup": 2000, "attention_tail": 4, "head_256": 2}
MOST |= dict.fromkeys(("cast_bytes", "row_bytes", "inner_bytes"), 32)

Fitted = dict[str, dict[str, Constants]]
"""By device and kind of timing."""


def errors(name: str, constants: Constants, rows: Iterable[Timing]) -> np.ndarray:
    """Predicted over measured, as logarithms."""
    backward = constants.get("attention", 1) * constants.get("backward", 1)
    bursts = Efficiency(1, constants.get("attention", 1), backward, 1, 1, 1, 1, 0, 0)
    bench = Bench(replace(preset(name).device, efficiency=bursts), constants)
    return np.log([row.predict(bench) / row.seconds for row in rows])


def _fitted(known: Constants, prior: Constants, rows: Sequence[Timing]) -> Constants:
    devices = {name: [row for row in rows if row.device == name] for name in {row.device: 0 for row in rows}}
    weights = np.array([1 if row.is_large else SMALL_WEIGHT for some in devices.values() for row in some])

    def residuals(constants: Constants) -> np.ndarray:
        found = [errors(name, known | constants, some) for name, some in devices.items()]
        return weights * robust(np.concatenate(found))

    return known | fitting.fit(residuals, prior, MOST, pull=0.05)


def fitted_to(rows: Sequence[Timing]) -> Fitted:
    def of(kinds: str, name: str | None = None) -> list[Timing]:
        return [
            row for row in rows if row.kind.startswith(tuple(kinds.split())) and name in (None, row.device)
        ]

    launch = {"launch": 3e-6}
    shared = _fitted(launch, OPERATORS, of("eager fused"))
    shared["launch"] = median(
        _fitted(shared, PRODUCTS | launch, of("bfloat16", n))["launch"] for n in NEAREST
    )
    found: Fitted = {}
    for name in NEAREST:
        own = _fitted(shared, PRODUCTS, of("bfloat16", name))
        found[name] = dict.fromkeys(("bfloat16", "eager", "fused"), own)
        found[name] |= {kind: _fitted(own, LATER[kind], some) for kind in LATER if (some := of(kind, name))}
    training = of("training")
    (name,) = {row.device for row in training}
    found[name]["training"] = _fitted(found[name]["attention"], TRAINING, training)
    return found


def tables(found: Fitted) -> dict:
    """A GPU with no timings, and none that it is `like`, takes the mean."""
    training = next(kinds["training"] for kinds in found.values() if "training" in kinds)
    own = {}
    for name, kinds in found.items():
        own[name] = {key: kinds["bfloat16"][key] for key in PRODUCTS}
        for kind in LATER.keys() & kinds.keys():
            own[name] |= {key: kinds[kind][key] for key in LATER[kind] if key in Efficiency._fields}
        own[name]["attention_backward"] = own[name]["attention"] * training["backward"]
        own[name] = {key: own[name][key] for key in Efficiency._fields if key in own[name]}

    def mean(keys: Iterable[str], names: Iterable[str]) -> Constants:
        return {key: geometric_mean(own[name][key] for name in names if key in own[name]) for key in keys}

    usual = mean(
        [*PRODUCTS, "float8", "float4", "grouped", "attention", "attention_backward", *ATTENTION_SHAPE], own
    )
    usual |= {key: training[key] for key in OPERATORS} | {"matmul_traffic": 0, "attention_traffic": 0}
    usual["tuned_attention"] = 1  # torch takes the kernels that were timed, or their like
    own |= {name: own[source] for name, source in BORROWED.items()}
    return {
        "gpu": {"launch": training["launch"], "efficiency": usual},
        "flash_attention_2": mean(ATTENTION_SHAPE, FLASH_ATTENTION_2),
        "devices": {name: {"efficiency": efficiency} for name, efficiency in own.items()},
    }


def fit(folder: Path) -> dict:
    return tables(fitted_to(timings(folder)))


def _all_errors(found: Fitted, rows: Sequence[Timing], *, borrowed: bool = False) -> np.ndarray:
    """`borrowed` efficiencies are the nearest device's. The benchmark's own constants stay."""
    result, places = np.zeros(len(rows)), {}
    for place, row in enumerate(rows):
        places.setdefault((row.device, row.kind.split()[0]), []).append(place)
    for (name, kind), some in places.items():
        constants = found[name].get(kind, found[name]["bfloat16"])
        if borrowed:
            other = found[NEAREST[name]].get(kind, found[NEAREST[name]]["bfloat16"] | LATER.get(kind, {}))
            constants = constants | {key: other[key] for key in other if key in Efficiency._fields}
        result[some] = errors(name, constants, (rows[place] for place in some))
    return result


def _print(title: str, rows: Sequence[Timing], found: np.ndarray) -> None:
    print(title)
    for kind in dict.fromkeys(row.kind for row in rows):
        print(f"  {kind:28}", spread(found[[row.kind == kind and row.is_large for row in rows]]))


def report(folder: Path) -> None:
    """At the sizes of training."""
    rows, unfitted = timings(folder), unfitted_timings(folder)
    _print("Whole shapes left out", rows, held_out(fitted_to, _all_errors, rows, lambda row: row.shape))
    found, timed = fitted_to(rows), [row for row in rows if row.kind in ("bfloat16", *LATER)]
    _print("Whole devices left out", timed, np.expm1(_all_errors(found, timed, borrowed=True)))
    _print("A source that is not fitted", unfitted, np.expm1(_all_errors(found, unfitted)))
