"""A plan at its real size, on made-up shards: on fake tensors for its memory, or on the real cluster."""

import importlib
import math
import statistics
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.dispatch import FakeTensorMode, TorchDispatchMode
from shardplan.compat.distributed import fake_process_group
from shardplan.compat.tensors import storage_id
from shardplan.costs.launcher_profiles import profile_of
from shardplan.errors import InputError
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.ops.experts_op import expert_nodes
from shardplan.graph.passes.routers import has_experts
from shardplan.graph.sizes import bind_shape
from shardplan.plans.needs import FLAGS, priced_routes
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.plans.writing import run_digest
from shardplan.pricing.chunking import holding_stages
from shardplan.resharding import shard_shape
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.devices import local_device
from shardplan.runtime.executor.engine import Engine
from shardplan.runtime.executor.layers.host_copies import allocating_on_host
from shardplan.runtime.executor.state import State
from shardplan.runtime.module.agreement import agree
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.randomness import seeded
from shardplan.sharding.pipeline import Schedule
from shardplan.sharding.workload import master_dtype, optimizer_itemsize
from shardplan.simulator.simulation import simulate_routes
from shardplan.step.schedules import Timetable, filling_micro_batches
from shardplan.validation.routing import RouterObserver
from shardplan.validation.stand_ins import expert_matrices, random_inputs, random_tensor

PEAK_TOLERANCE = 0.1


class LiveBytes(TorchDispatchMode):
    """Counts every storage that an operator returns, until it is freed. Offloaded copies are counted apart."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self.host_live = self.host_peak = 0
        self._known: set[int] = set()

    def add(self, tensor: Tensor) -> None:
        if (key := storage_id(tensor)) not in self._known:
            storage = tensor.untyped_storage()
            self._known.add(key)
            on_device, on_host = (0, storage.nbytes()) if allocating_on_host.get() else (storage.nbytes(), 0)
            self.live, self.host_live = self.live + on_device, self.host_live + on_host
            self.peak, self.host_peak = max(self.peak, self.live), max(self.host_peak, self.host_live)
            weakref.finalize(storage, self._free, key, on_device, on_host)

    def _free(self, key: int, on_device: int, on_host: int) -> None:
        self._known.discard(key)
        self.live, self.host_live = self.live - on_device, self.host_live - on_host

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor) and not leaf.is_sparse:  # which holds tensors that were counted
                self.add(leaf)
        return result


class _Training:
    """One rank's shards, with no whole model anywhere."""

    def __init__(self, reading: Reading, device: torch.device, micro_batches: int) -> None:
        plan, groups = reading.plan, Groups.of(reading.mesh.shape, len(reading.plan.stages))
        self.engine, graph = Engine(reading, groups, device), reading.graph
        self.shards, self.buffers, self.steps = {}, {}, 0
        holders, stacked = holding_stages(reading.routes().config), expert_matrices(graph)
        for number, node in enumerate(graph.sources("parameter")):
            if groups.stage not in holders[node.name]:
                continue
            layout = reading.storage(node.name).layout
            shape = shard_shape(bind_shape(node.shape, {}), layout, groups.mesh_shape, groups.rank)
            with seeded(torch.device("cpu"), number, *(groups.coords[axis] for axis in layout.sharded)):
                shard = random_tensor(node, shape, stacked=node.name in stacked)
            dtype = torch_dtype(master_dtype(node, plan.workload.precision))
            self.shards[node.name] = shard.to(device, dtype)
        with seeded(torch.device("cpu")):
            for node in graph.sources("buffer"):
                buffer = random_tensor(node, bind_shape(node.shape, {}))
                if stacked and buffer.is_floating_point():
                    buffer.fill_(1)  # an uneven bias would have a router send all tokens to a few experts
                self.buffers[node.name] = buffer.to(device, torch_dtype(node.dtype))
            self.inputs = random_inputs(reading, graph.symbols, micro_batches)
        facts, index = reading.analysis.facts, reading.analysis.index
        self.trained = [shard for name, shard in self.shards.items() if facts[index[name]].needs_gradient]

    def step(self) -> Tensor:
        for shard in self.trained:
            shard.grad = None

        def deliver(name: str, gradient: Tensor) -> None:
            shard = self.shards[name]
            shard.grad = gradient if shard.grad is None else shard.grad.add_(gradient)

        self.steps += 1
        return self.engine.step(State(self.shards, self.buffers, deliver, (self.steps,)), self.inputs)[0]

    def peak(self, others: Sequence[Tensor]) -> tuple[int, int]:
        """Returns a step's peak bytes and its offloaded ones. Of the batch, only one micro-batch's share counts."""
        tracker = LiveBytes()
        tracker._known.update(map(storage_id, self.inputs.values()))
        for tensor in (*self.shards.values(), *self.buffers.values(), *others):
            tracker.add(tensor)
        with tracker:
            self.step()
        costs, index = self.engine.reading.routes().costs, self.engine.analysis.index
        return tracker.peak + sum(costs[index[name]].output_bytes for name in self.inputs), tracker.host_peak


