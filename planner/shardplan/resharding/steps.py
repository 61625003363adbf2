"""One step of a path, and the buffers that the runtime allocates for it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from shardplan.resharding.layout import Axes, Layout

StepKind = Literal[
    "slice", "all_gather", "all_to_all", "all_reduce", "reduce_scatter", "permute", "make_partial", "exchange"
]
STEP_KINDS: tuple[StepKind, ...] = get_args(StepKind)
LOCAL_KINDS = ("slice", "make_partial")


@dataclass(frozen=True, slots=True)
class Step:
    """One collective or local copy. `S01,R` becomes `S0,R` by an all-gather over axis 1.

    Bytes are the fullest device's. While a step runs, its input, output and temporary bytes are all live.
    """

    kind: StepKind
    axes: Axes
    layout: Layout  # after the step
    seconds: float
    nbytes: int  # the buffer as `collective_seconds` counts it; for an exchange, the most that a device moves
    output_bytes: int
    temporary_bytes: int
    spread: Axes = ()  # replica axes whose devices share the sending, in a permute or an exchange

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "axes": list(self.axes),
            "layout": str(self.layout),
            "seconds": self.seconds,
            "output_bytes": self.output_bytes,
            "temporary_bytes": self.temporary_bytes,
        }
