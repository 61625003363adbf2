"""What each rank does in a validation: train under the plan, and compare with the reference."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.plans.routes import Routes
from shardplan.plans.timeline import time_step
from shardplan.resharding import shard_ranges
from shardplan.runtime.groups import Collective
from shardplan.runtime.training.module import accumulate, parallelize
from shardplan.runtime.validation.locating import first_difference, relative_error
from shardplan.runtime.validation.reference import make_optimizer
from shardplan.runtime.validation.stand_ins import GraphModule

TOLERANCE = 1e-3
"""In float32, of a tensor's largest entry. Rounding stays far below it, and a wrong shard far above."""
HALF_TOLERANCE = 0.15
"""In bfloat16, of the norm of all gradients together."""
NOISE_FLOOR = 1e-2
"""A gradient that should be zero is compared with this share of the largest gradient instead."""


def compare(case: Mapping[str, Any]) -> dict[str, Any]:
    exact, *half = (Plan.from_dict(json.loads(text)) for text in case["plans"])
    model: Any = parallelize(GraphModule(Graph.from_dict(exact.graph), case["weights"]), exact)
    model.train(not exact.inference)
    runner, optimizer = model._runner, make_optimizer(model, exact.workload.optimizer)
    errors: dict[tuple[str, str], float] = {}

    def note(kind: str, name: str, got: Tensor | None, want: Tensor | None, floor: float) -> None:
        error = 0.0 if got is None and want is None else math.inf
        if got is not None and want is not None:
            scale = float(want.abs().max()) + floor if want.numel() else 1.0
            if name in runner.layouts:  # each rank's own shard, so that replicas that differ are seen too
                bounds = shard_ranges(
                    want.shape, runner.layouts[name], runner.groups.mesh_shape, runner.groups.rank
                )
                got, want = got._local_tensor, want[tuple(slice(*pair) for pair in bounds)]  # type: ignore[attr-defined]
            error = relative_error(got, want, scale)
        errors[kind, name] = max(error, errors.get((kind, name), 0.0))

    for number, expected in enumerate(case["steps"]):
        optimizer.zero_grad()
        with runner.groups.recording() as log:
            note("loss", "the loss", accumulate(model, case["inputs"]).reshape(()), expected["loss"], 1e-6)
        if number == 0:
            collectives = traffic(runner.reading.routes(), log)
        if gradients := expected["gradients"]:
            floor = NOISE_FLOOR * max(float(g.abs().max()) for g in gradients.values() if g.numel()) + 1e-30
            for name, parameter in model.named_parameters():
                note("gradients", name, parameter.grad, gradients.get(name), floor)
        optimizer.step()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        note("weights", name, tensor.detach(), case["final"][name], 1e-2)
    if half and exact.inference:
        model = parallelize(GraphModule(Graph.from_dict(half[0].graph), case["weights"]), half[0]).eval()
        loss, kind = accumulate(model, case["inputs"]).reshape(()), f"in_{half[0].workload.precision}"
        note(kind, "the loss", loss, case["steps"][0]["loss"], 1e-6)
    elif half:
        errors[f"in_{half[0].workload.precision}", "all gradients"] = _half_error(half[0], case)

    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (errors, collectives))
    errors = {key: max(theirs[key] for theirs, _ in everyone) for key in errors}
    for number, row in enumerate(collectives):
        row["bytes"] = max(rows[number]["bytes"] for _, rows in everyone)
    return _report(exact, case, errors, collectives)


def _half_error(plan: Plan, case: Mapping[str, Any]) -> float:
    model = parallelize(GraphModule(Graph.from_dict(plan.graph), case["weights"]), plan)
    accumulate(model, case["inputs"])
    parameters: dict[str, Any] = dict(model.named_parameters())
    expected = case["steps"][0]["gradients"]
    if any(parameters[name].grad is None for name in expected):
        return math.inf
    wrong = sum(
        float((parameters[name].grad.full_tensor().cpu() - want).square().sum())
        for name, want in expected.items()
    )
    error = math.sqrt(wrong / max(sum(float(want.square().sum()) for want in expected.values()), 1e-30))
    return error if math.isfinite(error) else math.inf


def traffic(routes: Routes, log: Sequence[Collective]) -> list[dict[str, Any]]:
    mesh = routes.setting.mesh
    names = ("calls", "bytes", "predicted_calls", "predicted_bytes")
    rows: dict[tuple[str, tuple[int, ...]], dict[str, int]] = defaultdict(lambda: dict.fromkeys(names, 0))
    for (_, _, kind, axes), counted in time_step(routes).traffic.items():
        if mesh.size(axes) > 1:
            rows[kind, axes]["predicted_calls"] += counted.calls
            rows[kind, axes]["predicted_bytes"] += counted.nbytes
    for collective in log:
        rows[collective.kind, collective.axes]["calls"] += 1
        rows[collective.kind, collective.axes]["bytes"] += collective.nbytes
    return [{"kind": kind, "axes": list(axes), **row} for (kind, axes), row in sorted(rows.items())]


def _is_even(routes: Routes) -> bool:
    """Uneven shards are priced as if all were the fullest, so fewer bytes really move."""
    tensors = [(index, routes.assignment.strategy(index).output) for index in routes.of]
    for index, found in routes.of.items():
        for route in found:
            tensors += [(route.source, step.layout) for step in route.forward + route.backward]
            tensors.append((route.source, routes.assignment.strategy(index).input(route.slot)))
    for index, move in routes.movements.items():
        tensors += [(index, step.layout) for step in move.gather + move.each_pass + move.each_step]
        tensors.append((index, routes.assignment.storage(index).layout))
    mesh = routes.setting.mesh
    return all(
        size % mesh.size(axes) == 0
        for index, layout in tensors
        for size, axes in zip(routes.prices.call(index).shape, layout.dims, strict=True)
    )


def _report(
    plan: Plan,
    case: Mapping[str, Any],
    errors: dict[tuple[str, str], float],
    collectives: list[dict[str, Any]],
) -> dict[str, Any]:
    wrong = [
        (kind, name, error)
        for (kind, name), error in errors.items()
        if error > (HALF_TOLERANCE if kind.startswith("in_") else TOLERANCE)
    ]
    failures, operator = [], None
    if wrong:
        kind, name, error = wrong[0]
        if not kind.startswith("in_"):
            operator, text = first_difference(plan, case, TOLERANCE)
            failures.append(text)
        failures.append(
            f"{len(wrong)} of {len(errors)} results differ, first {name} ({kind}), by {error:.2g} of its size."
        )
    even = _is_even(Reading(plan).routes())
    for row in collectives:
        too_few = even and row["bytes"] < row["predicted_bytes"]
        if row["calls"] != row["predicted_calls"] or row["bytes"] > row["predicted_bytes"] or too_few:
            failures.append(
                f"The {row['kind']} collectives over axes {row['axes']} were not those predicted."
            )
    worst = {kind: min(max(e for (k, _), e in errors.items() if k == kind), 1e300) for kind, _ in errors}
    return {
        "ok": not failures,
        "max_error": max(error for kind, error in worst.items() if not kind.startswith("in_")),
        "errors": worst,
        "first_difference": operator,
        "collectives": collectives,
        "failures": failures,
    }