def import_operators(modules: Sequence[str]) -> None:
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:  # the user's module can raise anything
            raise InputError(
                f"Cannot import '{name}', which must be on PYTHONPATH: {describe_failure(error)}"
            ) from error


def dry_run(plan: Plan) -> dict[str, Any]:
    """Runs a stage's first rank, which has its fullest shards, on fake tensors, and reports its peak memory."""
    if dist.is_initialized():
        raise InputError("A dry run makes a process group of its own, so it cannot run inside another.")
    reading, devices = _runnable(plan), math.prod(plan.mesh.shape)
    _, predicted, notes = _predicted(reading)
    counts = {stage: _dry_micro_batches(plan, stage) for stage in _maybe_fullest(plan, predicted)}
    found = {stage: _dry_peak(reading, stage, count) for stage, count in counts.items()}
    peaks = {stage: peak for stage, (peak, _) in found.items()}
    runs = [
        f"{count} pass{'es' if count > 1 else ''} as rank {stage * devices // len(plan.stages):,}"
        + (f" (stage {stage})" if plan.pipeline else "")
        for stage, count in counts.items()
    ]
    if has_experts(reading.graph):
        notes.append(
            f"The routing was assumed: the plan's imbalance of {_imbalance(reading):g} times the even share of "
            "rows fell on this rank's experts in every layer and pass."
        )
    report = _memory_report(plan, peaks, predicted, predicted)
    if host_bytes := max(offloaded for _, offloaded in found.values()):
        stages = simulate_routes(reading.routes()).peaks
        expected = max(stages[stage].host_bytes for stage in found)
        report |= {"host_bytes": host_bytes, "predicted_host_bytes": expected}
        if host_bytes > expected * (1 + PEAK_TOLERANCE) + (1 << 20):
            report["failures"].append(f"The host holds more than {PEAK_TOLERANCE:.0%} above the prediction.")
    return report | {
        "ok": not report["failures"],
        "ran": f"a full-size step of {' and of '.join(runs)} of {devices:,}, on fake tensors",
        "notes": ["No values were computed, and attention and the optimizer were taken to be fused.", *notes],
    }


def _runnable(plan: Plan) -> Reading:
    reading = Reading(plan)
    reading.check()
    if "eager" in reading.graph.origin:
        raise InputError(f"All of {reading.graph.name} is opaque, so there is no graph to run without it.")
    return reading


def _maybe_fullest(plan: Plan, predicted: Sequence[int]) -> list[int]:
    """Returns the first stage, the last, and the fullest of each size of weights if that is near the fullest of all."""
    if not plan.pipeline:
        return [0]
    fullest = {
        plan.pipeline.stages[stage].parameter_count: stage
        for stage in sorted(range(len(predicted)), key=lambda stage: (predicted[stage], -stage))
        if predicted[stage] * (1 + PEAK_TOLERANCE) >= max(predicted)
    }
    return sorted({0, len(predicted) - 1, *fullest.values()})


def _dry_micro_batches(plan: Plan, stage: int) -> int:
    table = Timetable(len(plan.stages), plan.interleave, Schedule(plan.schedule), overlaps=True)
    return filling_micro_batches(table, plan.passes, stage)


def _dry_peak(reading: Reading, stage: int, micro_batches: int) -> tuple[int, int]:
    plan, devices = reading.plan, math.prod(reading.plan.mesh.shape)
    rank, kind = stage * devices // len(plan.stages), plan.workload.optimizer
    with fake_process_group(rank, devices), FakeTensorMode(allow_non_fake_inputs=True):
        training = _Training(reading, torch.device("cpu"), micro_batches)
        sizes = (int(shard.numel() * optimizer_itemsize(kind, shard.itemsize)) for shard in training.trained)
        return training.peak([torch.empty(size, dtype=torch.uint8) for size in sizes])


def _imbalance(reading: Reading) -> float:
    return float(max(n.attrs.get("imbalance", 1) for n in expert_nodes(reading.graph)))


def _peaks_at(reading: Reading, imbalance: float) -> list[int]:
    nodes = tuple(
        replace(node, attrs={**node.attrs, "imbalance": imbalance}) if node.kind == "experts" else node
        for node in reading.graph.nodes
    )
    routes = Reading(reading.plan, replace(reading.graph, nodes=nodes)).routes()
    return [peak.nbytes for peak in simulate_routes(routes).peaks]


