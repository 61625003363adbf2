"""One rank's part in a pipeline: a step of many passes, or one pass that autograd can go back through."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.analysis.chunks import Chunk
from shardplan.plans.reading import Reading
from shardplan.pricing.chunking import all_chunks
from shardplan.pricing.routes import Routes
from shardplan.resharding import shard_shape
from shardplan.runtime.comm.groups import Collective, Groups
from shardplan.runtime.comm.together import raise_together
from shardplan.runtime.executor.batch_parts import Part
from shardplan.runtime.executor.feeding import Feeder, State, is_statistic
from shardplan.runtime.executor.micro_batch import Observer, Pass
from shardplan.runtime.executor.parameter_buckets import StepState, gather_for_step, reduce_for_step
from shardplan.runtime.executor.pipeline_backward import with_backward
from shardplan.runtime.executor.rank_program import Schedule, Totals
from shardplan.runtime.executor.trips import Trip
from shardplan.runtime.ops.interpreter import torch_dtype


@dataclass(frozen=True)
class Load:
    """One pass's inputs, and what runs them on this rank."""

    parts: Mapping[str, Part]
    routes: Routes
    """Of the whole model."""
    schedules: Mapping[int, Schedule]
    """By chunk. With no pipeline, the whole model is chunk 0."""
    seed: tuple[int, ...]


