"""A plan at its real size, on made-up shards: on fake tensors for its memory, or on the real cluster."""

import importlib
import statistics
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan.errors import InputError
from shardplan.frontend.tracing import describe_failure
from shardplan.graph.sizes import bind_shape
from shardplan.plans.habits import OWN, habits_of
from shardplan.plans.memory import peak_memory
from shardplan.plans.needs import refuse_unrunnable
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.plans.timeline import time_step
from shardplan.plans.workload import master_dtype, optimizer_itemsize
from shardplan.plans.writing import decisions_digest
from shardplan.resharding import shard_shape
from shardplan.runtime.groups import Groups
from shardplan.runtime.interpreter import torch_dtype
from shardplan.runtime.training.agreement import agree
from shardplan.runtime.training.batches import has_batch
from shardplan.runtime.training.devices import local_device
from shardplan.runtime.training.engine import Engine, State
from shardplan.runtime.training.randomness import seeded
from shardplan.runtime.validation.stand_ins import random_inputs, random_tensor

PEAK_TOLERANCE = 0.1


class LiveBytes(TorchDispatchMode):
    """Counts every storage that an operator returns, until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._known: set[int] = set()

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._known:
            self._known.add(storage._cdata)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def _free(self, key: int, nbytes: int) -> None:
        self._known.discard(key)
        self.live -= nbytes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.add(leaf)
        return result


class _Training:
    """One rank's shards, with no whole model anywhere."""

    def __init__(self, plan: Plan, device: torch.device, passes: int) -> None:
        refuse_unrunnable(plan)
        reading, groups = Reading(plan), Groups.of(plan.mesh.shape)
        reading.check()
        self.plan, self.engine, graph = plan, Engine(reading, groups, device), reading.graph
        self.shards, self.buffers, self.steps = {}, {}, 0
        for number, node in enumerate(graph.sources("parameter")):
            layout = reading.storage(node.name).layout
            shape = shard_shape(bind_shape(node.shape, {}), layout, groups.mesh_shape, groups.rank)
            with seeded(torch.device("cpu"), number, *(groups.coords[axis] for axis in layout.sharded)):
                shard = random_tensor(node, shape)
            self.shards[node.name] = shard.to(
                device, torch_dtype(master_dtype(node, plan.workload.precision))
            )
        with seeded(torch.device("cpu")):
            for node in graph.sources("buffer"):
                self.buffers[node.name] = random_tensor(node, bind_shape(node.shape, {})).to(
                    device, torch_dtype(node.dtype)
                )
            batched = {node.name: has_batch(reading, node.name) for node in graph.sources("input")}
            self.inputs = random_inputs(graph, graph.symbols, batched, passes)
        self.trained = [
            self.shards[reading.program.nodes[i].name]
            for i in reading.program.parameters
            if reading.program.facts[i].needs_gradient
        ]

    def step(self) -> Tensor:
        for shard in self.trained:
            shard.grad = None

        def deliver(name: str, gradient: Tensor) -> None:
            shard = self.shards[name]
            shard.grad = gradient if shard.grad is None else shard.grad.add_(gradient)

        self.steps += 1
        return self.engine.step(State(self.shards, self.buffers, deliver, (self.steps,)), self.inputs)

    def peak(self, others: Sequence[Tensor]) -> int:
        """The inputs stay on the host but for each pass's share, which the engine cuts out as a view here."""
        tracker = LiveBytes()
        for tensor in self.inputs.values():
            tracker._known.add(tensor.untyped_storage()._cdata)
        for tensor in (*self.shards.values(), *self.buffers.values(), *others):
            tracker.add(tensor)
        with tracker:
            self.step()
        costs = self.engine.reading.routes().costs
        return tracker.peak + sum(costs[self.engine.program.index[name]].output_bytes for name in self.inputs)


def import_operators(modules: Sequence[str]) -> None:
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:  # the user's module can raise anything
            raise InputError(
                f"Cannot import '{name}', which must be on PYTHONPATH: {describe_failure(error)}"
            ) from error


