"""One micro-batch in one chunk, on one rank: runs the forward instructions, and ties the backward's to autograd."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.autograd import after_backward, current_backward_id
from shardplan.graph.analysis.pooling import reads_batch_size
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.resharding import Layout
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.executor.backward_cursor import BackwardCursor
from shardplan.runtime.executor.local_chunk import LocalChunk, Totals
from shardplan.runtime.executor.outputs import refuse_partial_backward
from shardplan.runtime.executor.parameter_buckets import BucketRunner
from shardplan.runtime.executor.saved_tensor_hooks import RecomputedBlock, Remake, keep, remaking
from shardplan.runtime.executor.state import StepState
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_code import local_code, plain
from shardplan.runtime.ops.local_opaque import run_opaque, stand_in
from shardplan.runtime.ops.local_operator import LocalOperator
from shardplan.runtime.ops.randomness import is_random, seeded
from shardplan.step.ir import Body, Layer

Observer = Callable[[LocalOperator, Tensor], None]
_NOTHING: AbstractContextManager[None] = nullcontext()


class MicroBatch:
    def __init__(
        self,
        chunk: LocalChunk,
        forward: Body,
        backward: Body,
        step: StepState,
        totals: Totals,
        seed: tuple[int, ...],
        observer: Observer | None = None,
    ) -> None:
        self.chunk, self.totals, self.seed, self.observer = chunk, totals, seed, observer
        self._body, self._model, self._buckets = forward, step.model, BucketRunner(chunk, step)
        self._cursor = BackwardCursor(backward, chunk, step)
        self._pooling = None if totals.sizes is None else chunk.config.workload.pooling
        self._remakes: dict[int, Remake] = {}
        self._backward_id = -1
        self._opaque: dict[tuple[str, int], list[Tensor]] = {}
        """The results of the calls that have several."""

    def forward(self, values: dict[int, Tensor], wanted: set[int]) -> dict[int, Tensor]:
        """From the local inputs, buffers and constants, to the `wanted` nodes."""
        results = {index: values[index] for index in wanted & values.keys()}
        if self.observer:
            for index in values:
                self.observer(self.chunk.works[index], values[index])
        for instruction in self._body:
            if isinstance(instruction, Layer):
                values |= self._parameters(instruction.group)
                results |= self._run_layer(instruction.group, values, wanted)
            else:
                self._buckets.run(instruction)
        self._remakes.clear()
        self._opaque.clear()
        return results

    def _parameters(self, group: int) -> dict[int, Tensor]:
        """An FSDP group's copies, tied to autograd so that their gradients come back together."""
        chunk, cursor = self.chunk, self._cursor
        copies = {index: self._buckets.take(index) for index in chunk.structure.group_parameters[group]}
        if not torch.is_grad_enabled():
            return copies
        if trained := [index for index in copies if chunk.analysis.facts[index].needs_gradient]:
            anchor, reduce = torch.empty(0, requires_grad=True), partial(cursor.reduce, group, trained)
            collected = apply(_Collect, anchor, reduce, [copies[index] for index in trained])
            copies.update(zip(trained, collected, strict=True))
        for index in filter(cursor.gathers, copies):
            self._remakes[index] = Remake(copies[index], partial(cursor.copy_of, index), once=False)
        return copies

    def _run_layer(self, group: int, values: dict[int, Tensor], wanted: set[int]) -> dict[int, Tensor]:
        """Each operator runs with the reshards of its operands, which autograd undoes in backward."""
        chunk, cursor, training = self.chunk, self._cursor, torch.is_grad_enabled()
        recomputed, replayed = chunk.config.recomputed, chunk.config.replayed if training else ()
        results, replay, last = {}, None, None
        for index in chunk.structure.groups[group]:
            if index in replayed and index == recomputed[index].start:
                replay = self._replay([i for i in recomputed[index] if i in replayed], values)
            if replay is None or index not in replayed:
                value = self._run(chunk.works[index], values, saving=training)
            else:
                with replay.forgetting():
                    value = self._run(chunk.works[index], values, saving=False, replay=replay)
            last = value.grad_fn or last
            if index in wanted:
                results[index] = value
            if self.observer and index not in chunk.edges:
                self.observer(chunk.works[index], value)
            del value
        if last is not None:
            last.register_prehook(lambda gradients: cursor.reach(group))
        return results

    def _run(
        self,
        work: LocalOperator,
        values: dict[int, Tensor],
        *,
        saving: bool,
        replay: RecomputedBlock | None = None,
        again: bool = False,
    ) -> Tensor:
        analysis, index = self.chunk.analysis, work.index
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
        hooks = remaking(dropped) if dropped else _NOTHING
        with hooks, _NOTHING if facts.needs_gradient else torch.no_grad():
            if replay is not None and index in self.chunk.config.replays.spared:
                value = values[index] = self._spare(work, operands, replay, again)
            else:
                value = values[index] = self._compute(work, operands)
        if not facts.needs_gradient and value.requires_grad:
            value = values[index] = value.detach()
        if 0 in remakes and analysis.rows[index].kernel == "view" and remakes[0].holds(value):
            self._remakes[index] = remakes[0]
        for finished in work.finished:
            del values[finished]
            self._remakes.pop(finished, None)
        return value

    def _spare(
        self, work: LocalOperator, operands: list[Tensor | None], replay: RecomputedBlock, again: bool
    ) -> Tensor:
        """Selective recompute: the first run's result serves the second, whose operands serve backward."""
        index, facts = work.index, self.chunk.analysis.facts[work.index]
        saved = {slot: operand for slot in facts.saved if (operand := operands[slot]) is not None}
        if again:
            replay.operands |= {(index, slot): operand.detach() for slot, operand in saved.items()}
            result = replay.results.pop(index, None)
            return torch.empty(0) if result is None else result.requires_grad_(facts.needs_gradient)
        with replay.sparing(index, saved):
            value = self._compute(work, operands)
        if index in self.chunk.config.replays.held:
            replay.results[index] = value.detach()
        return value

    def _compute(self, work: LocalOperator, operands: list[Tensor | None]) -> Tensor:
        pooling, totals, index = self._pooling, self.totals, work.index
        place = self.chunk.whole[index]
        if pooling and index in pooling.totals:
            whole = Layout.replicated(len(work.whole.shape))
            steps = self.chunk.routes.prices.paths(index).steps(whole, work.strategy.output)
            return run_steps(totals.values[place], work.whole.shape, whole, steps, work.groups)
        if totals.sizes and reads_batch_size(work.node):
            attrs = self.chunk.analysis.graph.call(work.node, totals.sizes).attrs
            work = replace(work, call=replace(work.call, attrs=attrs))
        if numbers := self._model.numbers.get(work.node.name):
            work = replace(work, call=replace(work.call, attrs={**work.call.attrs, **numbers}))
        with self._stream(work) if is_random(work.node) else _NOTHING:
            if work.node.op in (OPAQUE, OPAQUE_RESULT):
                value = self._run_opaque(work, operands)
            else:
                value = local_code(work.node)(work, operands, totals.values.get(place))
        # The step's loss is the mean of its micro-batches', so that a term that no sample affects counts once.
        return value * totals.micro_batches if pooling and index in pooling.shares else value

    def _run_opaque(self, work: LocalOperator, operands: list[Any]) -> Tensor:
        analysis, attrs, calls = self.chunk.analysis, work.call.attrs, self._model.calls
        if calls is None:
            return stand_in(work, operands)
        if 0 in work.call.shape and 0 not in work.whole.shape:  # this rank has no samples
            return plain(work, operands)
        key = work.node.module, attrs["call"]
        if work.node.op == OPAQUE:
            names = [analysis.nodes[analysis.roots[source]].name for source in analysis.sources[work.index]]
            results = run_opaque(work, operands, calls[key], lambda slot: self._model.used(names[slot]))
            self._opaque |= {key: results} if len(results) > 1 else {}
        else:
            results = self._opaque[key]
        return results[attrs["index"]].to(torch_dtype(work.call.dtype))  # type: ignore[no-any-return]

    def _stream(self, work: LocalOperator) -> AbstractContextManager[None]:
        shard = (work.groups.coords[axis] for axis in work.strategy.output.sharded)
        return seeded(work.device, *self.seed, self.chunk.whole[work.index], *shard)

    def _replay(self, indices: list[int], values: Mapping[int, Tensor]) -> RecomputedBlock:
        works = [self.chunk.works[index] for index in indices]
        sources = {route.source for work in works for route, _ in work.operands} - set(indices)
        inputs = {}
        for source in sorted(sources):
            remakes = [self._remakes[source]] if source in self._remakes else []
            inputs[source] = keep(values[source], remakes), values[source].requires_grad
        group = self.chunk.structure.group_of[indices[0]]

        def run_again(replay: RecomputedBlock) -> None:
            self._cursor.reach(group)
            local = {i: kept().detach().requires_grad_(trained) for i, (kept, trained) in inputs.items()}
            inputs.clear()
            for work in works:
                self._run(work, local, saving=False, replay=replay, again=True)
            self._opaque.clear()

        return RecomputedBlock(run_again)

    def backward(self, ends: Sequence[Tensor], gradients: Sequence[Tensor], *, retain: bool = False) -> None:
        with torch.no_grad():
            self._cursor.start()
            torch.autograd.backward(ends, gradients, retain)
            self._cursor.finish()

    def differentiable(self, result: Tensor, done: Callable[[], None]) -> Tensor:
        """A result from which the user's own backward may start. That then ends by calling `done`."""

        def start() -> None:
            refuse_partial_backward()
            if self._backward_id != (running := current_backward_id()):
                self._backward_id = running
                self._cursor.start()
                after_backward(self._cursor.finish)
                after_backward(done)

        return apply(_Backward, result, start) if result.requires_grad else result


class _Collect(torch.autograd.Function):
    """Autograd runs later nodes first, so this backward comes just when a group's gradients are all there."""

    @staticmethod
    def forward(
        context: Any, anchor: Tensor, reduce: Callable[[tuple[Tensor, ...]], None], copies: list[Tensor]
    ) -> tuple[Tensor, ...]:
        context.reduce = reduce
        context.set_materialize_grads(False)
        return tuple(copy.detach() for copy in copies)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        context.reduce(gradients)
        return None, None, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, start: Callable[[], None]) -> Tensor:
        context.start = start
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.start()
        return gradient, None
