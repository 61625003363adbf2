"""Replays a step on a compute stream and a network stream.

A collective between operators blocks both. Parameter gathers and gradient reductions queue on the network
and advance while the device computes. A group's gather starts one group ahead, and its reduction when its
backward ends. A path's next collective starts only at a group's edge, as in the runtime, and nothing overlaps
across the ends of a forward or a backward pass. Compute is slower while traffic runs beside it.

The host issues a group's kernels while the device runs earlier ones. The device waits when it has caught up.
Some launchers' hosts are also held up for a part of each collective between operators.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.costs.collective_time import collective_seconds
from shardplan.pricing.chunking import ChunkRoutes, transfer_seconds
from shardplan.pricing.outline import replay_at, wiring_of
from shardplan.pricing.prices import COLLECTIVE_CALLS, Collective
from shardplan.pricing.routes import Routes
from shardplan.resharding import Step
from shardplan.resharding.steps import LOCAL_KINDS


@dataclass(slots=True)
class Traffic:
    """All of a step's collectives of one kind, over the same axes, for the same purpose."""

    calls: int = 0
    nbytes: int = 0
    seconds: float = 0.0


CHUNK_PHASES = ("gather", "forward", "backward", "reduction", "optimizer")
"""A pipeline's stage runs the second and third once for each pass, and the others once a step."""
SEND = "send"
EXPOSED = -2
"""In place of a decision node, for a bucket that has no compute to hide behind."""

TrafficKey = tuple[str, int, str, tuple[int, ...]]
"""What moves, its decision node (or -1 or EXPOSED for a bucket of parameters), the kind, and the axes."""


@dataclass(frozen=True)
class Timing:
    compute_seconds: float
    blocking_seconds: float
    exposed_seconds: float
    """Waiting for parameter gathers and gradient reductions, and the compute that they slow."""
    optimizer_seconds: float
    host_seconds: float
    """Waiting for the host to issue kernels."""
    traffic: dict[TrafficKey, Traffic]
    bubble_seconds: float = 0.0
    """Waiting for a pipeline's other stages."""

    @property
    def step_seconds(self) -> float:
        waiting = self.blocking_seconds + self.exposed_seconds + self.host_seconds + self.bubble_seconds
        return self.compute_seconds + waiting + self.optimizer_seconds


@dataclass(frozen=True, slots=True)
class Span:
    """One event. Those of the lanes compute, blocking, exposed, host and optimizer tile their phase."""

    phase: str
    """first forward, forward, backward, last backward or optimizer; in a chunk, one of CHUNK_PHASES"""
    repeats: int
    lane: str
    """One of those, or background: a gather or a reduction, from its start to its end."""
    start: float
    seconds: float
    node: int
    """For a bucket, a cast or a wait, the first node of the group that it is for."""
    what: str = ""
    kind: str = ""
    axes: tuple[int, ...] = ()
    nbytes: int = 0


def time_step(routes: Routes, spans: list[Span] | None = None) -> Timing:
    """Given a list of `spans`, it also appends every event to that."""
    assert routes.config.pipeline is None, "a pipeline is timed stage by stage"
    replay, passes = _Replay(routes, spans), routes.config.passes
    replay.forward(1, first=True)
    if passes > 1:
        replay.forward(passes - 1, first=False)
        replay.backward(passes - 1, last=False)
    replay.backward(1, last=True)
    return replay.timing(_optimizer_seconds(routes, spans))


def time_chunk(routes: ChunkRoutes, spans: list[Span] | None = None) -> list[Timing]:
    """One run of each of CHUNK_PHASES."""
    gather, forward, backward, reduction, optimizer = (_Replay(routes, spans) for _ in CHUNK_PHASES)
    gather.once_a_step("gather", "kept")
    forward.forward(1, first=False)
    backward.backward(1, last=False)
    reduction.once_a_step("reduction", "each step alone")
    timed = [replay.timing() for replay in (gather, forward, backward, reduction)]
    return [*timed, optimizer.timing(_optimizer_seconds(routes, spans))]


