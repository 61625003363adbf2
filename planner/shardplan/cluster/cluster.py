"""A cluster is one kind of device and the levels of links between them."""

import math
from dataclasses import dataclass
from typing import Any, Self

from shardplan.cluster.hardware import MAX_DEVICES, Device, Level
from shardplan.cluster.presets import Preset, all_presets
from shardplan.errors import InputError
from shardplan.inputs.shapes import format_shape


@dataclass(frozen=True, slots=True)
class Cluster:
    """A device and its link levels, outermost first: racks, nodes, devices."""

    device: Device
    levels: tuple[Level, ...]

    def __post_init__(self) -> None:
        if self.devices > MAX_DEVICES:
            raise InputError(
                f"The cluster has {self.devices:,} devices, and the limit is {MAX_DEVICES:,}. Use fewer."
            )

    @classmethod
    def of_preset(cls, preset: Preset, sizes: tuple[int, ...]) -> Self:
        return cls(preset.device, preset.levels(sizes))

    @property
    def devices(self) -> int:
        return math.prod(level.size for level in self.levels)

    def host_share_bytes(self, node_bytes: int | None = None) -> int:
        """One device's share of its node's memory. A preset's figure is that of a full node, even if part is used."""
        sharing = self.levels[-1].size if self.levels else 1
        if node_bytes is None:
            node_bytes, known = self.device.host_memory_bytes, all_presets().get(self.device.name)
            if known and known.device.host_memory_bytes == node_bytes:
                sharing = max(sharing, known.node.size)
        return node_bytes // sharing

    @property
    def spelling(self) -> str | None:
        """The short name that loads as this very cluster, such as `h100:8x8`, if there is one."""
        known, sizes = all_presets().get(self.device.name), tuple(level.size for level in self.levels)
        if known is None or not (len(sizes) == 2 or (len(sizes) == 1 and sizes[0] <= known.node.size)):
            return None
        is_preset = known.device == self.device and known.levels(sizes) == self.levels
        return f"{self.device.name}:{format_shape(sizes)}" if is_preset else None

    @property
    def name(self) -> str:
        return self.spelling or f"{self.devices} × {self.device.name}"

    def to_dict(self) -> dict[str, Any]:
        """Every number spelled out, so that a saved plan outlives a change to a preset."""
        return {"device": self.device.to_dict(), "levels": [level.to_dict() for level in self.levels]}
