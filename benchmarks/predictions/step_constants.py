"""The constants that only whole steps show, and where each goes in cluster/fitted/steps.toml."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

from benchmarks.predictions.fitting import Constants, fitted_with
from shardplan.cluster.fitted import PARTS, merged
from shardplan.cluster.presets import Preset, presets_with
from shardplan.costs.kernel_time import FLASH_ATTENTION_2
from shardplan.costs.launcher_profiles import LAUNCHER_PROFILES

FOLDS_FILE = Path(__file__).with_name("folds.json")
"""The constants, and for each model those that were fitted without its runs."""
GENERATIONS = {
    "ampere": ("a100-80gb", "l40s"),
    "hopper": ("h100", "h200"),
    "blackwell": ("b200", "b300"),
    "grace-blackwell": ("gb200", "gb300"),
}
"""The devices that share a power limit's effect."""
EAGER_HOST_SECONDS = 25e-6
"""Not fitted: no published run of eager PyTorch waits for its host."""

# Where a constant stays if the data say little about it, and the most that it can be, unless it is a share.
PRIOR = {"overlap": 0.2, "jitter": 0.1, "stragglers": 0.003, "scan": 0.7}
PRIOR |= {f"{name}.sustained": 0.85 for name in GENERATIONS}
PRIOR |= {"foundry.ampere": 0.6, "foundry.hopper": 0.6}  # only to describe its runs: no preset has them
PRIOR |= {"torchtitan.split_speed": 0.9, "torchtitan.fused_hiding": 0.5}
PRIOR |= {"megatron.host": 2.0, "megatron.streaming": 1.2, "megatron.held": 0.3}
PRIOR |= {"megatron.fused_hiding": 0.7, "megatron.graphed_host": 0.2}
PRIOR |= {"megatron.expert_launch": 0.25, "megatron.unfused_speed": 1.0, "megatron.paired_hiding": 0.5}
MOST = {
    "megatron.host": 10,
    "megatron.expert_launch": 4,
    "megatron.streaming": 2,
    "megatron.unfused_speed": 2,
}


def tables(constants: Constants) -> dict:
    own: dict[str, dict[str, float]] = {}
    for name, value in constants.items():
        owner, _, key = name.rpartition(".")
        own.setdefault(owner, {})[key] = value
    sustained = geometric_mean(own[name]["sustained"] for name in GENERATIONS)
    return {
        "gpu": {
            "host": EAGER_HOST_SECONDS,
            "stragglers": constants["stragglers"],
            "overlap": constants["overlap"],
            "efficiency": {"sustained": sustained, "scan": constants["scan"]},
        },
        "hosts": {"jitter": constants["jitter"]},
        "launchers": {name: own[name] for name in LAUNCHER_PROFILES if name in own},
        "devices": {
            device: {"efficiency": own[name]} for name, devices in GENERATIONS.items() for device in devices
        },
    }


def _with_older_attention(known: Preset, speed: float = 1) -> Preset:
    """As a cluster file would describe a torch whose attention has this share of FlashAttention-2's speed."""
    own = known.device.efficiency
    share = min(own.attention, own.flash_attention) * speed
    backward = share * own.attention_backward / own.attention
    efficiency = own._replace(attention=share, attention_backward=backward, **FLASH_ATTENTION_2)
    return replace(known, device=replace(known.device, efficiency=efficiency))


def _with_sources(presets: Mapping[str, Preset], constants: Constants) -> dict[str, Preset]:
    """Adds the GPUs of the sources whose attention was older than today's, named as `Run.cluster` looks them up."""
    foundry = {"a100-40gb": "foundry.ampere", "a100-80gb": "foundry.ampere", "h100": "foundry.hopper"}
    speeds = {("llm-foundry", name): constants[key] for name, key in foundry.items()}
    speeds |= dict.fromkeys(product(("torchtitan", "ultrascale"), GENERATIONS["hopper"]), 1)
    older = {" ".join(key): _with_older_attention(presets[key[1]], speed) for key, speed in speeds.items()}
    return {**presets, **older}


@contextmanager
def in_force(constants: Constants) -> Iterator[Mapping[str, Preset]]:
    """Gives the presets with these constants. Meanwhile the launchers' profiles have them too."""
    fitted = fitted_with("steps", merged(PARTS["steps"], tables(constants)))
    profiles = {
        name: replace(profile, **fitted["hosts"], **fitted["launchers"].get(name, {}))
        for name, profile in LAUNCHER_PROFILES.items()
    }
    with patch.dict(LAUNCHER_PROFILES, profiles):
        yield _with_sources(presets_with(fitted), constants)
