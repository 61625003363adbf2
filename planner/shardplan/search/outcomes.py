"""What the search of one family is told, and what it reports. These travel between processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import Strategy
from shardplan.simulator.simulation import Simulation
from shardplan.solver.problem import Floats


@dataclass(frozen=True, slots=True)
class SearchLimits:
    cutoff: float
    """Only a faster plan is of use."""
    gap: float
    deadline: float
    """It holds only once there is a plan, so that haste never says "nothing fits"."""
    memory_bytes: float | None = None
    """For tensors. If it is None, the Searcher fills in its own budget."""
    multipliers: Floats | None = None
    """The solver's dual prices for an earlier plan, from which it starts."""


@dataclass(frozen=True, slots=True)
class Finding:
    """A simulated plan, at one place in its family's grid."""

    row: int
    column: int
    choices: Sequence[Strategy | Storage]
    step_seconds: float
    peak_bytes: int
    solver_seconds: float
    """The solver's objective, or the host's bound if that is higher."""
    multipliers: Floats | None
    host_seconds: float
    """The part of the step in which the device waits for its host."""
    charged_bytes: int
    """As in Simulation."""

    @classmethod
    def of(cls, run: Simulation, row: int, column: int, cost: float, multipliers: Floats | None) -> Self:
        choices, host = run.routes.sharding.choices, run.timing.host_seconds
        return cls(
            row,
            column,
            choices,
            run.step_seconds,
            run.peak.nbytes,
            cost,
            multipliers,
            host,
            run.charged_bytes,
        )


@dataclass(frozen=True, slots=True)
class Outcome:
    bounds: list[float]
    """For each row, a step time that none of its plans beats; infinite if none fits."""
    findings: list[Finding]
    solved: int = 0
    open_bounds: Sequence[float] = ()
    """Those of the configs that time did not allow."""
    idle_seconds: float = math.inf
    """Of the fastest plan that was passed over because it leaves an axis idle."""
    busy_bounds: Sequence[float] = ()
    """If there was one, the rows' bounds for plans that split every product."""
