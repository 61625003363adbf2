"""Finds the fastest setting that fits: bound, solve, simulate, and tighten the limit if the simulator objects."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from shardplan.cluster import Mesh
from shardplan.plans.prices import Prices
from shardplan.plans.setting import MODEL, Setting
from shardplan.plans.simulator import Simulation, simulate
from shardplan.plans.tables import Tables
from shardplan.plans.words import summary
from shardplan.search.floors import Floor, floor
from shardplan.search.formulation import TIE_BREAK, TIME_ROWS, Formulation, formulate
from shardplan.search.progress import Progress, Update
from shardplan.search.tidying import tidied
from shardplan.solver import Problem, Solution, close_gap, relax
from shardplan.solver.solving import MAX_VARIABLES

GAP = 0.002
"""A setting is solved to within this share of its best, and skipped if it cannot win by more."""
ROUGH_GAP = 0.01
RECIPE_MARGIN = 0.005
"""A plain recipe, which any launcher can run, is kept unless another plan is faster by more than this."""
MAX_TIGHTENINGS = 8
VARIABLES_A_SECOND = 150
"""The size of the largest ILP follows from the time limit and not from the clock, so plans repeat."""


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
        self._variables = min(max(int(time_limit * VARIABLES_A_SECOND), 2000), MAX_VARIABLES)
        self._said = Update("")
        self._open: set[Setting] = set()
        self._tables: dict[Mesh, Tables] = {}
        self._floors: dict[Hashable, Floor] = {}

    def say(self, stage: str, best: Found | None = None) -> None:
        if best and best.step_seconds < (self._said.best_seconds or math.inf):
            self._said = Update(stage, best.step_seconds, summary(best.simulation.routes))
        self.progress(replace(self._said, stage=stage))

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
        """Solves every setting that might win roughly, and then those that still might to the end.

        The time limit never stops the search before something fits, so that "nothing fits" is always true.
        """
        ordered = sorted(
            settings, key=lambda s: (s.roles.count(MODEL) > 1, s.recompute, s.roles.count(MODEL), s.passes)
        )
        rough = []
        for number, setting in enumerate(ordered):
            least = self.floor(setting)
            self.bounds[setting] = least.seconds if least.nbytes <= setting.tensor_limit_bytes else math.inf
            self.say(f"{label}: candidate {number + 1} of {len(ordered)}", best)
            best = self._challenge(best, setting, thorough=False)
            rough += [setting] * (setting in self._open)
        for setting in sorted(rough, key=self.bounds.__getitem__):
            if best is None or self.bounds[setting] * (1 + TIE_BREAK) < best.solution.cost * (1 - self.gap):
                self.say(f"{label}: closing the gap", best)
                best = self._challenge(best, setting, thorough=True)
        return best

    def _challenge(self, best: Found | None, setting: Setting, *, thorough: bool) -> Found | None:
        plainer = best and best.simulation.setting.recipe and not setting.recipe
        cutoff = best.step_seconds * (1 - (RECIPE_MARGIN if plainer else self.gap)) if best else math.inf
        if self.bounds[setting] >= cutoff:
            return best
        if best and time.monotonic() > self.deadline:
            self.unfinished.append(setting)
            return best
        found = self._solve(setting, cutoff, thorough)
        if found is None or (best and _leaves_an_axis_idle(found.simulation)):
            return best
        if best and best.simulation.setting == setting:  # the same setting again, now with a better bound
            winner = min(best, found, key=lambda each: each.step_seconds)
            return replace(winner, solution=replace(winner.solution, lower_bound=found.solution.lower_bound))
        return found if found.step_seconds < cutoff else best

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
        fast = close_gap(relax(problem), deadline=time.monotonic() + 2, gap=10 * self.gap, thorough=False)
        solution = fast if fast.choice else replace(fast, choice=lean.choice, cost=problem.cost(lean.choice))
        return Found(_simulated(formulation, solution), solution)

    def _solve(self, setting: Setting, cutoff: float, thorough: bool) -> Found | None:
        formulation = formulate(self.prices(setting))
        problem, limit = formulation.problem, setting.tensor_limit_bytes
        first = solution = self._best(problem, cutoff, thorough)
        if first.gap > self.gap * 1.001:
            self._open.add(setting)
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
            if (solution := self._best(problem, cutoff, thorough)).lower_bound == math.inf:
                # The simulator's excess need not be the same for another plan, so the leanest may still fit.
                lean = self._least_memory(setting)
                bounded = replace(lean.solution, lower_bound=first.lower_bound)
                return Found(lean.simulation, bounded) if lean.simulation.fits else None
        return None

    def _best(self, problem: Problem, cutoff: float, thorough: bool) -> Solution:
        deadline = self.deadline if cutoff < math.inf else max(self.deadline, time.monotonic() + 2)
        cutoff *= 1 + TIE_BREAK
        relaxation = relax(problem, cutoff=cutoff, deadline=deadline)
        gap = self.gap if thorough else max(self.gap, ROUGH_GAP)
        return close_gap(
            relaxation,
            cutoff=cutoff,
            deadline=deadline,
            gap=gap,
            thorough=thorough,
            max_variables=self._variables,
        )


def _leaves_an_axis_idle(simulation: Simulation) -> bool:
    """A plan whose devices mostly repeat each other's products is a plan for a smaller cluster."""
    routes = simulation.routes
    flops = {i: routes.program.rows[i].flops(routes.prices.call(i)) for i in routes.program.operators}
    return any(
        2
        * sum(
            n
            for i, n in flops.items()
            if routes.assignment.strategy(i).uses[axis] not in routes.prices.factoring(i).sizes
        )
        >= sum(flops.values())
        > 0
        for axis, role in enumerate(simulation.setting.roles)
        if role == MODEL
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
