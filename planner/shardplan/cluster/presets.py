"""The devices of `devices.toml`, with their usual links and their fitted constants."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from shardplan.cluster.fields import device_from, level_from
from shardplan.cluster.fitted import FITTED, merged
from shardplan.cluster.hardware import Device, Level
from shardplan.errors import InputError, suggestion
from shardplan.inputs.units import parse_bytes

CONTEXT_BYTES = 2**30
"""Outside the allocator: about 0.7 GiB in public out-of-memory messages, and an estimate for NCCL's buffers."""
_MAKERS_WORDS = re.compile(r"nvidia|amd|tesla|geforce|instinct|gpus?|oam|hbm\de?")


@dataclass(frozen=True)
class Preset:
    """A device with the links that it usually has. `node.size` is a full node."""

    device: Device
    node: Level
    network: Level
    aliases: tuple[str, ...]
    rack_devices: int = 0
    """The most devices that NVLink joins, if it spans nodes."""

    def levels(self, sizes: tuple[int, ...]) -> tuple[Level, ...]:
        """The levels for one size, that of a node, or for nodes x devices."""
        if self.rack_devices and len(sizes) == 2:
            nodes, per_node = sizes
            joined = self.domain_nodes(nodes, per_node)
            domain = replace(self.node, size=joined * per_node, per_node=per_node)
            return replace(self.network, size=nodes // joined), domain
        usual = (self.network, self.node)[-len(sizes) :]
        return tuple(replace(level, size=n) for level, n in zip(usual, sizes, strict=True))

    def domain_nodes(self, nodes: int, per_node: int) -> int:
        """The nodes of each NVLink domain. A job of several racks takes equally many of each, as Slurm's segments do.

        That is the largest power of two that a rack holds, or where that leaves a rest, the most that leave none.
        """
        most = max(self.rack_devices // max(per_node, self.node.size), 1)
        usual = 1 << most.bit_length() - 1
        return usual if nodes % usual == 0 else max(n for n in range(1, most + 1) if nodes % n == 0)


@cache
def all_presets() -> dict[str, Preset]:
    return presets_with(FITTED)


def presets_with(fitted: Mapping[str, Any]) -> dict[str, Preset]:
    """A GPU with no fitted constants of its own takes those common to all, or those of the one it is `like`."""
    presets = {}
    for name, stated in _stated().items():
        table: dict[str, Any] = {"network": {"efficiency": fitted["nccl"]["network_efficiency"]}}
        if name != "cpu":
            table = merged(table, fitted["gpu"]) | {"reserve": _reserve(stated["memory"], fitted)}
            for source in (stated.get("like"), name):
                table = merged(table, fitted["devices"].get(source, {}))
        table = merged(table, stated)
        table.pop("like", None)
        node = level_from(table.pop("node"), name, "gpus")
        network = level_from(table.pop("network") | {"size": 1}, name, "nodes")
        aliases = tuple(table.pop("aliases", ()))
        rack_devices = table.pop("rack", 0)
        presets[name] = Preset(
            device_from(table | {"name": name}, name), node, network, aliases, rack_devices
        )
    return presets


def _reserve(memory: str, fitted: Mapping[str, Any]) -> int:
    """The memory to reserve on a full device, to the nearest 64 MiB."""
    share: float = fitted["reserve"]["share"]
    return round((CONTEXT_BYTES + share * parse_bytes(memory, "memory")) / 2**26) << 26


@cache
def _stated() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("devices.toml").read_text("utf-8"))


def device_presets() -> list[str]:
    return list(all_presets())


def find_preset(name: str) -> Preset | None:
    """`h100`, or as the maker or driver spells it: `NVIDIA H100 80GB HBM3`, `NVIDIA A100-SXM4-40GB`."""
    words = sorted(_words(name))
    for known, found in all_presets().items():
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
    longer = [known for known in all_presets() if known.startswith(f"{key}-")]
    hint = f" Did you mean {' or '.join(map(repr, longer))}?" if longer else suggestion(key, all_presets())
    if kin := next((word for word in _words(name) if word in all_presets()), None):
        hint = f" For another form of the {kin}, write a cluster file with `preset: {kin}` and what differs."
    raise InputError(f"Unknown device '{name[:60]}'.{hint} The presets are {', '.join(all_presets())}.")