def _optimizer_seconds(routes: Routes, spans: list[Span] | None) -> float:
    prices, updated = routes.prices, 0.0
    for decision, count in wiring_of(prices.workload).parameter_decisions.items():
        index = routes.structure.decisions[decision]
        updated += (
            count * prices.elements(index, routes.sharding.storage(index).layout) * prices.update_bytes(index)
        )
    seconds = prices.streaming_seconds(updated)
    if spans is not None and seconds:
        spans.append(Span("optimizer", 1, "optimizer", 0.0, seconds, -1))
    return seconds


def buckets(paths: Iterable[Sequence[Step]]) -> dict[tuple[int, str, tuple[int, ...]], int]:
    """The bytes of each shared collective: paths share one where their n-th collectives are alike."""
    found: dict[tuple[int, str, tuple[int, ...]], int] = defaultdict(int)
    for path in paths:
        for number, step in enumerate(step for step in path if step.kind not in LOCAL_KINDS):
            found[number, step.kind, step.axes] += step.nbytes
    return found


class _Event(NamedTuple):
    """A kernel, or a collective if it has a key."""

    seconds: float
    host_seconds: float
    node: int
    key: TrafficKey | None = None
    nbytes: int = 0
    what: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class _Stretch:
    """A group's operators in one direction, or one stage of a bucket's collectives."""

    compute_seconds: float
    network_seconds: float
    host_seconds: float
    collectives: list[_Event]

    @classmethod
    def of(cls, events: Iterable[_Event]) -> "_Stretch":
        compute = network = host = 0.0
        collectives = []
        for event in events:
            host += event.host_seconds
            if event.key is None:
                compute += event.seconds
            else:
                network += event.seconds
                collectives.append(event)
        return cls(compute, network, host, collectives)


@dataclass(frozen=True, slots=True)
class _Bucket:
    """The parameters of a group, or their gradients."""

    packing_seconds: float
    stages: list[_Stretch]
    blocks: bool


@dataclass(slots=True)
class _Convoy:
    stages: list[_Stretch]
    """The collectives that have yet to start."""
    node: int
    what: str
    done_at: float = 0.0
    """The point of the queue at which those under way end."""


