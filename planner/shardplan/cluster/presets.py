"""Named devices, and the clusters that `h100:8x8` spells."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from shardplan.cluster.fields import device_from, level_from
from shardplan.cluster.fitted import FITTED
from shardplan.cluster.hardware import Cluster, Device, Level
from shardplan.errors import InputError, suggestion
from shardplan.inputs.shapes import format_shape, parse_shape
from shardplan.inputs.units import parse_bytes

CONTEXT_BYTES = 2**30
"""Outside the allocator: about 0.7 GiB in public out-of-memory messages, and an estimate for NCCL's buffers."""
_MAKERS_WORDS = re.compile(r"nvidia|amd|tesla|geforce|instinct|gpus?|oam|hbm\de?")


@dataclass(frozen=True, slots=True)
class Preset:
    """A device with the links that it usually has. `node.size` is a full node."""

    device: Device
    node: Level
    network: Level
    aliases: tuple[str, ...]

    def cluster(self, sizes: tuple[int, ...]) -> Cluster:
        levels = (self.network, self.node)[-len(sizes) :]
        return Cluster(
            self.device, tuple(replace(level, size=n) for level, n in zip(levels, sizes, strict=True))
        )


@cache
def _presets() -> dict[str, Preset]:
    return presets_with(FITTED)


def presets_with(fitted: Mapping[str, Any]) -> dict[str, Preset]:
    """A GPU with no fitted constants of its own takes those common to all, or those of the one it is `like`."""
    presets = {}
    for name, stated in _datasheets().items():
        table = _merged(fitted["default"], {"network": {"efficiency": fitted["nccl"]["network_efficiency"]}})
        if name != "cpu":
            table = _merged(table, fitted["gpu"]) | {"reserve": _reserve(stated["memory"], fitted)}
        for source in (stated.get("like"), name):
            table = _merged(table, fitted["devices"].get(source, {}))
        table = _merged(table, stated)
        table.pop("like", None)
        node = level_from(table.pop("node"), name, "gpus")
        network = level_from(table.pop("network") | {"size": 1}, name, "nodes")
        aliases = tuple(table.pop("aliases", ()))
        presets[name] = Preset(device_from(table | {"name": name}, name), node, network, aliases)
    return presets


def _reserve(memory: str, fitted: Mapping[str, Any]) -> int:
    """On a full device, to the nearest 64 MiB."""
    share: float = fitted["reserve"]["share"]
    return round((CONTEXT_BYTES + share * parse_bytes(memory, "memory")) / 2**26) << 26


@cache
def _datasheets() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("devices.toml").read_text("utf-8"))


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key: {**under[key], **over[key]} for key in over if isinstance(under.get(key), dict)}
    return {**under, **over, **both}


def device_presets() -> list[str]:
    return list(_presets())


def find_preset(name: str) -> Preset | None:
    """`h100`, or as the maker or driver spells it: `NVIDIA H100 80GB HBM3`, `NVIDIA A100-SXM4-40GB`."""
    words = sorted(_words(name))
    for known, found in _presets().items():
        if any(words == sorted(spelling.split("-")) for spelling in (known, *found.aliases)):
            return found
    return None


def _words(name: str) -> list[str]:
    text = re.sub(r"(?<=\d) gb\b", "gb", re.sub(r"sxm\d", "sxm", name.strip()[:200].lower()))
    return [word for word in re.findall(r"[^\s_-]+", text) if not _MAKERS_WORDS.fullmatch(word)]


def preset(name: str) -> Preset:
    if found := find_preset(name):
        return found
    key = "-".join(_words(name))
    longer = [known for known in _presets() if known.startswith(f"{key}-")]
    hint = f" Did you mean {' or '.join(map(repr, longer))}?" if longer else suggestion(key, _presets())
    if kin := next((word for word in _words(name) if word in _presets()), None):
        hint = f" For another form of the {kin}, write a cluster file with `preset: {kin}` and what differs."
    raise InputError(f"Unknown device '{name[:60]}'.{hint} The presets are {', '.join(_presets())}.")


def preset_cluster(spec: str) -> Cluster:
    """`h100` is one device, `h100:4` one node, `h100:8x8` eight nodes, and `h100:16` two full nodes."""
    name, colon, counts = spec.partition(":")
    chosen = preset(name)
    name, full = chosen.device.name, chosen.node.size
    sizes = parse_shape(counts, f"the size of the {name} cluster") if colon else (1,)
    if len(sizes) > 2:
        raise InputError(
            f"'{spec}' has {len(sizes)} levels, but a preset has nodes x devices. "
            "Describe more levels in a YAML file."
        )
    if len(sizes) == 1 and sizes[0] > full:
        if sizes[0] % full:
            raise InputError(
                f"{sizes[0]} × {name} do not fill nodes of {full}. "
                f"Write nodes x devices, like {name}:{sizes[0] // full}x{full}."
            )
        sizes = (sizes[0] // full, full)
    return chosen.cluster(sizes)


def preset_spelling(cluster: Cluster) -> str | None:
    """The short name that loads as this cluster, if there is one."""
    chosen = _presets().get(cluster.device.name)
    sizes = tuple(level.size for level in cluster.levels)
    if (
        chosen
        and len(sizes) in (1, 2)
        and chosen.cluster(sizes) == cluster
        and (len(sizes) == 2 or sizes[0] <= chosen.node.size)
    ):
        return f"{cluster.device.name}:{format_shape(sizes)}"
    return None