def dry_run(plan: Plan) -> dict[str, Any]:
    """Rank 0, which has the fullest shards, with collectives that move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise InputError("A dry run makes a process group of its own, so it cannot run inside another.")
    devices, passes = (
        torch.Size(plan.mesh.shape).numel(),
        min(plan.passes, 2),
    )  # later passes are like the second
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            training = _Training(plan, torch.device("cpu"), passes)
            kind = plan.workload.optimizer
            state = [
                torch.empty(int(shard.numel() * optimizer_itemsize(kind, shard.itemsize)), dtype=torch.uint8)
                for shard in training.trained
            ]
            peak = training.peak(state)
    finally:
        dist.destroy_process_group()
    _, predicted_peak, notes = _predicted(plan)
    report = _memory_report(plan, peak, predicted_peak)
    report["ran"] = (
        f"a full-size step of {passes} pass{'es' * (passes > 1)} as rank 0 of {devices:,}, on fake tensors"
    )
    report["notes"] = [
        "No values were computed, and attention and the optimizer were taken to be fused.",
        *notes,
    ]
    return report


def _predicted(plan: Plan) -> tuple[float, int, list[str]]:
    """The step's seconds and the peak's bytes in shardplan's runtime, which is what runs here, and notes."""
    launcher = plan.options.get("launcher")
    if habits_of(launcher) == OWN:
        return plan.step_seconds, plan.memory.peak_bytes, []
    routes = Reading(plan).routes()
    note = (
        f"The plan is for {launcher}, but what ran and is predicted here is shardplan's runtime. "
        "Do not calibrate with its step time."
    )
    return time_step(routes).step_seconds, peak_memory(routes).nbytes, [note]


def _memory_report(plan: Plan, peak: int, predicted_peak: int) -> dict[str, Any]:
    memory, failures = plan.memory, []
    if peak + memory.reserve_bytes > memory.limit_bytes:
        failures.append("The peak and the reserve are over the memory limit.")
    if peak > predicted_peak * (1 + PEAK_TOLERANCE) + (1 << 20):
        failures.append(f"The peak is more than {PEAK_TOLERANCE:.0%} above the prediction.")
    return {
        "ok": not failures,
        "peak_bytes": peak,
        "predicted_peak_bytes": predicted_peak,
        "failures": failures,
    }


def measure(plan: Plan, *, steps: int = 2, imports: Sequence[str] = ()) -> dict[str, Any]:
    """On every rank of the user's own torchrun: real steps, after one that warms up."""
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
    agree(decisions_digest(plan))
    training = _Training(plan, device, plan.passes)
    kind = torch.optim.SGD if plan.workload.optimizer == "sgd" else torch.optim.AdamW
    trained = [shard for shard in training.trained if shard.numel()] or [torch.zeros(1, device=device)]
    optimizer, times = kind(trained, lr=1e-5, fused=True), []
    for _ in range(steps + 1):
        dist.barrier()
        started = time.perf_counter()
        loss = training.step()
        optimizer.step()
        finite = bool(loss.isfinite().all())  # which also waits for the device
        times.append(time.perf_counter() - started)
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = training.peak(
            [
                tensor
                for state in optimizer.state.values()
                for tensor in state.values()
                if isinstance(tensor, Tensor)
            ]
        )
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (statistics.median(times[1:]), peak))
    predicted_seconds, predicted_peak, notes = _predicted(plan)
    report = _memory_report(plan, max(peak for _, peak in everyone), predicted_peak)
    report["failures"] += ["The loss is not finite."] * (not finite)
    notes += ["Weights and inputs were random, and no values were compared."]
    notes += ["AdamW stood in for the 8-bit optimizer, so the peak includes its larger state."] * (
        plan.workload.optimizer == "adamw8bit"
    )
    return report | {
        "ok": not report["failures"],
        "ran": f"{steps} full-size steps on {len(everyone)} {dist.get_backend()} ranks",
        "backend": str(dist.get_backend()),
        "ranks": len(everyone),
        "scaled": False,
        "max_error": None,
        "step_seconds": max(seconds for seconds, _ in everyone),
        "predicted_step_seconds": predicted_seconds,
        "notes": notes,
    }
