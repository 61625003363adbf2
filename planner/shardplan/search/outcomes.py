"""What the search of one family is told, and what it reports. These travel between processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import Strategy
from shardplan.solver.problem import Floats


@dataclass(frozen=True, slots=True)
class Brief:
    cutoff: float
    """Only a faster plan is of use."""
    gap: float
    deadline: float
    """It holds only once there is a plan, so that haste never says "nothing fits"."""
    limit: float | None = None
    """For tensors, if not the workload's own."""
    multipliers: Floats | None = None


@dataclass(frozen=True, slots=True)
class Finding:
    row: int
    column: int
    choices: Sequence[Strategy | Storage]
    step_seconds: float
    peak_bytes: int
    solver_seconds: float
    """The floor that the solver minimised, or the host's if that is higher."""
    multipliers: Floats | None = None
    host_seconds: float = 0.0
    """The part of the step in which the device waits for its host."""


@dataclass(frozen=True, slots=True)
class Outcome:
    bounds: list[float]
    """For each row, a step time that none of its plans beats; infinite if none fits."""
    findings: list[Finding]
    solved: int = 0
    open_bounds: Sequence[float] = ()
    """Those of the settings that time did not allow."""
    idle_seconds: float = math.inf
    """Of the fastest plan that was passed over because it leaves an axis idle."""
    busy_bounds: Sequence[float] = ()
    """If there was one, the rows' bounds for plans that split every product."""
