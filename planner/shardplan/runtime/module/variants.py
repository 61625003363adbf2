"""The graphs that a model's calls have needed, each with its share of the plan. Rank 0 makes them for all."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardplan.compat.distributed import local_shard
from shardplan.errors import InputError
from shardplan.frontend.recording.opaque.eager import Obstacle
from shardplan.frontend.recording.script import Script
from shardplan.frontend.recording.tape import Tape
from shardplan.frontend.refusal import NoGraphError
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.graph import Graph
from shardplan.graph.sizes import bind_shape
from shardplan.plans.kernel_marks import marked
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.runtime.executor.batch_parts import sizes_of
from shardplan.runtime.executor.engine import Engine
from shardplan.runtime.module.changing_numbers import Numbers, traced_for_any
from shardplan.runtime.module.padding import without_masks
from shardplan.runtime.parameters.shards import Shards
from shardplan.search.refitting import refit
from shardplan.sharding.workload import master_dtype, prepared
from shardplan.simulator.simulation import simulate_routes

KEPT = 32
"""The number of scripts that are kept, and of variants of each."""
MOST_TRACES_IN_A_ROW = 5


@dataclass(frozen=True)
class Purpose:
    is_step: bool
    """Whether backward follows at once, from the loss alone."""
    ignores_padding: bool = False


@dataclass(eq=False)
class Variant:
    numbers: Numbers
    shapes: Hashable
    """The inputs' shapes when it was traced."""
    sized: Hashable
    engine: Engine | Obstacle
    unplanned_bytes: int
    """What weights take by being stored in a wider type than was planned."""
    _peaks: dict[Hashable, tuple[int, int]] = field(default_factory=dict)

    def sizes(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        assert isinstance(self.engine, Engine)
        names = (node.name for node in self.engine.graph.sources("input"))
        return sizes_of(self.engine.graph, dict(zip(names, shapes, strict=True)))

    def peak_and_limit(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The bytes of running these sizes as one micro-batch, and those that the fullest stage's tensors may take."""
        assert isinstance(self.engine, Engine)
        if (key := tuple(sizes.items())) not in self._peaks:
            run = simulate_routes(self.engine.reading.routes(sizes))
            self._peaks[key] = run.peak.nbytes, run.config.tensor_limit_on(run.fullest_device)
        return self._peaks[key]


class Variants:
    def __init__(self, model: torch.nn.Module, reading: Reading, shards: Shards) -> None:
        self._model, self._reading, self._shards = model, reading, shards
        self._known: dict[Hashable, list[Variant]] = {}
        self._put_off: set[Hashable] = set()
        self._in_a_row = 0
        self.traces = 0

    def find(
        self, script: Script, tape: Tape, purpose: Purpose, may_wait: bool
    ) -> tuple[Variant, Mapping[str, Mapping[str, float]]] | None:
        """A collective: returns a variant that suits this call, and its nodes' numbers.

        If call after call needs a new graph and `may_wait`, it is made only when the same call comes again.
        """
        numbers, shapes = script.numbers(tape), tuple(tuple(tensor.shape) for tensor in script.inputs(tape))
        known = self._known[script.digest, purpose] = self._known.pop((script.digest, purpose), [])
        suiting = [variant for variant in known if _takes(variant, shapes)]
        for variant in reversed(suiting):
            filled = variant.numbers.filled(numbers)
            if filled is not None and variant.sized == script.shapes(tape, variant.numbers.sizing):
                self._in_a_row = 0
                return variant, filled
        self._in_a_row, call = self._in_a_row + 1, (script.digest, purpose, shapes, *numbers)
        if may_wait and self._in_a_row > MOST_TRACES_IN_A_ROW and hash(call) not in self._put_off:
            self._put_off.add(hash(call))
            return None
        earlier = suiting[-1].numbers if suiting else None
        made: list[Any] = [self._planned(script, tape, purpose, earlier) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(made, 0)
        plan, traced = made[0]
        self.traces += 1
        engine = self._engine(plan)
        unplanned = self._unplanned_bytes(engine.graph) if isinstance(engine, Engine) else 0
        variant = Variant(traced, shapes, script.shapes(tape, traced.sizing), engine, unplanned)
        known[:] = [*known[1 - KEPT :], variant]
        if len(self._known) > KEPT:
            del self._known[next(iter(self._known))]
        return variant, traced.filled(numbers) or {}

    def _planned(
        self, script: Script, tape: Tape, purpose: Purpose, earlier: Numbers | None
    ) -> tuple[Plan | Obstacle, Numbers]:
        numbers, trace = script.numbers(tape), partial(self._graph, script, tape, purpose)
        fixed = Numbers(tuple(numbers), {})
        try:
            with torch.inference_mode(False):
                try:
                    found = earlier and traced_for_any(trace, numbers, earlier)
                except InputError:  # the other numbers may make no sense
                    found = None
                graph, traced = found or (trace(numbers), fixed)
            return refit(self._reading, graph, self._shards.storages), traced
        except NoGraphError as error:
            return Obstacle(error.module, f"has no form in a graph: {error.cause}"), fixed
        except Exception as error:  # the other ranks are waiting, and an eager call needs no graph
            cause = str(error) if isinstance(error, InputError) else describe_failure(error)
            return Obstacle("", f"has no graph for this call: {cause}", lasts=False), fixed

    def _graph(self, script: Script, tape: Tape, purpose: Purpose, numbers: Sequence[float]) -> Graph:
        planned, count = self._reading.graph, len(script.results)
        graph = script.graph(tape, numbers, self._model, self._shards.computing, planned.name)
        origin: dict[str, Any] = {key: planned.origin[key] for key in ("lora",) if key in planned.origin}
        origin |= {"kept": count} if purpose.is_step else {"differentiable": list(range(1, 1 + count))}
        options = self._reading.routes().config.workload.options
        unset = dict.fromkeys(options.sample.given()) | {"lora": None, "freeze": (), "padded": False}
        live = options.model_copy(update=unset | {"inference": False})
        graph = prepared(replace(graph, origin=origin), live)
        graph = without_masks(graph, self._reading.analysis) if purpose.ignores_padding else graph
        return marked(graph, self._reading.plan.requires)

    def _engine(self, plan: Plan | Obstacle) -> Engine | Obstacle:
        if isinstance(plan, Obstacle):
            return plan
        shards, reading = self._shards, Reading(plan)
        for name, each in plan.parameters.items():
            is_read = reading.analysis.readers[reading.analysis.index[name]]
            if is_read and not set(each.stages) <= set(shards.holders[name]):
                return Obstacle("", f"reads '{name}' on a stage that does not hold it", lasts=False)
        try:
            return Engine(reading, shards.groups, shards.device, shards.holders)
        except InputError as error:
            return Obstacle("", f"cannot run in stages: {error}", lasts=False)

    def _unplanned_bytes(self, graph: Graph) -> int:
        precision, shards = self._reading.plan.workload.precision, self._shards
        itemsizes = {n.name: ITEMSIZE[master_dtype(n, precision)] for n in graph.sources("parameter")}
        held = {name: p for name, p in shards.parameters.items() if shards.is_held(name)}
        unplanned = sum(local_shard(p).numel() * max(p.itemsize - itemsizes[n], 0) for n, p in held.items())
        wider = torch.tensor(unplanned, device=shards.device)
        dist.all_reduce(wider, dist.ReduceOp.MAX)
        return int(wider)


def _takes(variant: Variant, shapes: Sequence[tuple[int, ...]]) -> bool:
    if shapes == variant.shapes or isinstance(variant.engine, Obstacle):
        return shapes == variant.shapes
    graph, inputs = variant.engine.graph, variant.engine.graph.sources("input")
    sizes = variant.sizes(shapes)
    same = all(bind_shape(node.shape, sizes) == shape for node, shape in zip(inputs, shapes, strict=True))
    return same and 0 not in sizes.values() and not graph.broken_guard(sizes)
