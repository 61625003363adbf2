"""The devices of `devices.toml`, with their usual links and their fitted constants."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from shardplan.cluster.fields import device_from, level_from
from shardplan.cluster.fitted import FITTED
from shardplan.cluster.hardware import Device, Level
from shardplan.inputs.units import parse_bytes

CONTEXT_BYTES = 2**30
"""Outside the allocator: about 0.7 GiB in public out-of-memory messages, and an estimate for NCCL's buffers."""


@dataclass(frozen=True)
class Datasheet:
    """A device with the links that it usually has. `node.size` is a full node."""

    device: Device
    node: Level
    network: Level
    aliases: tuple[str, ...]

    def levels(self, sizes: tuple[int, ...]) -> tuple[Level, ...]:
        """The levels for one size, that of a node, or for nodes x devices."""
        usual = (self.network, self.node)[-len(sizes) :]
        return tuple(replace(level, size=n) for level, n in zip(usual, sizes, strict=True))


@cache
def datasheets() -> dict[str, Datasheet]:
    return datasheets_with(FITTED)


def datasheets_with(fitted: Mapping[str, Any]) -> dict[str, Datasheet]:
    """A GPU with no fitted constants of its own takes those common to all, or those of the one it is `like`."""
    sheets = {}
    for name, stated in _stated().items():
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
        sheets[name] = Datasheet(device_from(table | {"name": name}, name), node, network, aliases)
    return sheets


def _reserve(memory: str, fitted: Mapping[str, Any]) -> int:
    """The memory to reserve on a full device, to the nearest 64 MiB."""
    share: float = fitted["reserve"]["share"]
    return round((CONTEXT_BYTES + share * parse_bytes(memory, "memory")) / 2**26) << 26


@cache
def _stated() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("devices.toml").read_text("utf-8"))


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key: {**under[key], **over[key]} for key in over if isinstance(under.get(key), dict)}
    return {**under, **over, **both}
