"""The collectives that ran, beside those that the simulator counts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardplan.graph.ops.expert_loads import Load
from shardplan.pricing.chunking import chunk_routes
from shardplan.pricing.routes import Routes
from shardplan.runtime.comm.groups import Collective
from shardplan.step.ir import CollectiveCall, collective_calls
from shardplan.step.lower import counted_groups, lower_stage
from shardplan.validation.routing import Rows

Row = dict[str, Any]
Axes = tuple[int, ...]


def traffic(
    routes: Routes,
    log: Sequence[Collective],
    stage: int = 0,
    routed: Sequence[Rows] = (),
    passes: int | None = None,
) -> list[Row]:
    """Of one rank and one step, by kind and axes. A stage's sends are those that it receives.

    A dispatch is predicted at the plan's imbalance, or for the rows that were `routed`. `passes` is for a step
    that ran fewer micro-batches than its plan has.
    """
    names = ("calls", "bytes", "predicted_calls", "predicted_bytes")
    rows: dict[tuple[str, Axes], dict[str, int]] = defaultdict(lambda: dict.fromkeys(names, 0))
    for call in program_collectives(routes, stage, passes):
        rows[call.kind, call.axes]["predicted_calls"] += 1
        rows[call.kind, call.axes]["predicted_bytes"] += call.nbytes
    for axes, nbytes in _beyond_the_plan(routes, stage, routed):
        rows["all_to_all", axes]["predicted_bytes"] += nbytes
    for collective in log:
        rows[collective.kind, collective.axes]["calls"] += 1
        rows[collective.kind, collective.axes]["bytes"] += collective.nbytes
    place = {"stage": stage} if routes.config.pipeline else {}
    return [{**place, "kind": kind, "axes": list(axes), **row} for (kind, axes), row in sorted(rows.items())]


def program_collectives(
    routes: Routes, stage: int = 0, micro_batches: int | None = None
) -> list[CollectiveCall]:
    """Those that each rank of a stage starts in one step, in order."""
    program, shape = lower_stage(routes, stage), routes.config.mesh.full_shape
    count = micro_batches or routes.config.passes
    parts = [(program.counting, count - 1)] if count > 1 and routes.config.counting_passes else []
    bodies = (part.body(action) for part, n in (*parts, (program, count)) for action in part.actions(n))
    calls = (call for body in bodies for call, _ in collective_calls(body))
    return [call for call in calls if any(shape[axis] > 1 for axis in call.axes)]


def _beyond_the_plan(routes: Routes, stage: int, routed: Sequence[Rows]) -> Iterator[tuple[Axes, int]]:
    """The axes of each dispatch, and the bytes that its real rows add to the planned ones."""
    pipeline = routes.config.pipeline
    parts = [chunk_routes(routes, number) for number in pipeline.chunks_of(stage)] if pipeline else [routes]
    twice = {
        part.analysis.nodes[index].name
        for part in parts
        for index in part.config.replays.replayed - part.config.replays.spared
    }
    counted = {
        part.analysis.nodes[index].name
        for part in (parts if routes.config.counting_passes else ())
        for group in part.structure.groups[: counted_groups(part)]
        for index in group
    }
    seen = set[str]()  # the first micro-batch has no counting forward
    for rows in routed:
        if not (axes := rows.work.routing_axes):
            continue
        name, index = rows.work.node.name, routes.analysis.index[rows.work.node.name]
        cost, needs = routes.cost(index), routes.analysis.facts[index].operand_gradients
        loads = [Load(rows.work.call, routes.config.mesh.size(axes), *piece) for piece in rows.pieces]
        forward, backward = map(sum, zip(*(load.exchanged_bytes(needs) for load in loads), strict=True))
        # The first exchange is of the counts, whose size no routing changes.
        more = forward - sum(each.nbytes for each in cost.forward_collectives[1:])
        back = backward - sum(each.nbytes for each in cost.backward_collectives)
        yield axes, more * (1 + (name in twice) + (name in counted and name in seen)) + back
        seen.add(name)


def furthest(by_rank: Sequence[Sequence[Row]]) -> list[Row]:
    """For each stage, kind and axes, the row of a rank with other calls than predicted, or else the most bytes over."""
    found: dict[tuple[int, str, Axes], list[Row]] = defaultdict(list)
    for row in (row for rows in by_rank for row in rows):
        found[row.get("stage", 0), row["kind"], tuple(row["axes"])].append(row)
    return [
        max(rows, key=lambda r: (r["calls"] != r["predicted_calls"], r["bytes"] - r["predicted_bytes"]))
        for _, rows in sorted(found.items())
    ]


def unpredicted(routes: Routes, rows: Sequence[Row]) -> list[str]:
    even, failures = _is_even(routes), []
    for row in rows:
        too_few = even and row["bytes"] < row["predicted_bytes"]
        if row["calls"] != row["predicted_calls"] or row["bytes"] > row["predicted_bytes"] or too_few:
            place = f" of stage {row['stage']}" if "stage" in row else ""
            failures.append(
                f"The {row['kind']} collectives{place} over axes {row['axes']} were not those predicted."
            )
    return failures


def _is_even(routes: Routes) -> bool:
    """Uneven shards are priced as if all were the fullest, so fewer bytes really move."""
    tensors = [(index, routes.sharding.strategy(index).output) for index in routes.of]
    for index, found in routes.of.items():
        for route in found:
            tensors += [(route.source, step.layout) for step in route.forward + route.backward]
            tensors.append((route.source, routes.sharding.strategy(index).input(route.slot)))
    for index, move in routes.movements.items():
        tensors += [(index, step.layout) for step in move.gather + move.each_pass + move.each_step]
        tensors.append((index, routes.sharding.storage(index).layout))
    mesh = routes.config.mesh
    return all(
        size % mesh.size(axes) == 0
        for index, layout in tensors
        for size, axes in zip(routes.prices.call(index).shape, layout.dims, strict=True)
    )
