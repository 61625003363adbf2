"""Runs a plan's step, or one micro-batch, on plain tensors. It knows nothing of modules or DTensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardplan.graph.sizes import mentions
from shardplan.plans.reading import Reading
from shardplan.pricing.routes import Routes
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.executor.batch_parts import (
    InputPart,
    has_batch,
    read_parts,
    read_sizes,
    split_micro_batches,
)
from shardplan.runtime.executor.layers.layer_run import Observer
from shardplan.runtime.executor.local_chunk import LocalChunk, Totals
from shardplan.runtime.executor.local_stage import LocalStage
from shardplan.runtime.executor.outputs import LocalOutput
from shardplan.runtime.executor.state import State
from shardplan.runtime.executor.step_counts import StepCounts
from shardplan.runtime.executor.step_run import MicroBatchInputs, StepRun
from shardplan.runtime.executor.totals import step_totals
from shardplan.runtime.executor.upstream import read_in_backward
from shardplan.runtime.ops.local_opaque import MaybeUnused, only_opaque_weights
from shardplan.step.lower import lower_stage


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
        self.pooling = reading.routes().config.workload.pooling
        self._programs = lru_cache(maxsize=16)(self._make_program)
        self._maybe_unused = only_opaque_weights(self.analysis)
        self._stage = LocalStage(reading, groups, device, holders)

    def forward(self, state: State, inputs: Mapping[str, Tensor]) -> list[LocalOutput]:
        """One micro-batch. Gives the graph's outputs, tied to autograd."""
        batch = self._batch(read_parts(self.reading, inputs, self.device), state.seed)
        names = self.graph.outputs or (self.graph.loss,)
        state = self._holding_back(state)
        found = StepRun(self._stage, state, [batch], Totals(), names, self.observer).forward()
        return [self._result(batch.routes, name, found[name]) for name in names]

    def step(self, state: State, inputs: Mapping[str, Tensor], *, whole_batch: bool = False) -> list[Tensor]:
        """Forward and backward over all micro-batches. Gives the batch's loss, and then the graph's kept outputs."""
        whole, state = read_parts(self.reading, inputs, self.device), self._holding_back(state)
        micro_batches = (
            [whole] if whole_batch else split_micro_batches(self.reading, whole, self.groups, state.filled)
        )
        batches = [self._batch(parts, (*state.seed, number)) for number, parts in enumerate(micro_batches)]
        totals = step_totals(self.reading, self.pooling, self.groups, state, whole, micro_batches)
        if self.pooling.counts and len(batches) > 1:
            totals = replace(totals, counts=self._count(state, batches[1:], totals))
        samples = [
            next((part.shape[0] for name, part in parts.items() if has_batch(self.reading, name)), 1)
            for parts in micro_batches
        ]
        # Where micro-batches cannot add up exactly, each weighs by its samples.
        weights = [
            count / sum(samples) if totals.micro_batches == 1 else 1 / len(micro_batches) for count in samples
        ]
        kept = self.graph.kept
        loss, found = StepRun(self._stage, state, batches, totals, kept, self.observer).step(weights)

        def joined(name: str) -> Tensor:
            parts = [
                self._result(batch.routes, name, each[name]).gather()
                for batch, each in zip(batches, found, strict=True)
            ]
            dims = [dim for dim, size in enumerate(self.graph.by_name[name].shape) if mentions(size, "batch")]
            if len(parts) > 1 and dims:
                return torch.cat(parts, dims[0])
            if all(torch.equal(part, parts[-1]) for part in parts[:-1]) or not parts[0].is_floating_point():
                return parts[-1].clone()
            return torch.stack([part * weight for part, weight in zip(parts, weights, strict=True)]).sum(0)

        return [loss, *map(joined, kept)]

    @torch.no_grad()
    def _count(self, state: State, batches: Sequence[MicroBatchInputs], totals: Totals) -> StepCounts:
        """Runs the counting forwards. Each has its micro-batch's seed, and so draws what that will draw again."""
        indices = {self.analysis.nodes[index].name: index for index in sorted(self.pooling.counts)}
        counting = [replace(batch, program=batch.program.counting) for batch in batches]
        run = StepRun(
            self._stage, self._stage.with_spare_buffers(state), counting, totals, list(indices), None
        )
        counts = StepCounts()
        for batch, found in zip(batches, run.count(), strict=True):
            for name, local in found.items():
                counts.add(indices[name], local, batch.routes.sharding.strategy(indices[name]).output)
        return counts

    def _holding_back(self, state: State) -> State:
        if not self._maybe_unused or state.calls is None or not torch.is_grad_enabled():
            return state
        unused = MaybeUnused(self._maybe_unused, state.deliver, self.device)

        def done() -> None:
            unused.release()
            state.done()

        return replace(state, deliver=unused.deliver, used=unused.note, done=done)

    def _batch(self, parts: Mapping[str, InputPart], seed: tuple[int, ...]) -> MicroBatchInputs:
        sizes = tuple(read_sizes(self.graph, parts).items())
        return replace(self._programs(sizes), parts=parts, seed=seed)

    def _make_program(self, sizes: tuple[tuple[str, int], ...]) -> MicroBatchInputs:
        """For these sizes, with no inputs yet."""
        routes = self.reading.routes(dict(sizes))
        program = lower_stage(routes, self.groups.stage, self._stage.tied)
        chunks = {n: LocalChunk(chunk, self.groups, self.device) for n, chunk in program.chunks.items()}
        return MicroBatchInputs({}, routes, program, chunks, ())

    def _result(self, routes: Routes, name: str, local: Tensor) -> LocalOutput:
        index = self.analysis.index[name]
        strategy = routes.sharding.strategy(index)
        stage = self._stage.places[self._stage.maker(name)] if self.groups.stages > 1 else None
        shape, paths = routes.prices.call(index).shape, routes.prices.paths(index)
        reads = partial(read_in_backward, self.analysis, routes.config.recomputed, name)
        return LocalOutput(
            local, shape, strategy.output, strategy.output_gradient, paths, self.groups, stage, reads
        )