class _Replay:
    """Each phase is replayed once and counted `repeats` times. Groups of one kind are added up only once."""

    def __init__(self, routes: Routes, spans: list[Span] | None) -> None:
        self.routes, self.spans, self.kinds = routes, spans, routes.outline.kinds
        self.lanes = dict.fromkeys(("compute", "blocking", "exposed", "host"), 0.0)
        self._slowdown = routes.prices.device.overlap_slowdown
        device = routes.prices.device  # starting a collective is torch's own work, under any launcher
        self._starting = COLLECTIVE_CALLS * device.host_seconds * device.correction
        self._stretches: dict[tuple[int, bool], _Stretch] = {}
        self._buckets: dict[tuple[str, int], _Bucket | None] = {}
        self._counts: Counter[_Stretch] = Counter()
        self._begin("", 1)

    def timing(self, optimizer: float = 0.0) -> Timing:
        lanes = self.lanes
        return Timing(
            lanes["compute"], lanes["blocking"], lanes["exposed"], optimizer, lanes["host"], self.traffic()
        )

    def _begin(self, phase: str, repeats: int) -> None:
        self._phase, self._repeats = phase, repeats
        self._clock = self._issued = 0.0  # the device's time and the host's
        self._queued = self._sent = 0.0  # seconds of background traffic
        self._under_way: list[tuple[float, _Event, int]] = []
        self._since = 0.0

    def forward(self, repeats: int, *, first: bool) -> None:
        self._begin("first forward" if first else "forward", repeats)
        self._receive(backward=False)
        wanted, count = "all" if first else "sharded", len(self.kinds)
        arriving = self._start(wanted, 0)
        for number in range(count):
            self._finish(arriving)
            arriving = self._start(wanted, number + 1) if number + 1 < count else []
            self._run(number, backward=False)

    def backward(self, repeats: int, *, last: bool) -> None:
        self._begin("last backward" if last else "backward", repeats)
        self._receive(backward=True)
        leaving, count = "each step" if last else "each pass", len(self.kinds)
        arriving = self._start("needed", count - 1)
        reducing: list[_Convoy] = []
        for number in reversed(range(count)):
            self._finish(arriving)
            arriving = self._start("needed", number - 1) if number else []
            self._run(number, backward=True)
            if self._bucket(leaving, number):
                reducing = [convoy for convoy in reducing if self._advance(convoy)]
                reducing += self._start(leaving, number)
        self._finish(reducing)

    def once_a_step(self, phase: str, which: str) -> None:
        """Group after group, with no compute to hide behind."""
        self._begin(phase, 1)
        for number in range(len(self.kinds)):
            self._finish(self._start(which, number))

    def _receive(self, *, backward: bool) -> None:
        """A chunk asks for a pass's tensors when it is ready for them, and waits while they travel."""
        if not isinstance(routes := self.routes, ChunkRoutes):
            return
        what, events = "activation gradients" if backward else "activations", []
        for number, index in enumerate(routes.arriving(backward=backward)):
            nbytes = routes.cost(index).output_bytes
            # They start together, so only the first has latency.
            seconds = transfer_seconds(routes.links[backward], nbytes, latency=number == 0)
            events.append(
                _Event(seconds, 0, index, (what, routes.structure.decision_of[index], SEND, (0,)), nbytes)
            )
            if self.spans is not None:
                self._note("blocking", self._clock, seconds, index, events[-1])
            self._spend("blocking", seconds, None)
        self._counts[_Stretch.of(events)] += self._repeats

    def traffic(self) -> dict[TrafficKey, Traffic]:
        found: dict[TrafficKey, Traffic] = {}
        for stretch, count in self._counts.items():
            for event in stretch.collectives:
                assert event.key is not None
                traffic = found.setdefault(event.key, Traffic())
                traffic.calls += count
                traffic.nbytes += event.nbytes * count
                traffic.seconds += event.seconds * count
        return found

    # What a group does

    def _events(self, number: int, backward: bool) -> Iterator[_Event]:
        routes, group = self.routes, self.routes.structure.groups[number]
        replays = routes.config.replays
        if not backward:
            for index in group:
                yield from self._forward_events(index, "")
            return
        for index in reversed(group):
            for again in replay_at(routes.config, index):
                if again in replays.replayed:
                    yield from self._forward_events(again, "recompute", again not in replays.spared)
            cost, into = routes.cost(index), routes.into(index)
            for route in into:
                if route.regathered:
                    yield from self._collectives("activations", route.source, route.forward)
            if cost.backward_collectives:
                yield from self._collectives("activation gradients", index, cost.backward_collectives)
            yield _Event(cost.backward_seconds, cost.backward_host_seconds, index)
            for route in into:
                if route.backward:
                    yield from self._collectives("activation gradients", route.source, route.backward)

    def _forward_events(self, index: int, what: str, computes: bool = True) -> Iterator[_Event]:
        for route in self.routes.into(index):
            if route.forward:
                yield from self._collectives("activations", route.source, route.forward)
        if computes:
            cost = self.routes.cost(index)
            if cost.forward_collectives:
                yield from self._collectives("activations", index, cost.forward_collectives)
            yield _Event(cost.forward_seconds, cost.forward_host_seconds, index, what=what)

    def _collectives(self, what: str, index: int, steps: Sequence[Step | Collective]) -> Iterator[_Event]:
        decision = self.routes.structure.decision_of[index]
        held = self.routes.prices.workload.profile.held
        for step in steps:
            if step.kind not in LOCAL_KINDS:
                host = self._starting + held * step.seconds
                yield _Event(step.seconds, host, index, (what, decision, step.kind, step.axes), step.nbytes)

    def _bucket(self, which: str, number: int) -> _Bucket | None:
        key = which, self.kinds[number]
        if key not in self._buckets:
            self._buckets[key] = self._packed(*key)
        return self._buckets[key]

    def _packed(self, which: str, number: int) -> _Bucket | None:
        routes = self.routes
        members = (routes.needed_in_backward if which == "needed" else routes.structure.group_parameters)[
            number
        ]
        moves = [routes.movement(index) for index in members]
        if which.startswith("each"):
            moves, what = [move for move in moves if move.gradient_bytes], "gradients"
            passing = which != "each step alone"
            packing = sum(move.gradient_seconds for move in moves) * passing
            paths = [move.each_pass * passing + move.each_step * (which != "each pass") for move in moves]
        else:
            moves, what = (
                [move for move in moves if which == "all" or (move.zero < 3) == (which == "kept")],
                "weights",
            )
            packing, paths = sum(move.cast_seconds for move in moves), [move.gather for move in moves]
        if not moves:
            return None
        stages: dict[int, list[_Event]] = defaultdict(list)
        for (stage, kind, axes), nbytes in buckets(paths).items():
            seconds = collective_seconds(routes.config.mesh, kind, axes, float(nbytes))
            stages[stage].append(_Event(seconds, self._starting, -1, (what, -1, kind, axes), nbytes))
        blocks = not routes.prices.workload.profile.overlaps and all(move.zero < 3 for move in moves)
        return _Bucket(packing, [_Stretch.of(stages[stage]) for stage in sorted(stages)], blocks)

    # The clocks

    def _run(self, number: int, *, backward: bool) -> None:
        key = self.kinds[number], backward
        if key not in self._stretches:
            self._stretches[key] = _Stretch.of(self._events(*key))
        stretch = self._stretches[key]
        self._counts[stretch] += self._repeats
        if self.spans is None:
            self._work(stretch.compute_seconds, -1)
            self._spend("blocking", stretch.network_seconds, -1)
        else:
            for event in self._events(number, backward):
                if event.key is None:
                    self._work(event.seconds, event.node, event.what)
                else:
                    self._note("blocking", self._clock, event.seconds, event.node, event)
                    self._spend("blocking", event.seconds, None)
        self._issued += stretch.host_seconds
        if self._issued > self._clock:
            waiting = self._issued - self._clock
            self._send(min(waiting, self._queued - self._sent))
            self._spend("host", waiting, self.routes.structure.groups[number].start)

    def _work(self, seconds: float, node: int, what: str = "") -> None:
        """While traffic runs, compute keeps only a share of its speed."""
        beside, speed = self._queued - self._sent, 1 - self._slowdown
        if beside > 0:
            beside = beside if beside * speed <= seconds else seconds / speed
            self._send(beside)
        self._spend("compute", seconds, node, what)
        if beside > 0:
            self._spend("exposed", beside * self._slowdown, node, "slowdown")

    def _spend(self, lane: str, seconds: float, node: int | None, what: str = "") -> None:
        if self.spans is not None and seconds and node is not None:
            self.spans.append(Span(self._phase, self._repeats, lane, self._clock, seconds, node, what))
        self.lanes[lane] += seconds * self._repeats
        self._clock += seconds

    def _send(self, seconds: float) -> None:
        """The network works through so much of its queue, from now on."""
        while self._under_way and self._under_way[0][0] <= (self._sent + seconds) * (1 + 1e-12):
            done_at, event, node = self._under_way.pop(0)
            end = self._clock + done_at - self._sent
            self._note("background", self._since, end - self._since, node, event)
            self._since = end
        self._sent += seconds

    def _note(self, lane: str, start: float, seconds: float, node: int, event: _Event) -> None:
        assert self.spans is not None and event.key is not None
        what, _, kind, axes = event.key
        self.spans.append(
            Span(self._phase, self._repeats, lane, start, seconds, node, what, kind, axes, event.nbytes)
        )

    def _start(self, which: str, number: int) -> list[_Convoy]:
        if not (bucket := self._bucket(which, number)):
            return []
        what, node = (
            "gradients" if which.startswith("each") else "weights",
            self.routes.structure.groups[number].start,
        )
        self._work(bucket.packing_seconds, node, what)
        if not bucket.stages:
            return []
        convoy = _Convoy(list(bucket.stages), node, what)
        self._advance(convoy)
        if bucket.blocks:
            self._finish([convoy])
        return [convoy]

    def _advance(self, convoy: _Convoy) -> bool:
        """Waits for a convoy's collectives under way, starts its next, and says whether there were any."""
        if (waiting := convoy.done_at - self._sent) > 0:
            self._send(waiting)
            self._spend("exposed", waiting, convoy.node, convoy.what)
        if not convoy.stages:
            return False
        stage = convoy.stages.pop(0)
        self._counts[stage] += self._repeats
        self._issued += stage.host_seconds
        for event in stage.collectives:
            self._queued += event.seconds
            if self.spans is not None:
                self._since = self._since if self._under_way else self._clock
                self._under_way.append((self._queued, event, convoy.node))
        convoy.done_at = self._queued
        return True

    def _finish(self, convoys: list[_Convoy]) -> None:
        while convoys:
            convoys = [convoy for convoy in convoys if self._advance(convoy)]
