"""A cluster as a file that people can read and change: with units, its preset's name, and comments on the fit."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardplan.calibration.fitting.observed import STEP, STEP_NOTES
from shardplan.calibration.timings import Fit
from shardplan.cluster import Cluster, load_cluster
from shardplan.cluster.presets import find_preset

_EARLIER = "Earlier: "
_UNITS = {
    "B/s": ("bandwidth", "memory_bandwidth", "host_bandwidth"),
    "FLOP/s": ("compute",),
    "us": ("latency", "launch", "host"),
}


@dataclass(frozen=True)
class Calibration:
    cluster: dict[str, Any]
    """The cluster file's content."""
    fits: list[Fit]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def cluster_document(cluster: Cluster) -> dict[str, Any]:
    """Of a device with a preset, only what differs from it."""
    device = _spelled(cluster.device.to_dict())
    if known := find_preset(cluster.device.name):
        device = {"preset": known.device.name} | _changes(device, _spelled(known.device.to_dict()))
    return {"device": device, "levels": [_spelled(level.to_dict()) for level in cluster.levels]}


def comments_on(found: Calibration, earlier_file: str = "") -> list[str]:
    """The earlier comments follow the new, but for those on a fit or a correction that has been replaced."""
    lines = [
        f"Fitted to {fit.what} ({fit.timings} timed): median error {fit.error:.1%}, from {fit.error_before:.1%}."
        for fit in found.fits
    ] + found.notes
    replaced = [f"Fitted to {fit.what} (" for fit in found.fits]
    if any(fit.what == STEP for fit in found.fits) or load_cluster(found.cluster).device.correction == 1:
        replaced += [f"Fitted to {STEP} (", *STEP_NOTES]
    earlier = dict.fromkeys(line.removeprefix(_EARLIER) for line in _heading(earlier_file))
    kept = [line for line in earlier if line not in lines and not line.startswith(tuple(replaced))]
    return lines + [_EARLIER + line for line in kept]


def _heading(text: str) -> list[str]:
    """The comments above the first value. An indented line continues the one before it."""
    found: list[str] = []
    for line in map(str.strip, text.splitlines()):
        if line not in ("", "---") and not line.startswith("#"):
            break
        if found and re.match(r"#\s{3}", line):
            found[-1] += f" {line[1:].strip()}"
        elif line.startswith("#") and (comment := line.lstrip("#").strip()):
            found.append(comment)
    return found


def cluster_text(document: Mapping[str, Any], comments: Sequence[str] = ()) -> str:
    import yaml  # slow to import

    plain = ("".join(letter if letter.isprintable() else " " for letter in comment) for comment in comments)
    # Only at spaces, so that the lines can be joined again.
    filler = textwrap.TextWrapper(108, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    lines = [line for text in plain for line in filler.wrap(text)]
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
