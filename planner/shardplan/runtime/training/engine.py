"""Runs passes and steps on plain tensors. It knows nothing of modules or DTensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from shardplan.plans.reading import Reading
from shardplan.resharding import Layout
from shardplan.runtime.groups import Groups
from shardplan.runtime.interpreter import source_value, torch_dtype
from shardplan.runtime.training.batches import (
    Part,
    has_batch,
    read_parts,
    read_sizes,
    split_passes,
)
from shardplan.runtime.training.executor import Observer, Pass
from shardplan.runtime.training.parameters import StepState
from shardplan.runtime.training.schedule import Schedule, Totals
from shardplan.runtime.training.totals import step_totals
from shardplan.strategies.pooling import pooling


@dataclass(frozen=True)
class State:
    """A model's tensors on this rank, by name."""

    shards: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    deliver: Callable[[str, Tensor], None]
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Output:
    local: Tensor
    shape: tuple[int, ...]
    layout: Layout


class Engine:
    def __init__(self, reading: Reading, groups: Groups, device: torch.device) -> None:
        self.reading, self.groups, self.device = reading, groups, device
        self.graph, self.program = reading.program.graph, reading.program
        self.observer: Observer | None = None
        self._pooling = pooling(self.program)
        self._schedule = lru_cache(maxsize=16)(self._make_schedule)
        with torch.inference_mode(False):  # they outlive the call that makes the engine
            self._constants = {
                self.program.index[node.name]: source_value(node, device)
                for node in self.graph.sources("constant")
            }

    def forward(self, state: State, inputs: Mapping[str, Tensor]) -> list[Output]:
        """One pass. Gives what the model returns; only the loss is tied to autograd."""
        parts = read_parts(self.reading, inputs, self.device)
        schedule = self._schedule(tuple(read_sizes(self.graph, parts).items()))
        names = self.graph.outputs or (self.graph.loss,)
        indices = [self.program.index[name] for name in names]
        run = Pass(schedule, self._step(state), Totals(), state.seed, last=True, observer=self.observer)
        results = self._run(run, state, parts, set(indices))
        for name, value in self.graph.updates.items():
            if name in inputs and not parts[name].layout.sharded:
                inputs[name].copy_(results[self.program.index[value]].detach())
        return [
            Output(
                results[index] if name == self.graph.loss else results[index].detach(),
                schedule.shape(index),
                self._layout(schedule, index),
            )
            for name, index in zip(names, indices, strict=True)
        ]

    def step(self, state: State, inputs: Mapping[str, Tensor]) -> Tensor:
        """Forward and backward over all passes. Gives the loss of the whole batch."""
        whole = read_parts(self.reading, inputs, self.device)
        passes = split_passes(self.reading, whole, self.groups)
        schedules = [self._schedule(tuple(read_sizes(self.graph, parts).items())) for parts in passes]
        totals = step_totals(self.reading, self._pooling, self.groups, state.buffers, whole, passes)
        samples = [
            next((part.shape[0] for name, part in parts.items() if has_batch(self.reading, name)), 1)
            for parts in passes
        ]
        step, loss_index = self._step(state), self.program.index[self.graph.loss]
        losses = []
        for number, (schedule, parts) in enumerate(zip(schedules, passes, strict=True)):
            run = Pass(
                schedule,
                step,
                totals,
                (*state.seed, number),
                last=number + 1 == len(passes),
                observer=self.observer,
            )
            # Where passes cannot add up exactly, each weighs by its samples.
            loss = self._run(run, state, parts, set())[loss_index] * (
                samples[number] / sum(samples) if totals.sizes is None else 1 / len(passes)
            )
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(0)

    def _make_schedule(self, sizes: tuple[tuple[str, int], ...]) -> Schedule:
        return Schedule(self.reading.routes(dict(sizes)), self.groups, self.device)

    def _layout(self, schedule: Schedule, index: int) -> Layout:
        if self.program.is_parameter(index):
            return schedule.routes.assignment.storage(index).layout
        return schedule.works[index].strategy.output

    def _step(self, state: State) -> StepState:
        nodes = self.program.nodes
        shards = {index: state.shards[nodes[index].name] for index in self.program.parameters}
        return StepState(shards, lambda index, gradient: state.deliver(nodes[index].name, gradient))

    def _run(self, run: Pass, state: State, parts: Mapping[str, Part], wanted: set[int]) -> dict[int, Tensor]:
        program, updates = self.program, self.graph.updates
        values = dict(self._constants)
        for name, part in parts.items():
            index = program.index[name]
            local = part.as_layout(run.schedule.works[index].strategy.output, self.reading, self.groups)
            values[index] = local.clone() if name in updates else local
        for name, buffer in state.buffers.items():
            index = program.index[name]
            in_place = any(program.nodes[reader].kind == "batch_norm" for reader, _ in program.readers[index])
            values[index] = (
                buffer
                if in_place
                else buffer.to(torch_dtype(program.nodes[index].dtype), copy=name in updates)
            )
        results = run.forward(
            values, wanted | {program.index[name] for name in (self.graph.loss, *updates.values())}
        )
        for name, value in updates.items():
            if name in state.buffers:
                state.buffers[name].copy_(results[program.index[value]].detach())
        return results | {
            index: state.shards[program.nodes[index].name] for index in wanted if program.is_parameter(index)
        }
