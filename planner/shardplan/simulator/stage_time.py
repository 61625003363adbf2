"""A pipeline's step: each chunk is timed once, and the schedule puts the passes through them."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardplan.pricing.chunking import ChunkRoutes, shared_parameters, transfer_seconds
from shardplan.pricing.routes import Routes
from shardplan.simulator.time import EXPOSED, Timing, Traffic, TrafficKey, time_chunk
from shardplan.step.schedules import ends

GATHER, FORWARD, BACKWARD, REDUCTION, OPTIMIZER = range(5)
TIED = "tied gradients"
_LANES = ("compute_seconds", "blocking_seconds", "exposed_seconds", "optimizer_seconds", "host_seconds")


@dataclass(frozen=True)
class StageTimes:
    turns: list[tuple[float, float]]
    """By chunk: one forward and one backward, each with the transfer that it waits for."""
    shared: list[Traffic]
    """By stage: summing the gradients of weights that several stages hold, once all of those have reduced theirs."""
    timings: list[Timing]
    """Each stage's whole step."""


def time_stages(routes: Routes, chunks: Sequence[ChunkRoutes]) -> StageTimes:
    pipeline, passes = routes.config.pipeline, routes.config.passes
    assert pipeline is not None
    known = {chunk: time_chunk(chunk) for chunk in dict.fromkeys(chunks)}
    stages = [[chunks[number] for number in pipeline.chunks_of(s)] for s in range(pipeline.stages)]
    gather, reduction, optimizer = (
        [sum(known[chunk][phase].step_seconds for chunk in stage) for stage in stages]
        for phase in (GATHER, REDUCTION, OPTIMIZER)
    )
    turns = [(known[chunk][FORWARD].step_seconds, known[chunk][BACKWARD].step_seconds) for chunk in chunks]
    reduced = [end + more for end, more in zip(ends(passes, turns, gather), reduction, strict=True)]
    shared = _shared_traffic(routes)
    together = max((end for end, traffic in zip(reduced, shared, strict=True) if traffic.calls), default=0.0)
    step = max(
        (together if traffic.calls else end) + traffic.seconds + update
        for end, traffic, update in zip(reduced, shared, optimizer, strict=True)
    )
    timings = [
        _total(routes, stage, known, traffic, step) for stage, traffic in zip(stages, shared, strict=True)
    ]
    return StageTimes(turns, shared, timings)


def _shared_traffic(routes: Routes) -> list[Traffic]:
    """Two stages swap their gradients. More of them take a ring's two laps."""
    pipeline = routes.config.pipeline
    assert pipeline is not None
    found = [Traffic() for _ in range(pipeline.stages)]
    for index, chunks in shared_parameters(routes.config).items():
        holders, nbytes = (
            {chunk % pipeline.stages for chunk in chunks},
            routes.movement(index).master_gradient_bytes,
        )
        for stage in holders if nbytes and len(holders) > 1 else ():
            found[stage].calls += 1
            found[stage].nbytes += nbytes
            link = routes.config.mesh.link(min(holders), max(holders))
            found[stage].seconds += transfer_seconds(link, nbytes * 2 * (1 - 1 / len(holders)))
    return found


def _total(
    routes: Routes,
    chunks: Sequence[ChunkRoutes],
    known: dict[ChunkRoutes, list[Timing]],
    shared: Traffic,
    step: float,
) -> Timing:
    lanes = dict.fromkeys(_LANES, 0.0) | {"exposed_seconds": shared.seconds}
    traffic: dict[TrafficKey, Traffic] = {(TIED, EXPOSED, "all_reduce", (0,)): shared} if shared.calls else {}
    for chunk in dict.fromkeys(chunks):
        for phase, timing in enumerate(known[chunk]):
            times = chunks.count(chunk) * (routes.config.passes if phase in (FORWARD, BACKWARD) else 1)
            for lane in _LANES:
                lanes[lane] += times * getattr(timing, lane)
            for (what, decision, kind, axes), each in timing.traffic.items():
                place = chunk.whole_decision(decision) if phase in (FORWARD, BACKWARD) else EXPOSED
                total = traffic.setdefault((what, place, kind, axes), Traffic())
                total.calls += times * each.calls
                total.nbytes += times * each.nbytes
                total.seconds += times * each.seconds
    return Timing(**lanes, traffic=traffic, bubble_seconds=max(step - sum(lanes.values()), 0.0))
