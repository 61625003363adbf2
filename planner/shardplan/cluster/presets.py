"""Named devices, and the clusters that `h100:8x8` spells."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from shardplan.cluster.cluster import Cluster
from shardplan.cluster.datasheets import Datasheet, datasheets, datasheets_with
from shardplan.errors import InputError, suggestion
from shardplan.inputs.shapes import parse_shape

_MAKERS_WORDS = re.compile(r"nvidia|amd|tesla|geforce|instinct|gpus?|oam|hbm\de?")


class Preset(Datasheet):
    def cluster(self, sizes: tuple[int, ...]) -> Cluster:
        return Cluster(self.device, self.levels(sizes))


@cache
def _presets() -> dict[str, Preset]:
    return {name: Preset(**vars(sheet)) for name, sheet in datasheets().items()}


def presets_with(fitted: Mapping[str, Any]) -> dict[str, Preset]:
    """The presets under other fitted constants."""
    return {name: Preset(**vars(sheet)) for name, sheet in datasheets_with(fitted).items()}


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
