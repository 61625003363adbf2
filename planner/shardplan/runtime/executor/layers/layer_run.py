"""Runs the forward of a micro-batch's Layers, and decides what autograd keeps of each operator."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from shardplan.compat.tensors import storage_id
from shardplan.pricing.remaking import is_computed_again, is_resharded_again
from shardplan.runtime.comm.edges import Reshard
from shardplan.runtime.executor.layers.backward_cursor import BackwardCursor
from shardplan.runtime.executor.layers.operator_run import OperatorRun
from shardplan.runtime.executor.layers.saved_tensor_hooks import (
    OwnSaving,
    RecomputedBlock,
    Remake,
    keep,
    remaking,
)
from shardplan.runtime.executor.local_chunk import LocalChunk
from shardplan.runtime.ops.local_operator import LocalOperator

Observer = Callable[[LocalOperator, Tensor], None]
Kept = list[Callable[[], Tensor] | None]
"""A way to have each of an operator's operands in backward."""
_NOTHING: AbstractContextManager[None] = nullcontext()


class LayerRun:
    def __init__(
        self, chunk: LocalChunk, operators: OperatorRun, cursor: BackwardCursor, observer: Observer | None
    ) -> None:
        self._chunk, self._operators, self._cursor, self._observer = chunk, operators, cursor, observer
        self._fates, self._host_copies = chunk.routes.outline.fates, cursor.host_copies
        self._remakes: dict[int, Remake] = {}
        """By node, for the values that autograd is not to keep on the device."""
        self._deferred: dict[int, list[Remake]] = {}
        """By deferred operator, the operands that its fused kernel is not to keep."""
        self._deferring: dict[int, Callable[[], Tensor]] = {}
        """By deferred operator, a way to have its placeholder again, for a kernel that runs again."""

    def gathered_again(self, index: int, copy: Tensor) -> None:
        """Autograd is not to keep this copy of a parameter."""
        self._remakes[index] = Remake(copy, partial(self._cursor.copy_of, index), once=False)

    def finish(self) -> None:
        self._host_copies.wait()
        self._remakes.clear()
        self._deferred.clear()
        self._deferring.clear()
        self._operators.forget()

    def run(self, group: int, values: dict[int, Tensor], wanted: set[int]) -> dict[int, Tensor]:
        """Each operator runs with the reshards of its operands, which autograd undoes in backward."""
        chunk, cursor, training = self._chunk, self._cursor, torch.is_grad_enabled()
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
            if self._observer and index not in chunk.edges and index not in chunk.deferred:
                self._observer(chunk.works[index], value)
            del value
        if last is not None:
            last.register_prehook(lambda gradients: cursor.reach(group))
        self._host_copies.wait()
        self._host_copies.send(group)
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
        analysis, index = self._chunk.analysis, work.index
        if (direct := self._operators.direct.get(index)) and self._remakes.keys().isdisjoint(direct[1]):
            value = values[index] = direct[0]([values[source] for source in direct[1]])
            for finished in work.finished:
                del values[finished]
            return value
        home = self._fates.offloaded.get(index) if not again and (saving or replay) else None
        operands: list[Tensor | None] = [None] * len(work.call.shapes)
        remakes: dict[int, Remake] = {}
        for route, edge in work.operands:
            source = values[route.source]
            operands[route.slot] = operand = (
                source if edge is None else self._operators.reshard(work, route, edge, source)
            )
            if not again and not route.forward and route.source in self._remakes:
                remakes[route.slot] = self._remakes[route.source]
            elif saving and edge and is_resharded_again(self._chunk.routes, index, route):
                kept = keep(source, [self._remakes[route.source]] if route.source in self._remakes else [])
                remakes[route.slot] = Remake(operand, partial(_moved, edge, kept), once=True)
            elif home is not None and route.forward and storage_id(operand) != storage_id(source):
                remakes[route.slot] = self._host_copies.add(operand, home)
        if again and work.node.kind == "batch_norm":  # its running statistics have had this batch
            operands[3:] = [None if statistic is None else statistic.clone() for statistic in operands[3:]]
        facts = analysis.facts[index]
        dropped = [remakes[slot] for slot in facts.saved if slot in remakes] if saving else []
        if saving and index in self._chunk.deferred:
            self._deferred[index] = dropped
        elif saving and index in self._chunk.fused:
            dropped += [remake for member in self._chunk.fused[index] for remake in self._deferred[member]]
        is_deferred = index in self._chunk.deferred
        if saving and is_deferred and self._fates.remade:
            self._deferring[index] = partial(
                _computed, self._operators, work, self._kept(work, operands, remakes)
            )
        is_remade = saving and not is_deferred and is_computed_again(self._chunk.routes, index)
        own = OwnSaving(dropped) if is_remade or (saving and home is not None) else None
        hooks = own.hooks() if own else remaking(dropped) if dropped else _NOTHING
        with hooks, _NOTHING if facts.needs_gradient else torch.no_grad():
            if replay is not None and index in self._chunk.config.replays.spared:
                value = values[index] = self._spare(work, operands, replay, again)
            else:
                value = values[index] = self._operators.compute(work, operands)
        if not facts.needs_gradient and value.requires_grad:
            value = values[index] = value.detach()
        if analysis.rows[index].kernel == "view":
            if 0 in remakes and (is_deferred or remakes[0].holds(value)):
                self._remakes[index] = remakes[0]
        elif is_remade:
            self._remakes[index] = self._computed_again(work, value, operands, remakes)
        elif home is not None and not is_deferred:
            self._offload_result(index, value, operands, remakes, home)
        if own:
            self._settle(own, index, [*operands, value], home)
        for finished in work.finished:
            del values[finished]
            self._remakes.pop(finished, None)
            self._deferring.pop(finished, None)
        return value

    def _kept(
        self, work: LocalOperator, operands: Sequence[Tensor | None], remakes: Mapping[int, Remake]
    ) -> Kept:
        kept: Kept = [None] * len(operands)
        for route, _ in work.operands:
            operand, own = operands[route.slot], [remakes[route.slot]] if route.slot in remakes else []
            assert operand is not None
            kept[route.slot] = self._deferring.get(route.source) or keep(operand, own)
        return kept

    def _computed_again(
        self,
        work: LocalOperator,
        value: Tensor,
        operands: Sequence[Tensor | None],
        remakes: Mapping[int, Remake],
    ) -> Remake:
        """It holds the operands only until it has run. A random operator draws from the same stream again."""
        kept = self._kept(work, operands, remakes)
        operators, shape, strides = self._operators, value.shape, value.stride()

        def make() -> Tensor:
            with torch.no_grad():
                made = _computed(operators, work, kept)
                kept.clear()
                # Saved views are taken by strides, which some kernels choose by what requires gradients.
                return (
                    made if made.stride() == strides else made.new_empty_strided(shape, strides).copy_(made)
                )

        return Remake(value, make, once=True)

    def _offload_result(
        self,
        index: int,
        value: Tensor,
        operands: Sequence[Tensor | None],
        remakes: Mapping[int, Remake],
        home: int,
    ) -> None:
        """A result that is an operand's own memory, as that of a conversion to the same type is, shares its fate."""
        if all(operand is None or storage_id(operand) != storage_id(value) for operand in operands):
            self._remakes[index] = self._host_copies.add(value, home)
        elif shared := [remake for remake in remakes.values() if remake.holds(value)]:
            self._remakes[index] = shared[0]

    def _settle(self, own: OwnSaving, index: int, known: Sequence[Tensor | None], home: int | None) -> None:
        """What an operator has saved beside its operands and its result is its stash."""
        analysis = self._chunk.analysis
        remakes = [self._remakes[index]] if index in self._remakes else []
        if not analysis.facts[index].saves_output:  # or else every rank makes it, even one that saved nothing
            remakes = [remake for remake in remakes if any(map(remake.holds, own.saved))]
        if home is not None and not analysis.rows[index].fusion:  # which also saves other operators' operands
            seen = {storage_id(tensor) for tensor in known if tensor is not None}
            stash = {
                storage_id(tensor): tensor
                for tensor in own.saved
                if tensor.device.type == self._chunk.device.type
            }
            remakes += (self._host_copies.add(stash[key], home) for key in stash if key not in seen)
        own.settle(remakes)

    def _spare(
        self, work: LocalOperator, operands: list[Tensor | None], replay: RecomputedBlock, again: bool
    ) -> Tensor:
        """Selective recompute: the first run's result serves the second, whose operands serve backward."""
        index, facts = work.index, self._chunk.analysis.facts[work.index]
        saved = {slot: operand for slot in facts.saved if (operand := operands[slot]) is not None}
        if again:
            replay.operands |= {(index, slot): operand.detach() for slot, operand in saved.items()}
            result = replay.results.pop(index, None)
            return torch.empty(0) if result is None else result.requires_grad_(facts.needs_gradient)
        with replay.sparing(index, saved):
            value = self._operators.compute(work, operands)
        if index in self._chunk.config.replays.held:
            replay.results[index] = value.detach()
        return value

    def _replay(self, indices: list[int], values: Mapping[int, Tensor]) -> RecomputedBlock:
        works = [self._chunk.works[index] for index in indices]
        sources = {route.source for work in works for route, _ in work.operands} - set(indices)
        inputs = {}
        for source in sorted(sources):
            remakes = [self._remakes[source]] if source in self._remakes else []
            inputs[source] = keep(values[source], remakes), values[source].requires_grad
        group = self._chunk.structure.group_of[indices[0]]

        def run_again(replay: RecomputedBlock) -> None:
            self._cursor.reach(group)
            local = {i: kept().detach().requires_grad_(trained) for i, (kept, trained) in inputs.items()}
            inputs.clear()
            for work in works:
                self._run(work, local, saving=False, replay=replay, again=True)
            self._operators.forget()

        return RecomputedBlock(run_again)


def _computed(operators: OperatorRun, work: LocalOperator, kept: Kept) -> Tensor:
    return operators.compute(work, [None if each is None else each() for each in kept])


def _moved(edge: Reshard, source: Callable[[], Tensor]) -> Tensor:
    return edge.move(source())