def _predicted(reading: Reading) -> tuple[float, list[int], list[str]]:
    """Returns the step's seconds and each stage's peak in shardplan's runtime, which is what runs here, and notes."""
    plan, launcher = reading.plan, reading.plan.options.get("launcher")
    if launcher is None and any(name in FLAGS for name in plan.requires):
        # An earlier version's plan has the figures of a launcher's kernels, and not of the runtime's.
        simulation = simulate_routes(reading.routes())
        return simulation.step_seconds, [peak.nbytes for peak in simulation.peaks], []
    if launcher is None or (profile_of(launcher).is_own and priced_routes(plan).profile.adds_in_place):
        stages = plan.pipeline.stages if plan.pipeline else [plan.memory]
        return plan.step_seconds, [stage.peak_bytes for stage in stages], []
    simulation = simulate_routes(reading.routes())
    note = (
        f"The plan is for {launcher}, but what ran and is predicted here is shardplan's runtime. "
        "Do not calibrate with its step time."
    )
    return simulation.step_seconds, [peak.nbytes for peak in simulation.peaks], [note]


def _memory_report(
    plan: Plan, peaks: Mapping[int, int], predicted: Sequence[int], allowed: Sequence[int]
) -> dict[str, Any]:
    """Holds each stage's peak against the limit, and against `allowed`: the prediction for the actual routing."""
    failures = []
    for stage, peak in peaks.items():
        subject = f"Stage {stage}'s peak" if plan.pipeline else "The peak"
        if peak > plan.tensor_limit_bytes(stage):
            failures.append(f"{subject} and the reserve are over the memory limit.")
        if peak > allowed[stage] * (1 + PEAK_TOLERANCE) + (1 << 20):
            failures.append(f"{subject} is more than {PEAK_TOLERANCE:.0%} above the prediction.")
    stages = [
        {"stage": stage, "peak_bytes": peak, "predicted_peak_bytes": predicted[stage]}
        for stage, peak in peaks.items()
    ]
    return {
        "ok": not failures,
        "peak_bytes": max(peaks.values()),
        "predicted_peak_bytes": max(predicted),
        **({"stages": stages} if plan.pipeline else {}),
        "failures": failures,
    }


def measure(plan: Plan, *, steps: int = 2, imports: Sequence[str] = ()) -> dict[str, Any]:
    """Times real steps, after one that warms up. Call it on every rank of your own torchrun."""
    import_operators(imports)
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        return _measure(plan, steps)
    finally:
        if ours:
            dist.destroy_process_group()


def _measure(plan: Plan, steps: int) -> dict[str, Any]:
    device = local_device()
    agree(run_digest(plan), torch.nn.Module())
    reading = _runnable(plan)
    training, routing = _Training(reading, device, plan.passes), RouterObserver(reading.graph)
    kind = torch.optim.SGD if plan.workload.optimizer == "sgd" else torch.optim.AdamW
    trained = [shard for shard in training.trained if shard.numel()] or [torch.zeros(1, device=device)]
    optimizer, times = kind(trained, lr=1e-5, fused=True), []
    for number in range(steps + 1):
        training.engine.observer = routing if number == 0 and has_experts(reading.graph) else None
        dist.barrier()
        started = time.perf_counter()
        loss = training.step()
        optimizer.step()
        finite = bool(loss.isfinite().all())  # which also waits for the device
        times.append(time.perf_counter() - started)
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        state = pytree.tree_leaves(list(optimizer.state.values()))
        peak, _ = training.peak([tensor for tensor in state if isinstance(tensor, Tensor)])
    imbalance = max((rows.imbalance for rows in routing.rows()), default=1.0)
    own = statistics.median(times[1:]), training.engine.groups.stage, peak, imbalance
    medians, stages, by_rank, imbalances = zip(*gathered(own), strict=True)
    predicted_seconds, predicted, notes = _predicted(reading)
    allowed = predicted
    if has_experts(reading.graph):
        notes.append(
            f"In the first step, random routers gave a rank up to {max(imbalances):.2f} times its even share of "
            f"rows. The prediction assumes {_imbalance(reading):g}."
        )
        allowed = list(map(max, predicted, _peaks_at(reading, max(imbalances))))
    report = _memory_report(plan, dict(sorted(zip(stages, by_rank, strict=True))), predicted, allowed)
    if not finite:
        report["failures"].append("The loss is not finite.")
    notes.append("Weights and inputs were random, and no values were compared.")
    if plan.workload.optimizer == "adamw8bit":
        notes.append("AdamW stood in for the 8-bit optimizer, so the peak includes its larger state.")
    return report | {
        "ok": not report["failures"],
        "ran": f"{steps} full-size steps on {len(stages)} {dist.get_backend()} ranks",
        "backend": str(dist.get_backend()),
        "ranks": len(stages),
        "scaled": False,
        "max_error": None,
        "step_seconds": max(medians),
        "predicted_step_seconds": predicted_seconds,
        "notes": notes,
    }