class Pipeline:
    """It is made on the ranks of all stages together."""

    def __init__(
        self,
        reading: Reading,
        groups: Groups,
        device: torch.device,
        feeder: Feeder,
        holders: Mapping[str, tuple[int, ...]],
    ) -> None:
        from shardplan.runtime.executor.stages import Timetable, transfer  # slow, and for pipelines alone

        self._transfer = partial(transfer, groups)
        self._analysis, self._groups, self._device, self._feeder = reading.analysis, groups, device, feeder
        self._chunks = all_chunks(reading.routes().config)
        self.own = range(groups.stage, len(self._chunks), groups.stages)
        self._timetable = lru_cache(maxsize=4)(partial(Timetable, groups, len(self.own), device))
        writers, analysis = defaultdict(list), reading.analysis
        for number, chunk in enumerate(self._chunks):
            for name in _written_buffers(chunk):
                writers[name].append(number)
        if name := next((name for name, numbers in writers.items() if len(numbers) > 1), ""):
            raise InputError(f"Several stages would update '{name}'. Plan with --stages 1.")
        self._writers = {name: numbers[0] for name, numbers in writers.items()}
        trained = (analysis.nodes[i].name for i in analysis.parameters if analysis.facts[i].needs_gradient)
        self._tied = {name: holders[name] for name in trained if len(holders[name]) > 1}
        for stages in self._tied.values():
            groups.connect(stages)

    def step(
        self,
        state: State,
        loads: Sequence[Load],
        weights: Sequence[float],
        totals: Totals,
        kept: Sequence[str],
        observer: Observer | None,
    ) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """Gives the weighted sum of the passes' losses, and each pass's `kept` nodes."""
        step, finish = self._begin(state, loads[0])
        loss = self._analysis.graph.loss
        trips = {
            number: [
                self._trip(number, state, step, load, totals, observer, [loss, *kept], weight)
                for load, weight in zip(loads, weights, strict=True)
            ]
            for number in self.own
        }
        for number in self.own:
            gather_for_step(loads[0].schedules[number], step)
        turns = _Turns(self._groups, self._device)
        with self._undoing(state):
            self._timetable(len(loads)).run(trips, turns.take)
            turns.end()
        if self._trains():
            finish()
        self._share_buffers(state)
        found = [
            self._results({n: its[number] for n, its in trips.items()}, [loss, *kept], load.routes)
            for number, load in enumerate(loads)
        ]
        total = torch.stack([each[loss] for each in found]).sum(0)
        return self._groups.from_stage(total, self._groups.stages - 1), found

    def forward(
        self, state: State, load: Load, names: Sequence[str], observer: Observer | None
    ) -> dict[str, Tensor]:
        """These nodes' shards, or placeholders for those that other stages make. All are tied to autograd."""
        reached: set[str] = set()

        def deliver(name: str, gradient: Tensor) -> None:
            """Stages send zeros for what leads only to outputs that backward did not start from."""
            if name in reached:
                state.deliver(name, gradient)

        step, finish = self._begin(replace(state, deliver=deliver), load)
        names = list(dict.fromkeys(names))
        trips = {n: self._trip(n, state, step, load, Totals(), observer, names) for n in self.own}
        with self._undoing(state):
            self._walk(trips, backward=False)
        self._share_buffers(state)
        results, analysis = self._results(trips, names, load.routes), self._analysis
        flowing = [name for name in names if analysis.facts[analysis.index[name]].needs_gradient]

        def backward(seeds: Mapping[str, Tensor], upstream: set[str], retain: bool) -> None:
            reached.clear()
            reached.update(upstream)
            for number, trip in trips.items():
                chunk, trip.retains = self._chunks[number], retain
                trip.seeds = {chunk.index[n]: seed for n, seed in seeds.items() if self._maker(n) == number}
                trip.idle = {i for i in chunk.sent if analysis.nodes[chunk.whole[i]].name not in reached}
            self._walk(trips, backward=True)
            finish()
            state.done()

        if flowing and torch.is_grad_enabled():
            results.update(with_backward(analysis, {name: results[name] for name in flowing}, backward))
        return results

    def _maker(self, name: str) -> int:
        return next(number for number, chunk in enumerate(self._chunks) if _makes(chunk, name))

    def stage_of(self, name: str) -> int:
        return self._maker(name) % self._groups.stages

    def _results(self, trips: Mapping[int, Trip], names: Sequence[str], routes: Routes) -> dict[str, Tensor]:
        groups, found = self._groups, {}
        for name in names:
            if (maker := self._maker(name)) in trips:
                found[name] = trips[maker].results[self._chunks[maker].index[name]]
                continue
            index = self._analysis.index[name]
            layout, dtype = (
                routes.sharding.strategy(index).output,
                torch_dtype(self._analysis.nodes[index].dtype),
            )
            shape = shard_shape(routes.prices.call(index).shape, layout, groups.mesh_shape, groups.rank)
            found[name] = torch.zeros((), dtype=dtype, device=self._device).expand(shape)
        for trip in trips.values():
            trip.results = {}
        return found

    @contextmanager
    def _undoing(self, state: State) -> Iterator[None]:
        """After one stage has failed, the later ones ran on zeros, which must not stay in their buffers."""
        before = {
            name: state.buffers[name].clone() for name, chunk in self._writers.items() if chunk in self.own
        }
        try:
            yield
        except Exception:
            for name, value in before.items():
                state.buffers[name].copy_(value)
            raise

    def _trains(self) -> bool:
        analysis = self._analysis
        return torch.is_grad_enabled() and analysis.facts[analysis.index[analysis.graph.loss]].needs_gradient

    def _begin(self, state: State, load: Load) -> tuple[StepState, Callable[[], None]]:
        """What the passes share, and what to call once they have all run backward."""
        tied: dict[str, Tensor] = {}

        def deliver(name: str, gradient: Tensor) -> None:
            if name in self._tied:
                tied[name] = tied[name].add_(gradient) if name in tied else gradient
            else:
                state.deliver(name, gradient)

        def finish() -> None:
            for number in reversed(self.own):
                reduce_for_step(load.schedules[number], step)
            for name, stages in self._tied.items():
                if self._groups.stage in stages:
                    total = (
                        tied.pop(name).contiguous() if name in tied else torch.zeros_like(state.shards[name])
                    )
                    if total.numel():
                        dist.all_reduce(total, group=self._groups.across(stages))
                    received = 2 * total.nbytes * (len(stages) - 1) // len(stages)
                    for log in self._groups.logs:
                        log.append(Collective("all_reduce", (0,), total.nbytes, received))
                    state.deliver(name, total)

        step = replace(state, deliver=deliver).for_step(self._analysis)
        return step, finish

    def _trip(
        self,
        number: int,
        state: State,
        step: StepState,
        load: Load,
        totals: Totals,
        observer: Observer | None,
        names: Sequence[str],
        weight: float = 1,
    ) -> Trip:
        schedule, chunk = load.schedules[number], self._chunks[number]

        def forward(received: dict[int, Tensor], wanted: set[int]) -> tuple[Pass, dict[int, Tensor]]:
            run = Pass(schedule, step, totals, load.seed, last=False, observer=observer)
            return run, self._feeder.run(run, state, load.parts, wanted, received)

        return Trip(schedule, forward, {chunk.index[name] for name in names if _makes(chunk, name)}, weight)

    def _walk(self, trips: Mapping[int, Trip], *, backward: bool) -> None:
        """One pass has nothing to overlap with, so each stage waits for the one before it."""
        turns = _Turns(self._groups, self._device)
        for number in sorted(trips, reverse=backward):
            move = partial(self._transfer, number, backward=backward)
            move(trips[number].room(backward=backward), sending=False)
            move(turns.take(trips[number], backward), sending=True)
        turns.end()

    def _share_buffers(self, state: State) -> None:
        for name, number in self._writers.items():
            self._groups.from_stage(state.buffers[name], number % self._groups.stages)


def _makes(chunk: Chunk, name: str) -> bool:
    return name in chunk.index and chunk.is_own(chunk.index[name])


def _written_buffers(chunk: Chunk) -> list[str]:
    return [
        node.name
        for node in chunk.graph.sources("buffer")
        if node.name in chunk.graph.updates
        or (
            is_statistic(chunk, chunk.index[node.name])
            and any(chunk.nodes[i].attrs.get("training") for i, _ in chunk.readers[chunk.index[node.name]])
        )
    ]


class _Turns:
    """A stage of one rank that fails, as on a token beyond the vocabulary, sends zeros until all can raise.

    In a larger stage the other ranks would be waiting in a collective, so the error is raised at once.
    """

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._device = device
        self._goes_on = groups.stages == dist.get_world_size() and groups.backend != "fake"
        self._error: Exception | None = None

    def take(self, trip: Trip, backward: bool) -> list[Tensor]:
        try:
            if self._error is None:
                return trip.run(backward=backward)
        except Exception as error:
            if not self._goes_on:
                raise
            self._error = error
        return trip.skip(backward=backward)

    def end(self) -> None:
        if self._goes_on:
            raise_together(self._error, self._device)
