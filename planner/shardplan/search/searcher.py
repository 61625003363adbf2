"""Finds the fastest setting that fits: bound, solve, simulate, and tighten the limit if the simulator objects."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from shardplan.cluster import Mesh
from shardplan.plans.prices import Prices, Tables
from shardplan.plans.setting import MODEL, Setting
from shardplan.plans.simulator import Simulation, simulate
from shardplan.search.floors import Floor, floor
from shardplan.search.formulation import TIE_BREAK, TIME_ROWS, Formulation, formulate
from shardplan.search.tidying import tidied
from shardplan.solver import Problem, Solution, close_gap, relax

GAP = 0.002
"""A setting is solved to within this share of its best, and skipped if it cannot win by more."""
RECIPE_MARGIN = 0.005
"""A plain recipe, which any launcher can run, is kept unless another plan is faster by more than this."""
MAX_TIGHTENINGS = 8

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Found:
    simulation: Simulation
    solution: Solution

    @property
    def step_seconds(self) -> float:
        return self.simulation.step_seconds


class Searcher:
    def __init__(self, time_limit: float, progress: Progress, gap: float = GAP) -> None:
        self.deadline = time.monotonic() + time_limit
        self.progress, self.gap = progress, gap
        self.bounds: dict[Setting, float] = {}
        """For each setting seen, a step time that no plan in it beats; infinite if none fits."""
        self.unfinished: list[Setting] = []
        self._tables: dict[Mesh, Tables] = {}
        self._floors: dict[Hashable, Floor] = {}

    def prices(self, setting: Setting) -> Prices:
        return Prices(setting, self._tables.setdefault(setting.mesh, Tables(setting.mesh)))

    def floor(self, setting: Setting) -> Floor:
        key = (
            setting.workload,
            setting.mesh.cluster,
            tuple(setting.sizes.items()),
            setting.passes,
            setting.recompute,
        )
        if key not in self._floors:
            self._floors[key] = floor(self.prices(setting))
        return self._floors[key]

    def fastest(self, settings: Sequence[Setting], label: str, best: Found | None = None) -> Found | None:
        """The time limit never stops the search before something fits, so that "nothing fits" is always true."""
        ordered = sorted(
            settings, key=lambda s: (s.roles.count(MODEL) > 1, s.recompute, s.roles.count(MODEL), s.passes)
        )
        for number, setting in enumerate(ordered):
            plainer = best and best.simulation.setting.recipe and not setting.recipe
            cutoff = best.step_seconds * (1 - (RECIPE_MARGIN if plainer else self.gap)) if best else math.inf
            least = self.floor(setting)
            self.bounds[setting] = least.seconds if least.nbytes <= setting.tensor_limit_bytes else math.inf
            if self.bounds[setting] >= cutoff:
                continue
            if best and time.monotonic() > self.deadline:
                self.unfinished.append(setting)
                continue
            self.progress(f"{label}: candidate {number + 1} of {len(ordered)}")
            found = self._solve(setting, cutoff)
            if found and found.step_seconds < cutoff:
                best = found
        return best

    def smallest(self, settings: Sequence[Setting]) -> Found:
        """The plan that needs least memory, to show what does not fit."""
        leanest: dict[Hashable, Setting] = {}
        for setting in sorted(settings, key=lambda setting: (self.floor(setting).nbytes, -setting.passes)):
            leanest.setdefault((setting.mesh, setting.roles, setting.recipe), setting)
        ordered = sorted(leanest.values(), key=lambda setting: setting.roles.count(MODEL))
        return min(map(self._least_memory, ordered[:8]), key=lambda found: found.simulation.peak.nbytes)

    def _least_memory(self, setting: Setting) -> Found:
        formulation = formulate(self.prices(setting))
        problem = formulation.problem
        lean = relax(replace(problem, clocks=[tuple(problem.limits)], limits={})).best
        assert lean.choice is not None
        # Among the plans that are about as lean, the fastest.
        problem = replace(problem, limits=dict.fromkeys(problem.limits, lean.cost * 1.01))
        fast = close_gap(relax(problem), deadline=time.monotonic() + 2, gap=10 * self.gap)
        solution = fast if fast.choice else replace(fast, choice=lean.choice, cost=problem.cost(lean.choice))
        return Found(_simulated(formulation, solution), solution)

    def _solve(self, setting: Setting, cutoff: float) -> Found | None:
        formulation = formulate(self.prices(setting))
        problem, limit = formulation.problem, setting.tensor_limit_bytes
        first = solution = self._best(problem, cutoff)
        self.bounds[setting] = max(self.bounds[setting], first.lower_bound / (1 + TIE_BREAK))
        for attempt in range(MAX_TIGHTENINGS):
            if solution.timed_out:
                self.unfinished.append(setting)
            if solution.choice is None or solution.cost / (1 + TIE_BREAK) >= cutoff:
                break
            simulation = _simulated(formulation, solution)
            if simulation.fits:
                return Found(simulation, replace(solution, lower_bound=first.lower_bound))
            counted = problem.totals(solution.choice)[TIME_ROWS:].max()
            tighter = counted - (simulation.peak.nbytes - limit) - limit * 0.001 * 2**attempt
            problem = replace(problem, limits=dict.fromkeys(problem.limits, tighter))
            if (solution := self._best(problem, cutoff)).lower_bound == math.inf:
                # The simulator's excess need not be the same for another plan, so the leanest may still fit.
                lean = self._least_memory(setting)
                bounded = replace(lean.solution, lower_bound=first.lower_bound)
                return Found(lean.simulation, bounded) if lean.simulation.fits else None
        return None

    def _best(self, problem: Problem, cutoff: float) -> Solution:
        deadline = self.deadline if cutoff < math.inf else max(self.deadline, time.monotonic() + 2)
        cutoff *= 1 + TIE_BREAK
        return close_gap(
            relax(problem, cutoff=cutoff, deadline=deadline), cutoff=cutoff, deadline=deadline, gap=self.gap
        )


def _simulated(formulation: Formulation, solution: Solution) -> Simulation:
    assert solution.choice is not None
    tidy = simulate(formulation.prices, tidied(formulation, solution.choice))
    plain = formulation.assignment(solution.choice)
    if plain.choices == tidy.routes.assignment.choices:
        return tidy
    return min(
        tidy, simulate(formulation.prices, plain), key=lambda found: (not found.fits, found.step_seconds)
    )
