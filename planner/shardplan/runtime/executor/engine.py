"""Runs passes and steps on plain tensors. It knows nothing of modules or DTensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardplan.graph.analysis.pooling import pooling
from shardplan.graph.sizes import mentions
from shardplan.plans.reading import Reading
from shardplan.pricing.chunking import chunk_routes, holding_stages
from shardplan.pricing.routes import Routes
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.executor.batch_parts import Part, has_batch, read_parts, read_sizes, split_passes
from shardplan.runtime.executor.feeding import Feeder, State
from shardplan.runtime.executor.micro_batch import Observer, Pass
from shardplan.runtime.executor.outputs import Result
from shardplan.runtime.executor.pipeline_run import Load, Pipeline
from shardplan.runtime.executor.rank_program import Schedule, Totals
from shardplan.runtime.executor.totals import step_totals
from shardplan.runtime.executor.upstream import read_in_backward
from shardplan.runtime.ops.local_opaque import MaybeUnused, only_opaque_weights


class Engine:
    """With stages, all ranks make theirs together, on `Groups.of(reading.mesh.shape, len(plan.stages))`."""

    def __init__(
        self,
        reading: Reading,
        groups: Groups,
        device: torch.device,
        holders: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`holders` has the stages that store each parameter, if those are more than read it."""
        self.reading, self.groups, self.device = reading, groups, device
        self.graph, self.analysis = reading.analysis.graph, reading.analysis
        self.observer: Observer | None = None
        self.pooling = pooling(self.analysis)
        self._schedules = lru_cache(maxsize=16)(self._make_schedules)
        self._feeder, self._pipeline = Feeder(reading, device), None
        self._maybe_unused = only_opaque_weights(self.analysis)
        if groups.stages > 1:
            holders = holders or holding_stages(reading.routes().config)
            self._pipeline = Pipeline(reading, groups, device, self._feeder, holders)

    def forward(self, state: State, inputs: Mapping[str, Tensor]) -> list[Result]:
        """One pass. Gives the graph's outputs, tied to autograd."""
        load, names = self._load(read_parts(self.reading, inputs, self.device), state.seed), self._outputs
        state = self._holding_back(state)
        if self._pipeline:
            found = self._pipeline.forward(state, load, names, self.observer)
        else:
            step = state.for_step(self.analysis)
            run = Pass(load.schedules[0], step, Totals(), load.seed, last=True, observer=self.observer)
            made = self._feeder.run(run, state, load.parts, {self.analysis.index[name] for name in names})
            found = {name: run.differentiable(made[self.analysis.index[name]], state.done) for name in names}
        return [self._result(load.routes, name, found[name]) for name in names]

    def step(self, state: State, inputs: Mapping[str, Tensor], *, one_pass: bool = False) -> list[Tensor]:
        """Forward and backward over all passes. Gives the whole batch's loss, and then the graph's kept outputs."""
        whole, state = read_parts(self.reading, inputs, self.device), self._holding_back(state)
        passes = [whole] if one_pass else split_passes(self.reading, whole, self.groups)
        loads = [self._load(parts, (*state.seed, number)) for number, parts in enumerate(passes)]
        totals = step_totals(self.reading, self.pooling, self.groups, state, whole, passes)
        samples = [
            next((part.shape[0] for name, part in parts.items() if has_batch(self.reading, name)), 1)
            for parts in passes
        ]
        # Where passes cannot add up exactly, each weighs by its samples.
        weights = [count / sum(samples) if totals.passes == 1 else 1 / len(passes) for count in samples]
        kept = self.graph.kept
        run_passes = self._pipeline.step if self._pipeline else self._run_passes
        loss, found = run_passes(state, loads, weights, totals, kept, self.observer)
        state.done()

        def joined(name: str) -> Tensor:
            parts = [
                self._result(load.routes, name, each[name]).gather()
                for load, each in zip(loads, found, strict=True)
            ]
            dims = [dim for dim, size in enumerate(self.graph.by_name[name].shape) if mentions(size, "batch")]
            if len(parts) > 1 and dims:
                return torch.cat(parts, dims[0])
            if all(torch.equal(part, parts[-1]) for part in parts[:-1]) or not parts[0].is_floating_point():
                return parts[-1].clone()
            return torch.stack([part * weight for part, weight in zip(parts, weights, strict=True)]).sum(0)

        return [loss, *map(joined, kept)]

    def _run_passes(
        self,
        state: State,
        loads: Sequence[Load],
        weights: Sequence[float],
        totals: Totals,
        kept: Sequence[str],
        observer: Observer | None,
    ) -> tuple[Tensor, list[dict[str, Tensor]]]:
        step, index = state.for_step(self.analysis), self.analysis.index
        losses, found = [], []
        for load, weight in zip(loads, weights, strict=True):
            run = Pass(load.schedules[0], step, totals, load.seed, last=load is loads[-1], observer=observer)
            made = self._feeder.run(run, state, load.parts, {index[name] for name in kept})
            loss = made[index[self.graph.loss]] * weight
            found.append({name: made[index[name]].detach() for name in kept})
            del made
            if loss.requires_grad:
                run.backward([loss], [torch.ones_like(loss)])
            losses.append(loss.detach())
        return torch.stack(losses).sum(0), found

    @property
    def _outputs(self) -> Sequence[str]:
        return self.graph.outputs or (self.graph.loss,)

    def _holding_back(self, state: State) -> State:
        if not self._maybe_unused or state.calls is None or not torch.is_grad_enabled():
            return state
        unused = MaybeUnused(self._maybe_unused, state.deliver, self.device)

        def done() -> None:
            unused.release()
            state.done()

        return replace(state, deliver=unused.deliver, used=unused.note, done=done)

    def _load(self, parts: Mapping[str, Part], seed: tuple[int, ...]) -> Load:
        return Load(parts, *self._schedules(tuple(read_sizes(self.graph, parts).items())), seed)

    def _make_schedules(self, sizes: tuple[tuple[str, int], ...]) -> tuple[Routes, dict[int, Schedule]]:
        routes = self.reading.routes(dict(sizes))
        chunks = {n: chunk_routes(routes, n) for n in self._pipeline.own} if self._pipeline else {0: routes}
        return routes, {number: Schedule(own, self.groups, self.device) for number, own in chunks.items()}

    def _result(self, routes: Routes, name: str, local: Tensor) -> Result:
        index = self.analysis.index[name]
        strategy = routes.sharding.strategy(index)
        stage = self._pipeline.stage_of(name) if self._pipeline else None
        shape, paths = routes.prices.call(index).shape, routes.prices.paths(index)
        reads = partial(read_in_backward, self.analysis, routes.config.recomputed, name)
        return Result(
            local, shape, strategy.output, strategy.output_gradient, paths, self.groups, stage, reads
        )
