"""Replays a step on a compute stream and a network stream.

A collective between operators blocks both. Parameter gathers and gradient reductions queue on the network
and advance while the device computes. A unit's gather starts one unit ahead, and its reduction when its
backward ends. A path's next collective starts only at a unit's edge, as in the runtime, and nothing overlaps
across the ends of a forward or a backward pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardplan.cluster import collective_seconds
from shardplan.plans.prices import Collective
from shardplan.plans.routes import Routes
from shardplan.resharding import Step
from shardplan.resharding.steps import LOCAL_KINDS


@dataclass(slots=True)
class Traffic:
    """All of a step's collectives of one kind, over the same axes, for the same purpose."""

    calls: int = 0
    nbytes: int = 0
    seconds: float = 0.0


TrafficKey = tuple[str, int, str, tuple[int, ...]]
"""What moves, the site that it moves for (or -1 for a bucket of parameters), the kind, and the axes."""


@dataclass(frozen=True)
class Timing:
    compute_seconds: float
    blocking_seconds: float
    exposed_seconds: float
    """Waiting for parameter gathers and gradient reductions."""
    optimizer_seconds: float
    traffic: dict[TrafficKey, Traffic]

    @property
    def step_seconds(self) -> float:
        return self.compute_seconds + self.blocking_seconds + self.exposed_seconds + self.optimizer_seconds


def time_step(routes: Routes) -> Timing:
    replay, passes = _Replay(routes), routes.setting.passes
    replay.forward(1, first=True)
    replay.backward(1, last=True)
    if passes > 1:
        replay.forward(passes - 1, first=False)
        replay.backward(passes - 1, last=False)
    prices, assignment = routes.prices, routes.assignment
    updated = sum(
        prices.elements(i, assignment.storage(i).layout) * prices.update_bytes(i)
        for i in routes.program.parameters
    )
    return Timing(
        replay.compute,
        replay.blocking,
        replay.exposed,
        prices.streaming_seconds(updated),
        dict(replay.traffic),
    )


def buckets(paths: Iterable[Sequence[Step]]) -> dict[tuple[int, str, tuple[int, ...]], int]:
    """The bytes of each shared collective: paths share one where their n-th collectives are alike."""
    found: dict[tuple[int, str, tuple[int, ...]], int] = defaultdict(int)
    for path in paths:
        for number, step in enumerate(step for step in path if step.kind not in LOCAL_KINDS):
            found[number, step.kind, step.axes] += step.nbytes
    return found


@dataclass(slots=True)
class _Convoy:
    stages: list[float]
    """The seconds of the collectives that have yet to start."""
    done_at: float = 0.0
    """The point of the queue at which those under way end."""


class _Replay:
    """Each phase is replayed once and counted `repeats` times."""

    def __init__(self, routes: Routes) -> None:
        self.routes = routes
        self.compute = self.blocking = self.exposed = 0.0
        self.traffic: dict[TrafficKey, Traffic] = defaultdict(Traffic)
        self._repeats = 1
        self._queued = self._sent = 0.0  # seconds of background traffic

    def forward(self, repeats: int, *, first: bool) -> None:
        self._repeats, routes = repeats, self.routes
        wanted = [
            [i for i in unit if first or routes.movements[i].zero == 3]
            for unit in routes.structure.unit_parameters
        ]
        arriving = self._gather(wanted[0])
        for number, unit in enumerate(routes.structure.units):
            self._finish([arriving])
            arriving = self._gather(wanted[number + 1] if number + 1 < len(wanted) else [])
            for index in unit:
                self._run_forward(index)

    def backward(self, repeats: int, *, last: bool) -> None:
        self._repeats, routes = repeats, self.routes
        units = routes.structure.units
        wanted = [[i for i in unit if routes.movements[i].zero == 3] for unit in routes.needed_in_backward]
        arriving = self._gather(wanted[-1])
        reducing: list[_Convoy] = []
        for number in reversed(range(len(units))):
            self._finish([arriving])
            arriving = self._gather(wanted[number - 1] if number else [])
            for index in units[number]:
                self._run_backward(index)
            moves = [routes.movements[index] for index in routes.structure.unit_parameters[number]]
            if any(move.gradient_bytes for move in moves):
                reducing = [convoy for convoy in reducing if self._advance(convoy)]
                self._work(sum(move.gradient_seconds for move in moves))
                reducing.append(
                    self._start("gradients", [move.each_pass + move.each_step * last for move in moves])
                )
        self._finish(reducing)

    def _run_forward(self, index: int, *, computes: bool = True) -> None:
        cost = self.routes.costs[index]
        for route in self.routes.of[index]:
            self._block("activations", route.source, route.forward)
        if computes:
            self._block("activations", index, cost.forward_collectives)
            self._work(cost.forward_seconds)

    def _run_backward(self, index: int) -> None:
        cost = self.routes.costs[index]
        if index in self.routes.setting.replayed:
            self._run_forward(index, computes=index not in self.routes.setting.replays.spared)
        for route in self.routes.of[index]:
            self._block("activation gradients", route.source, route.backward)
            if route.regathered:
                self._block("activations", route.source, route.forward)
        self._block("activation gradients", index, cost.backward_collectives)
        self._work(cost.backward_seconds)

    def _work(self, seconds: float) -> None:
        self.compute += seconds * self._repeats
        self._sent = min(self._queued, self._sent + seconds)

    def _block(self, what: str, index: int, steps: Sequence[Step | Collective]) -> None:
        for step in steps:
            if step.kind not in LOCAL_KINDS:
                self.blocking += step.seconds * self._repeats
                self._count(
                    (what, self.routes.structure.site_of[index], step.kind, step.axes),
                    step.nbytes,
                    step.seconds,
                )

    def _gather(self, parameters: list[int]) -> _Convoy:
        moves = [self.routes.movements[index] for index in parameters]
        self._work(sum(move.cast_seconds for move in moves))
        return self._start("weights", [move.gather for move in moves])

    def _start(self, what: str, paths: list[tuple[Step, ...]]) -> _Convoy:
        stages: dict[int, float] = defaultdict(float)
        for (number, kind, axes), nbytes in buckets(paths).items():
            seconds = collective_seconds(self.routes.setting.mesh, kind, axes, float(nbytes))
            stages[number] += seconds
            self._count((what, -1, kind, axes), nbytes, seconds)
        convoy = _Convoy([stages[number] for number in sorted(stages)])
        self._advance(convoy)
        return convoy

    def _advance(self, convoy: _Convoy) -> bool:
        """Waits for a convoy's collectives under way, starts its next, and says whether there were any."""
        self.exposed += max(convoy.done_at - self._sent, 0) * self._repeats
        self._sent = max(convoy.done_at, self._sent)
        if not convoy.stages:
            return False
        convoy.done_at = self._queued = self._queued + convoy.stages.pop(0)
        return True

    def _finish(self, convoys: list[_Convoy]) -> None:
        while convoys:
            convoys = [convoy for convoy in convoys if self._advance(convoy)]

    def _count(self, key: TrafficKey, nbytes: int, seconds: float) -> None:
        traffic = self.traffic[key]
        traffic.calls += self._repeats
        traffic.nbytes += nbytes * self._repeats
        traffic.seconds += seconds * self._repeats
