"""A cluster as a file that people can read and change: with units, and naming its preset."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from shardplan.cluster import Cluster
from shardplan.cluster.presets import find_preset

_UNITS = {
    "B/s": ("bandwidth", "memory_bandwidth"),
    "FLOP/s": ("compute",),
    "us": ("latency", "launch", "host"),
}


def cluster_document(cluster: Cluster) -> dict[str, Any]:
    """Of a device with a preset, only what differs from it."""
    device = _spelled(cluster.device.to_dict())
    if known := find_preset(cluster.device.name):
        device = {"preset": known.device.name} | _changes(device, _spelled(known.device.to_dict()))
    return {"device": device, "levels": [_spelled(level.to_dict()) for level in cluster.levels]}


def cluster_text(document: Mapping[str, Any], comments: Sequence[str] = ()) -> str:
    import yaml  # slow to import

    plain = ("".join(letter if letter.isprintable() else " " for letter in comment) for comment in comments)
    # Only at spaces, so that the lines can be joined again.
    wrapper = textwrap.TextWrapper(
        108, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    lines = [line for text in plain for line in wrapper.wrap(text)]
    body = yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False, default_flow_style=False)
    return "".join(f"# {line}\n" for line in lines) + body


def _changes(ours: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _changes(value, usual[key]) if key == "efficiency" else value
        for key, value in ours.items()
        if value != usual[key]
    }


def _spelled(value: Any, unit: str | None = None) -> Any:
    if isinstance(value, dict):
        return {
            key: _spelled(item, unit or next((name for name, keys in _UNITS.items() if key in keys), None))
            for key, item in value.items()
        }
    if isinstance(value, str) or (isinstance(value, int) and not unit):
        return value
    if unit is None:
        return float(f"{value:.4g}")
    if unit == "us":
        return f"{float(f'{value * 1e6:.4g}'):g} us"
    power = max(power for power in range(5) if value >= 1000**power or not power)
    return f"{float(f'{value / 1000**power:.4g}'):g} {('', 'k', 'M', 'G', 'T')[power]}{unit}"
