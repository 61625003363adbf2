"""The comments at the top of a calibrated cluster file, including those of the file that it started from."""

import re

from shardplan.calibration.calibrating import Calibration
from shardplan.calibration.fitting.observed import STEP, STEP_NOTES
from shardplan.cluster import load_cluster

_EARLIER = "Earlier: "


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
    return lines + [
        _EARLIER + line for line in earlier if line not in lines and not line.startswith(tuple(replaced))
    ]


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
