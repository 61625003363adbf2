"""One forward pass on one rank, which leaves autograd ready for the backward."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.analysis.pooling import reads_batch_size
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.resharding import Layout
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.executor.outputs import refuse_partial_backward
from shardplan.runtime.executor.parameter_buckets import Parameters, StepState
from shardplan.runtime.executor.rank_program import Schedule, Totals, Work
from shardplan.runtime.executor.saved_tensor_hooks import Remake, Replay, keep, remaking
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_code import local_code, plain
from shardplan.runtime.ops.local_opaque import run_opaque, stand_in
from shardplan.runtime.ops.randomness import is_random, seeded

Observer = Callable[[Work, Tensor], None]
_NOTHING: AbstractContextManager[None] = nullcontext()


class Pass:
    def __init__(
        self,
        schedule: Schedule,
        step: StepState,
        totals: Totals,
        seed: tuple[int, ...],
        *,
        last: bool,
        observer: Observer | None = None,
    ) -> None:
        self.schedule, self.totals, self.seed, self.observer = schedule, totals, seed, observer
        self.parameters = Parameters(schedule, step, last=last)
        self._pooling = None if totals.sizes is None else schedule.config.workload.pooling
        self._remakes: dict[int, Remake] = {}
        self._step, self._backward = step, -1
        self._opaque: dict[tuple[str, int], list[Tensor]] = {}
        """The results of the calls that have several."""

    def forward(self, values: dict[int, Tensor], wanted: set[int]) -> dict[int, Tensor]:
        """From the local inputs, buffers and constants, to the `wanted` nodes."""
        schedule, parameters = self.schedule, self.parameters
        training, chunk = torch.is_grad_enabled(), schedule.chunk
        recomputed, replayed = (
            (schedule.config.recomputed, schedule.config.replayed) if training else ({}, frozenset())
        )
        results = {index: values[index] for index in wanted & values.keys()}
        if self.observer:
            for index in values:
                self.observer(schedule.works[index], values[index])
        replay = None
        for number, group in enumerate(schedule.structure.groups):
            for index, copy in parameters.enter(number).items():
                values[index] = copy
                if training and parameters.is_gathered_again(index):
                    self._remakes[index] = Remake(copy, partial(parameters.again, index), once=False)
            copy = last = None  # type: ignore[assignment]
            for index in group:
                if index in replayed and index == recomputed[index].start:
                    replay = self._replay([i for i in recomputed[index] if i in replayed], values)
                if replay is None or index not in replayed:
                    value = self._run(schedule.works[index], values, saving=training)
                else:
                    with replay.forgetting():
                        value = self._run(schedule.works[index], values, saving=False, replay=replay)
                last = value.grad_fn or last
                if index in wanted:
                    results[index] = value
                if self.observer and (not chunk or chunk.is_own(index)):
                    self.observer(schedule.works[index], value)
                del value
            if last is not None:
                last.register_prehook(partial(_reach, parameters, number))
        self._remakes.clear()
        self._opaque.clear()
        return results

    def _run(
        self,
        work: Work,
        values: dict[int, Tensor],
        *,
        saving: bool,
        replay: Replay | None = None,
        again: bool = False,
    ) -> Tensor:
        analysis, index = self.schedule.analysis, work.index
        operands: list[Tensor | None] = [None] * len(work.call.shapes)
        remakes: dict[int, Remake] = {}
        for route, edge in work.operands:
            source = values[route.source]
            operands[route.slot] = operand = source if edge is None else edge.cross(source)
            if not again and not route.forward and route.source in self._remakes:
                remakes[route.slot] = self._remakes[route.source]
            elif saving and route.regathered and edge:
                remakes[route.slot] = Remake(operand, partial(edge.move, source.detach()), once=True)
        if again and work.node.kind == "batch_norm":  # its running statistics have had this batch
            operands[3:] = [None if statistic is None else statistic.clone() for statistic in operands[3:]]
        facts = analysis.facts[index]
        dropped = [remakes[slot] for slot in facts.saved if slot in remakes] if saving else []
        with (
            remaking(dropped) if dropped else _NOTHING,
            _NOTHING if facts.needs_gradient else torch.no_grad(),
        ):
            spared = replay is not None and index in self.schedule.config.replays.spared
            value = values[index] = (
                self._spare(work, operands, replay, again)
                if replay and spared
                else self._compute(work, operands)
            )
        if not facts.needs_gradient and value.requires_grad:
            value = values[index] = value.detach()
        if 0 in remakes and analysis.rows[index].kernel == "view" and remakes[0].holds(value):
            self._remakes[index] = remakes[0]
        for finished in work.finished:
            del values[finished]
            self._remakes.pop(finished, None)
        return value

    def _spare(self, work: Work, operands: list[Tensor | None], replay: Replay, again: bool) -> Tensor:
        """Selective recompute: the first run's result serves the second, whose operands serve backward."""
        index, facts = work.index, self.schedule.analysis.facts[work.index]
        saved = {slot: operand for slot in facts.saved if (operand := operands[slot]) is not None}
        if again:
            replay.operands |= {(index, slot): operand.detach() for slot, operand in saved.items()}
            result = replay.results.pop(index, None)
            return torch.empty(0) if result is None else result.requires_grad_(facts.needs_gradient)
        with replay.sparing(index, saved):
            value = self._compute(work, operands)
        if index in self.schedule.config.replays.held:
            replay.results[index] = value.detach()
        return value

    def _compute(self, work: Work, operands: list[Tensor | None]) -> Tensor:
        pooling, totals, index = self._pooling, self.totals, work.index
        place = self.schedule.whole[index]
        if pooling and index in pooling.totals:
            whole = Layout.replicated(len(work.whole.shape))
            steps = self.schedule.routes.prices.paths(index).steps(whole, work.strategy.output)
            return run_steps(totals.values[place], work.whole.shape, whole, steps, work.groups)
        if totals.sizes and reads_batch_size(work.node):
            work = replace(
                work,
                call=replace(
                    work.call, attrs=self.schedule.analysis.graph.call(work.node, totals.sizes).attrs
                ),
            )
        if numbers := self._step.numbers.get(work.node.name):
            work = replace(work, call=replace(work.call, attrs={**work.call.attrs, **numbers}))
        with self._stream(work) if is_random(work.node) else _NOTHING:
            if work.node.op in (OPAQUE, OPAQUE_RESULT):
                value = self._run_opaque(work, operands)
            else:
                value = local_code(work.node)(work, operands, totals.values.get(place))
        # The step's loss is the mean of its passes', so that a term that no sample affects counts once.
        return value * totals.passes if pooling and index in pooling.shares else value

    def _run_opaque(self, work: Work, operands: list[Any]) -> Tensor:
        analysis, attrs, calls = self.schedule.analysis, work.call.attrs, self._step.calls
        if calls is None:
            return stand_in(work, operands)
        if 0 in work.call.shape and 0 not in work.whole.shape:  # this rank has no samples
            return plain(work, operands)
        key = work.node.module, attrs["call"]
        if work.node.op == OPAQUE:
            names = [analysis.nodes[analysis.roots[source]].name for source in analysis.sources[work.index]]
            results = run_opaque(work, operands, calls[key], lambda slot: self._step.used(names[slot]))
            self._opaque |= {key: results} if len(results) > 1 else {}
        else:
            results = self._opaque[key]
        return results[attrs["index"]].to(torch_dtype(work.call.dtype))  # type: ignore[no-any-return]

    def _stream(self, work: Work) -> AbstractContextManager[None]:
        shard = (work.groups.coords[axis] for axis in work.strategy.output.sharded)
        return seeded(work.device, *self.seed, self.schedule.whole[work.index], *shard)

    def _replay(self, indices: list[int], values: Mapping[int, Tensor]) -> Replay:
        works = [self.schedule.works[index] for index in indices]
        sources = {route.source for work in works for route, _ in work.operands} - set(indices)
        inputs = {
            source: (
                keep(values[source], [self._remakes[source]] if source in self._remakes else []),
                values[source].requires_grad,
            )
            for source in sorted(sources)
        }
        group = self.schedule.structure.group_of[indices[0]]

        def run_again(replay: Replay) -> None:
            self.parameters.reach(group)
            local = {
                source: kept().detach().requires_grad_(trained) for source, (kept, trained) in inputs.items()
            }
            inputs.clear()
            for work in works:
                self._run(work, local, saving=False, replay=replay, again=True)
            self._opaque.clear()

        return Replay(run_again)

    def backward(self, ends: Sequence[Tensor], gradients: Sequence[Tensor], *, retain: bool = False) -> None:
        with torch.no_grad():
            self.parameters.reach(len(self.schedule.structure.groups) - 1)
            torch.autograd.backward(ends, gradients, retain)
            self.parameters.finish()

    def differentiable(self, result: Tensor, done: Callable[[], None]) -> Tensor:
        """A result from which the user's own backward may start. That then ends by calling `done`."""

        def start() -> None:
            refuse_partial_backward()
            if self._backward != (task := torch._C._current_graph_task_id()):
                self._backward = task
                self.parameters.reach(len(self.schedule.structure.groups) - 1)
                for callback in (self.parameters.finish, done):
                    torch.autograd.Variable._execution_engine.queue_callback(callback)

        return apply(_Backward, result, start) if result.requires_grad else result


def _reach(parameters: Parameters, group: int, gradients: Any) -> None:
    parameters.reach(group)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, start: Callable[[], None]) -> Tensor:
        context.start = start
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.start()
        return gradient, None
