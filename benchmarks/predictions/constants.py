"""The fitted constants as one flat mapping, and as the tables of `cluster/fitted.toml`."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
from scipy.optimize import least_squares

from shardplan.costs.algorithms import Tuning
from shardplan.costs.launcher_profiles import LAUNCHER_PROFILES

Constants = dict[str, float]

FOLDS_FILE = Path(__file__).with_name("folds.json")
TIMED = ("a100-80gb", "h100", "h200", "b200", "l40s")
"""The devices with kernel timings."""
LINKED = (*TIMED, "v100")
TRAINED = {"a100-80gb": "a100-80gb", "h100": "h100", "h200": "h100", "b200": "h100", "l40s": "a100-80gb"}
"""Only two devices have runs of several models. The others take what the nearer of those shows."""
EAGER_HOST_SECONDS = 25e-6
"""Not fitted: no published run of eager PyTorch waits for its host."""

# Where each search starts, and what a constant stays near if the data say little about it.
KERNELS = {"launch": 3e-6, "matmul_traffic": 0.3, "attention_traffic": 1.0, "float8": 0.9, "backward": 0.8}
KERNELS |= {f"{name}.{kind}": 0.7 for name in TIMED for kind in ("matmul", "attention")} | {
    "b200.sustained": 0.8
}
LINKS = dict(zip(Tuning._fields, (0.33, 0.38, 0.12, 0.85, 0.8, 1.5, 0.85, 20.0), strict=True))
LINKS |= {f"{name}.link": 0.8 for name in LINKED} | {"l40s.crowding": 2.0}
STEPS = {"memory": 0.8, "overlap": 0.2, "megatron.host": 2.0, "torchtitan.tuned": 0.5, "slow_h100.peak": 0.85}
STEPS |= {"megatron.streaming": 1.2, "megatron.held": 0.5}
STEPS |= {
    f"{name}.{kind}": x for name in ("a100-80gb", "h100") for kind, x in (("sustained", 0.85), ("tuned", 2.0))
}
_MOST = {"simple_ramp": 100, "network_latency": 10, "megatron.host": 10, "megatron.streaming": 2}
_MOST |= dict.fromkeys(
    ("matmul_traffic", "attention_traffic", "fill_steps", "l40s.crowding", "v100.link"), 3.9
)
_MOST |= {"a100-80gb.tuned": 3.9, "h100.tuned": 3.9}
"""The rest are shares."""


def fit(
    start: Constants, residuals: Callable[[Constants], np.ndarray], prior: Constants, pull: float
) -> Constants:
    """Robust least squares on the logarithms of the constants in `prior`."""
    names = list(prior)
    centre = np.log([prior[name] for name in names])
    most = np.log([_MOST.get(name, 1) for name in names])

    def at(logs: np.ndarray) -> Constants:
        return start | dict(zip(names, map(float, np.exp(logs)), strict=True))

    found = least_squares(
        lambda logs: np.concatenate([residuals(at(logs)), pull * (logs - centre)]),
        np.minimum(np.log([start[name] for name in names]), most - 1e-6),
        bounds=(-np.inf, most),
        ftol=1e-4,
    )
    return at(found.x)


def robust(errors: Sequence[float] | np.ndarray, scale: float = 0.05) -> np.ndarray:
    """Their squares grow only in proportion beyond `scale`, so that one odd row decides nothing."""
    errors = np.asarray(errors)
    return errors * np.sqrt(2 / (1 + np.sqrt(1 + (errors / scale) ** 2)))


def tables(c: Constants) -> dict:
    def efficiency(name: str) -> dict[str, float]:
        tuned = c[f"{TRAINED[name]}.tuned"]
        return {
            "matmul": c[f"{name}.matmul"],
            "attention": c[f"{name}.attention"] / tuned,
            "attention_backward": c[f"{name}.attention"] * c["backward"] / tuned,
            "sustained": c.get(f"{name}.sustained", c[f"{TRAINED[name]}.sustained"]),
            "tuned_attention": tuned,
        }

    devices: dict[str, dict] = {name: {"node": {"efficiency": c[f"{name}.link"]}} for name in LINKED}
    devices["l40s"]["node"]["crowding"] = c["l40s.crowding"]
    for name in TIMED:
        devices[name]["efficiency"] = efficiency(name)
    usual = {key: math.exp(fmean(math.log(efficiency(n)[key]) for n in TIMED)) for key in efficiency("h100")}
    usual |= {key: c[key] for key in ("memory", "float8", "matmul_traffic", "attention_traffic")}
    link = fmean(c[f"{name}.link"] for name in TIMED)
    return {
        "nccl": {key: c[key] for key in Tuning._fields},
        "default": {"overlap": c["overlap"], "efficiency": usual},
        "gpu": {"launch": c["launch"], "host": EAGER_HOST_SECONDS, "node": {"efficiency": link}},
        "reserve": {"share": c["reserve"]},
        "devices": devices,
        "launchers": {
            "torchtitan": {"tuned_attention": c["torchtitan.tuned"], "cache": c["torchtitan.cache"]},
            "megatron": {key: c[f"megatron.{key}"] for key in ("host", "streaming", "held")},
        },
    }


@contextmanager
def launchers_with(fitted: Mapping) -> Iterator[None]:
    """`torch` stands for LLM Foundry, which is FSDP with a fused cross-entropy kernel."""
    changes = {**fitted["launchers"], "torch": {"in_place_loss": True, "adds_in_place": False}}
    with patch.dict(
        LAUNCHER_PROFILES, {name: replace(LAUNCHER_PROFILES[name], **own) for name, own in changes.items()}
    ):
        yield


def rounded(constants: Constants) -> Constants:
    return {name: float(f"{value:.3g}") for name, value in constants.items()}


def as_toml(fitted: Mapping) -> str:
    def written(value: object) -> str:
        if isinstance(value, Mapping):
            return "{ " + ", ".join(f"{key} = {written(item)}" for key, item in value.items()) + " }"
        return repr(float(f"{value:.3g}")) if isinstance(value, float) else json.dumps(value)

    sections = {name: entries for name, entries in fitted.items() if name != "devices"}
    sections |= {f"devices.{name}": entries for name, entries in fitted["devices"].items()}
    return "".join(
        f"\n[{name}]\n" + "".join(f"{key} = {written(value)}\n" for key, value in entries.items())
        for name, entries in sections.items()
    )
