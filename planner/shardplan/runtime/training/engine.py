"""Runs passes and steps on plain tensors. It knows nothing of modules or DTensors."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from shardplan.plans.chunking import chunk_routes
from shardplan.plans.reading import Reading
from shardplan.plans.routes import Routes
from shardplan.resharding import Layout
from shardplan.runtime.groups import Groups
from shardplan.runtime.training.batches import (
    Part,
    has_batch,
    read_parts,
    read_sizes,
    split_passes,
)
from shardplan.runtime.training.executor import Observer, Pass
from shardplan.runtime.training.feeding import Feeder, State
from shardplan.runtime.training.pipeline import Load, Pipeline
from shardplan.runtime.training.schedule import Schedule, Totals
from shardplan.runtime.training.totals import step_totals
from shardplan.strategies.pooling import pooling


@dataclass(frozen=True)
class Output:
    local: Tensor
    shape: tuple[int, ...]
    layout: Layout


class Engine:
    """With stages, all ranks make theirs together, on `Groups.of(reading.mesh.shape, len(plan.stages))`."""

    def __init__(self, reading: Reading, groups: Groups, device: torch.device) -> None:
        self.reading, self.groups, self.device = reading, groups, device
        self.graph, self.program = reading.program.graph, reading.program
        self.observer: Observer | None = None
        self._pooling = pooling(self.program)
        self._schedules = lru_cache(maxsize=16)(self._make_schedules)
        self._feeder = Feeder(reading, device)
        self._pipeline = Pipeline(reading, groups, device, self._feeder) if groups.stages > 1 else None

    def forward(self, state: State, inputs: Mapping[str, Tensor]) -> list[Output | None]:
        """One pass. Gives what the model returns; only the loss is tied to autograd.

        What another stage makes is None, but for the loss and other single numbers.
        """
        graph, index_of = self.graph, self.program.index
        load = self._load(read_parts(self.reading, inputs, self.device), state.seed)
        names = graph.outputs or (graph.loss,)
        written = {name: value for name, value in graph.updates.items() if name in inputs}
        wanted = [*names, *written.values()]
        if self._pipeline:
            numbers = [n for n in names if not graph.by_name[n].shape and graph.by_name[n].op != "parameter"]
            shared = {*written.values(), *numbers}
            results = self._pipeline.forward(state, load, wanted, shared, self.observer)
        else:
            step = state.for_step(self.program)
            run = Pass(load.schedules[0], step, Totals(), load.seed, last=True, observer=self.observer)
            found = self._feeder.run(run, state, load.parts, {index_of[name] for name in wanted})
            results = {name: found[index_of[name]] for name in wanted}
        for name, value in written.items():
            if not load.parts[name].layout.sharded:
                inputs[name].copy_(results[value].detach())
        return [
            Output(
                results[name] if name == graph.loss else results[name].detach(),
                load.routes.prices.call(index_of[name]).shape,
                self._layout(load.routes, index_of[name]),
            )
            if name in results
            else None
            for name in names
        ]

    def step(self, state: State, inputs: Mapping[str, Tensor]) -> Tensor:
        """Forward and backward over all passes. Gives the loss of the whole batch."""
        whole = read_parts(self.reading, inputs, self.device)
        passes = split_passes(self.reading, whole, self.groups)
        if len(passes) > self.reading.plan.passes == 1 and self._pooling.obstacle:
            warnings.warn(
                f"This batch is larger than the plan's, so it takes {len(passes)} passes. The model's samples affect "
                "each other, so the gradients are not quite those of one pass. Plan for this batch to avoid that.",
                stacklevel=3,
            )
        loads = [self._load(parts, (*state.seed, number)) for number, parts in enumerate(passes)]
        totals = step_totals(self.reading, self._pooling, self.groups, state.buffers, whole, passes)
        samples = [
            next((part.shape[0] for name, part in parts.items() if has_batch(self.reading, name)), 1)
            for parts in passes
        ]
        # Where passes cannot add up exactly, each weighs by its samples.
        weights = [count / sum(samples) if totals.passes == 1 else 1 / len(passes) for count in samples]
        if self._pipeline:
            return self._pipeline.step(state, loads, weights, totals, self.observer)
        step, loss_index = state.for_step(self.program), self.program.index[self.graph.loss]
        losses = []
        for load, weight in zip(loads, weights, strict=True):
            last = load is loads[-1]
            run = Pass(load.schedules[0], step, totals, load.seed, last=last, observer=self.observer)
            loss = self._feeder.run(run, state, load.parts, set())[loss_index] * weight
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(0)

    def _load(self, parts: Mapping[str, Part], seed: tuple[int, ...]) -> Load:
        return Load(parts, *self._schedules(tuple(read_sizes(self.graph, parts).items())), seed)

    def _make_schedules(self, sizes: tuple[tuple[str, int], ...]) -> tuple[Routes, dict[int, Schedule]]:
        routes = self.reading.routes(dict(sizes))
        chunks = {n: chunk_routes(routes, n) for n in self._pipeline.own} if self._pipeline else {0: routes}
        return routes, {number: Schedule(own, self.groups, self.device) for number, own in chunks.items()}

    def _layout(self, routes: Routes, index: int) -> Layout:
        if self.program.is_parameter(index):
            return routes.assignment.storage(index).layout
        return routes.assignment.strategy(index).output
