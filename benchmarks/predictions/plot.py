"""Predicted against measured step times, a panel for each source."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

NAMES = {
    "llm-foundry": "LLM Foundry",
    "vtrain": "vTrain",
    "simumax": "SimuMax",
    "nemo": "NeMo and Megatron Bridge",
}
BAND = 0.15


def draw(points: Mapping[str, Sequence[tuple[float, float, bool]]], file: Path) -> None:
    """Each point has the measured time, the predicted, and whether the run had a pipeline."""
    figure = Figure(figsize=(10.5, 7), layout="constrained")
    for number, (source, runs) in enumerate(sorted(points.items(), key=lambda item: -len(item[1])), 1):
        axes = figure.add_subplot(2, 3, number, xscale="log", yscale="log", aspect="equal")
        pairs, pipelined = np.array([run[:2] for run in runs]), np.array([run[2] for run in runs])
        ends = np.array([np.min(pairs) / 1.4, np.max(pairs) * 1.4])
        band = axes.fill_between(ends, ends * (1 - BAND), ends * (1 + BAND), color="0.88", linewidth=0)
        (line,) = axes.plot(ends, ends, color="0.45", linewidth=0.7)
        dots = [
            axes.scatter(*pairs[some].T, s=12, color=color, marker=marker, alpha=0.6, linewidths=0, zorder=3)
            for some, color, marker in ((~pipelined, "#1f5fa8", "o"), (pipelined, "#d9730d", "^"))
        ]
        title = f"{NAMES.get(source, source)}, {len(pairs)} runs"
        axes.set(xlim=ends, ylim=ends, title=title, xlabel="Measured step (s)", ylabel="Predicted step (s)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    labels = ["A run, its model left out of the fit", "A run with a pipeline", "Exact", f"Within {BAND:.0%}"]
    figure.legend([*dots, line, band], labels, loc="center", bbox_to_anchor=(0.84, 0.27), frameon=False)
    figure.savefig(file, dpi=110)
