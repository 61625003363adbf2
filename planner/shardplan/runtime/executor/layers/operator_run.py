"""Computes one operator at a time for a micro-batch, with the step's counts, numbers and random streams."""

from collections.abc import Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.graph.analysis.pooling import reads_batch_size
from shardplan.graph.ops.bag_op import is_sparse_lookup
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.pricing.routes import Route
from shardplan.resharding import Layout
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.edges import Reshard
from shardplan.runtime.executor.layers.piecewise import PiecewiseReshard
from shardplan.runtime.executor.layers.weight_gradients import WeightGradients, as_linear
from shardplan.runtime.executor.local_chunk import LocalChunk, Totals
from shardplan.runtime.executor.state import State
from shardplan.runtime.ops.interpreter import torch_dtype
from shardplan.runtime.ops.local_code import local_code, plain
from shardplan.runtime.ops.local_opaque import run_opaque, stand_in
from shardplan.runtime.ops.local_operator import LocalOperator
from shardplan.runtime.ops.randomness import is_random, seeded

_NOTHING: AbstractContextManager[None] = nullcontext()


class OperatorRun:
    wanted: Set[int] = frozenset()
    """The nodes that the micro-batch returns."""

    def __init__(
        self,
        chunk: LocalChunk,
        model: State,
        totals: Totals,
        seed: tuple[int, ...],
        weights: WeightGradients,
        watched: bool,
    ) -> None:
        """If `watched`, an observer reads every value as soon as it is made."""
        self._chunk, self._model, self._totals, self._seed = chunk, model, totals, seed
        self._weights, self._watched = weights, watched
        self._pooling = None if totals.sizes is None else chunk.config.workload.pooling
        self._opaque: dict[tuple[str, int], list[Tensor]] = {}
        """The results of the calls that have several."""
        self._travelling: dict[int, PiecewiseReshard] = {}
        """By linear layer."""
        changed = {chunk.analysis.index.get(name) for name in model.numbers}
        self.direct = {i: v for i, v in chunk.direct.items() if i not in changed} if changed else chunk.direct
        """As the chunk's, less the operators that have other numbers in this call."""

    def forget(self) -> None:
        """At the end of a forward, or of a block's second run."""
        self._opaque.clear()

    def reshard(self, work: LocalOperator, route: Route, edge: Reshard, source: Tensor) -> Tensor:
        """Takes one of an operator's operands along its route."""
        move, beside = None, None
        if route.pieces and route.pieces.linear == route.source:
            move = self._travelling.pop(route.source).join
        elif route.pieces:
            move = partial(self._start_gather, PiecewiseReshard(edge, route.pieces), route.pieces.linear)
        if route.hidden_seconds:
            beside = partial(self._weights.run_pending, self._chunk.structure.group_of[work.index])
        return edge.cross(source, move, beside)

    def compute(self, work: LocalOperator, operands: list[Tensor | None]) -> Tensor:
        chunk, index = self._chunk, work.index
        run = self._in_pieces if index in chunk.piecewise else self._compute
        if is_sparse_lookup(work.node):
            return self._weights.sparse_lookup(work, operands, self._totals.micro_batches)
        if index in chunk.weights_apart and torch.is_grad_enabled():
            return self._weights.layer(work, partial(run, work, operands), operands)
        if index in chunk.piecewise and torch.is_grad_enabled():
            return as_linear(work, partial(run, work, operands), operands)
        return run(work, operands)

    def _start_gather(self, pieces: PiecewiseReshard, linear: int, local: Tensor) -> Tensor:
        gathered = pieces.start_gather(local)
        if self._watched:
            return pieces.join(local)
        self._travelling[linear] = pieces
        return gathered

    def _in_pieces(self, work: LocalOperator, operands: list[Any]) -> Tensor:
        given, (edge, pieces) = operands[0], self._chunk.piecewise[work.index]

        def multiply(piece: Tensor) -> Tensor:
            call = replace(work.call, shape=(*piece.shape[:-1], work.call.shape[-1]))
            return local_code(work.node)(replace(work, call=call), [piece, *operands[1:]], None)

        if edge.forward[0].kind != "all_gather":
            self._travelling[work.index] = reducing = PiecewiseReshard(edge, pieces)
            return reducing.multiply_and_start(
                given, multiply, fill=self._watched or work.index in self.wanted
            )
        if gathering := self._travelling.pop(work.index, None):
            return gathering.wait_and_multiply(given, multiply, work.call.shape[-1])
        return self._compute(work, operands)

    def _compute(self, work: LocalOperator, operands: list[Tensor | None]) -> Tensor:
        pooling, totals, index = self._pooling, self._totals, work.index
        if (kernel := self._chunk.bound.get(index)) and work.node.name not in self._model.numbers:
            return kernel(operands)
        place = self._chunk.whole[index]
        if pooling and index in pooling.totals:
            whole = Layout.replicated(len(work.whole.shape))
            return self._move(work, totals.values[place], whole, work.strategy.output)
        if totals.sizes and reads_batch_size(work.node):
            attrs = self._chunk.analysis.graph.call(work.node, totals.sizes).attrs
            work = replace(work, call=replace(work.call, attrs=attrs))
        if numbers := self._model.numbers.get(work.node.name):
            work = replace(work, call=replace(work.call, attrs={**work.call.attrs, **numbers}))
        with self._stream(work) if is_random(work.node) else _NOTHING:
            if work.node.op in (OPAQUE, OPAQUE_RESULT):
                value = self._run_opaque(work, operands)
            else:
                value = local_code(work.node)(work, operands, totals.values.get(place))
        if pooling and index in pooling.counts:
            counts, layout = totals.counts, work.strategy.output
            return counts.total(place, value, layout, partial(self._move, work)) if counts else value
        # The step's loss is the mean of its micro-batches', so that a term that no sample affects counts once.
        return value * totals.micro_batches if pooling and index in pooling.shares else value

    def _move(self, work: LocalOperator, local: Tensor, source: Layout, target: Layout) -> Tensor:
        steps = self._chunk.routes.prices.paths(work.index).steps(source, target)
        return run_steps(local, work.whole.shape, source, steps, work.groups)

    def _run_opaque(self, work: LocalOperator, operands: list[Any]) -> Tensor:
        analysis, attrs, calls = self._chunk.analysis, work.call.attrs, self._model.calls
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
        return seeded(work.device, *self._seed, self._chunk.whole[work.index], *shard)
