"""Replays the last pass of a step tensor by tensor, to find the most memory that one device holds.

In a run of like groups, each changes what is alive by the same amount, so the peak is at one of the run's ends.
Its middle is therefore added in one go.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardplan.pricing.chunking import ChunkRoutes
from shardplan.pricing.outline import Gap, replay_at, wiring_of
from shardplan.pricing.routes import Route, Routes
from shardplan.resharding import LOCAL_KINDS, Step
from shardplan.step.autocast import CASTING_KERNELS, autocasts, has_buckets, widened

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer"
GATHERED, ACTIVATIONS, TRANSIENTS = "gathered_weights", "activations", "transients"
KINDS = (WEIGHTS, GRADIENTS, OPTIMIZER, GATHERED, ACTIVATIONS, TRANSIENTS)


@dataclass(frozen=True)
class Peak:
    breakdown: dict[str, int]
    """What is alive at the peak, by kind."""

    @property
    def nbytes(self) -> int:
        return sum(self.breakdown.values())


@dataclass(slots=True, eq=False)
class _Buffer:
    nbytes: int
    kind: str
    holders: int = 1
    parameter: int | None = None
    """Whose copy this is, if backward gathers it again instead of keeping it."""
    remade: "tuple[_Buffer, Route] | None" = None
    """What backward reshards to make this again, if it is not kept."""


@dataclass(frozen=True, slots=True)
class _Gather:
    copies: dict[int, _Buffer]
    outbox: _Buffer
    unpacking_bytes: int


@dataclass(frozen=True, slots=True)
class _Reduction:
    parameters: list[int]
    buffers: list[_Buffer]


class _Ledger:
    def __init__(self) -> None:
        self.live = dict.fromkeys(KINDS, 0)
        self.peak = dict(self.live)
        self._total = self._most = 0

    def repeat(self, before: dict[str, int], times: int) -> None:
        """What has changed since `before` happens so many times more."""
        for kind in KINDS:
            change = (self.live[kind] - before[kind]) * times
            self.live[kind] += change
            self._total += change

    def take_peak(self) -> dict[str, int]:
        """The fullest instant since this was last asked."""
        peak, self.peak, self._most = self.peak, dict(self.live), self._total
        return peak

    def new(self, nbytes: int, kind: str = TRANSIENTS) -> _Buffer:
        self.live[kind] += nbytes
        self._total += nbytes
        if self._total > self._most:
            self._most, self.peak = self._total, dict(self.live)
        return _Buffer(nbytes, kind)

    def hold(self, buffer: _Buffer, *, saved: bool = False) -> _Buffer:
        assert buffer.holders > 0, "a buffer that was freed cannot be held again"
        buffer.holders += 1
        if saved and buffer.kind == TRANSIENTS:
            self.live[TRANSIENTS] -= buffer.nbytes
            self.live[ACTIVATIONS] += buffer.nbytes
            buffer.kind = ACTIVATIONS
        return buffer

    def drop(self, *buffers: _Buffer) -> None:
        for buffer in buffers:
            buffer.holders -= 1
            if buffer.holders == 0:
                self.live[buffer.kind] -= buffer.nbytes
                self._total -= buffer.nbytes
                if buffer.remade:
                    self.drop(buffer.remade[0])

    def moved(self, buffer: _Buffer, steps: Sequence[Step]) -> _Buffer:
        """A new hold on the result of a path. The input stays."""
        current = self.hold(buffer)
        for step in steps:
            following = self.new(step.output_bytes)
            self.drop(self.new(step.temporary_bytes), current)
            current = following
        return current


Sample = tuple[str, int, dict[str, int]]
"""forward, backward or optimizer; the node (or -1); and what was alive at the fullest instant since the last."""


def peak_memory(routes: Routes, samples: list[Sample] | None = None) -> Peak:
    """Given a list of `samples`, it skips no group, and appends one after each operator."""
    assert routes.config.pipeline is None, "a pipeline's memory is found stage by stage"
    replay = _Replay(routes, samples, accumulated=routes.config.passes > 1)
    replay.forward()
    replay.backward()
    if samples is None:
        return Peak(replay.ledger.peak)
    replay.sample("optimizer", -1)
    return Peak(max((held for _, _, held in samples), key=lambda held: sum(held.values())))


@dataclass(frozen=True)
class ChunkMemory:
    """What is alive, by kind, in a chunk that has no other pass in flight."""

    resting: dict[str, int]
    forward: dict[str, int]
    """The fullest instant of a forward."""
    waiting: dict[str, int]
    """Between that and its backward."""
    backward: dict[str, int]


def chunk_memory(
    routes: ChunkRoutes, *, accumulated: bool, samples: list[Sample] | None = None
) -> ChunkMemory:
    """With `accumulated`, earlier passes have left their gradients."""
    replay = _Replay(routes, samples, accumulated=accumulated)
    ledger, resting = replay.ledger, dict(replay.ledger.live)
    resting[TRANSIENTS] -= sum(routes.cost(index).output_bytes for index in routes.chunk.received)
    replay.forward()
    forward, waiting = ledger.take_peak(), dict(ledger.live)
    replay.backward()
    return ChunkMemory(resting, forward, waiting, ledger.peak)


class _Replay:
    def __init__(self, routes: Routes, samples: list[Sample] | None, *, accumulated: bool) -> None:
        self.accumulated, self.in_pipeline = accumulated, isinstance(routes, ChunkRoutes)
        self.sent = routes.chunk.sent if isinstance(routes, ChunkRoutes) else range(0)
        self.routes, self.analysis, self.config = routes, routes.analysis, routes.config
        self.groups, self.group_parameters = routes.structure.groups, routes.structure.group_parameters
        self.samples, self.gaps = samples, routes.outline.gaps if samples is None else []
        skipped = {number for gap in self.gaps for number in gap.groups}
        self.order = [number for number in range(len(self.groups)) if number not in skipped]
        self.ledger = ledger = _Ledger()
        self.values: dict[int, _Buffer] = {}
        self.gradients: dict[int, _Buffer] = {}
        self.saved: dict[int, list[_Buffer]] = {}
        self.block_inputs: dict[range, dict[int, _Buffer]] = {}
        self.spared: dict[int, tuple[_Buffer, _Buffer]] = {}
        self.accumulators: dict[int, _Buffer] = {}
        self.remade: dict[_Buffer, _Buffer] = {}
        self.kept: dict[int, _Buffer] = {}
        self.copies: dict[int, _Buffer] = {}
        prices, workload = routes.prices, routes.config.workload
        wiring = wiring_of(workload)
        self.autocasts, buckets = autocasts(self.config), has_buckets(self.config)
        self.wide = widened(workload) if self.autocasts else frozenset()
        self.finished: dict[tuple[int, int], set[int]] = workload.memo("finished values")
        for decision, count in wiring.parameter_decisions.items():
            index = routes.structure.decisions[decision]
            elements = prices.elements(index, routes.sharding.storage(index).layout)
            ledger.new(count * elements * workload.master_itemsize(index), WEIGHTS)
            ledger.new(count * int(elements * workload.state_itemsize(index)), OPTIMIZER)
            if buckets and self.analysis.facts[index].needs_gradient:
                ledger.new(count * elements * workload.master_itemsize(index), GRADIENTS)
        for index in wiring.other_sources:
            kind = TRANSIENTS if self.analysis.nodes[index].op == "input" else WEIGHTS
            self.values[index] = ledger.hold(ledger.new(routes.cost(index).output_bytes, kind))
        for number in self.order:
            self._carry_over(number, 1)
        for gap in self.gaps:
            for number in gap.groups[: gap.period]:
                self._carry_over(number, len(gap.groups) // gap.period)

    def _carry_over(self, number: int, copies: int) -> None:
        """What the earlier passes have left."""
        for index in self.group_parameters[number]:
            move = self.routes.movement(index)
            if self.accumulated or move.in_place:
                self.accumulators[index] = self.ledger.new(copies * move.accumulator_bytes, GRADIENTS)
            if move.zero < 3 and (index in self.accumulators or self.in_pipeline):
                self.kept[index] = self.ledger.new(copies * move.copy_bytes, GATHERED)

    def sample(self, phase: str, index: int) -> None:
        if self.samples is not None:
            self.samples.append((phase, index, self.ledger.take_peak()))

    def forward(self) -> None:
        measured = {gap.groups.start - gap.period for gap in self.gaps}
        gaps = {gap.groups.start - 1: gap for gap in self.gaps}
        arriving, before = self._start_gather(self.group_parameters[0]), self.ledger.live
        for number, following in zip(self.order, [*self.order[1:], None], strict=True):
            before = dict(self.ledger.live) if number in measured else before
            self.values |= self._finish_gather(arriving)
            arriving = self._start_gather([] if following is None else self.group_parameters[following])
            for index in self.groups[number]:
                block = self.config.recomputed.get(index)
                if block is not None and index == block.start:
                    self.block_inputs[block] = {
                        source: self._keep(self.values[source]) for source in self._sources(block)
                    }
                self._run(index, self.values, saving=block is None, end=len(self.analysis.nodes))
                self.sample("forward", index)
            if gap := gaps.get(number):
                self._cross(gap, before, self.values, number, gap.groups[-1])

    def backward(self) -> None:
        routes, ledger = self.routes, self.ledger
        measured = {gap.groups[-1] + gap.period for gap in self.gaps}
        gaps = {gap.groups.stop: gap for gap in self.gaps}
        wanted, order = routes.needed_in_backward, self.order[::-1]
        if self.autocasts:  # forward's copies were saved
            wanted = [[] for _ in wanted]
        if not self.sent:
            self.gradients[self.analysis.index[self.analysis.graph.loss]] = ledger.new(0)
        for index in self.sent:
            if self.analysis.facts[index].needs_gradient:
                self.gradients[index] = ledger.hold(ledger.new(routes.cost(index).output_bytes))
        arriving, before = self._start_gather(wanted[-1]), ledger.live
        reducing = _Reduction([], [])
        for number, following in zip(order, [*order[1:], None], strict=True):
            before = dict(ledger.live) if number in measured else before
            self.copies |= self._finish_gather(arriving)
            arriving = self._start_gather([] if following is None else wanted[following])
            for index in reversed(self.groups[number]):
                if block := replay_at(self.config, index):
                    self._run_again(block)
                self._differentiate(index)
                self.sample("backward", index)
            parameters = self.group_parameters[number]
            ledger.drop(*(self.copies.pop(index) for index in parameters if index in self.copies))
            if any(index in self.gradients for index in parameters):
                self._finish_reduction(reducing)
                reducing = self._start_reduction(parameters)
            if gap := gaps.get(number):
                self._cross(gap, before, self.gradients, gap.groups[-1], gap.groups.start - 1)
        self._finish_reduction(reducing)
        self.sample("backward", -1)

    def _cross(
        self, gap: Gap, before: dict[str, int], tensors: dict[int, _Buffer], old: int, new: int
    ) -> None:
        """The gap repeats what the last period did, and the tensors of one group stand for those of another."""
        self.ledger.repeat(before, len(gap.groups) // gap.period)
        shift = self.groups[new].start - self.groups[old].start
        tensors.update({index + shift: tensors.pop(index) for index in self.groups[old] if index in tensors})

    def _sources(self, block: range) -> list[int]:
        replayed = [index for index in block if index in self.config.replayed]
        return sorted(
            {
                route.source
                for index in replayed
                for route in self.routes.into(index)
                if route.source not in block
            }
        )

    def _start_gather(self, parameters: Iterable[int]) -> _Gather:
        """A bucket's shards are converted and packed, and arrive in one buffer."""
        ledger, copies, packed = self.ledger, {}, []
        for index in parameters:
            move = self.routes.movement(index)
            if index in self.kept:
                copies[index] = ledger.hold(self.kept[index])
                continue
            copies[index] = ledger.new(move.copy_bytes, GATHERED)
            if move.zero == 3:
                copies[index].parameter = None if self.autocasts else index
            else:
                self.kept[index] = ledger.hold(copies[index])
            packed += [move] * any(step.kind not in LOCAL_KINDS for step in move.gather)
        unpacking = sum(
            move.copy_bytes
            for move in packed
            if len(packed) > 1 or any(s.temporary_bytes for s in move.gather)
        )
        return _Gather(copies, ledger.new(sum(move.shard_bytes for move in packed)), unpacking)

    def _finish_gather(self, gather: _Gather) -> dict[int, _Buffer]:
        self.ledger.drop(self.ledger.new(gather.unpacking_bytes), gather.outbox)
        return gather.copies

    def _start_reduction(self, parameters: list[int]) -> _Reduction:
        """Gradients are converted, packed into a bucket and sent, while autograd still holds them."""
        ledger = self.ledger
        moves = {i: self.routes.movement(i) for i in parameters if i in self.gradients}
        paths = {i: move.each_pass + move.each_step * (not self.in_pipeline) for i, move in moves.items()}
        sent = {i: move for i, move in moves.items() if paths[i]}
        converted = {
            i: ledger.new(move.gradient_bytes * (move.converts or i not in sent)) for i, move in moves.items()
        }
        # One that stays where it arose is added to the earlier passes' sum before the bucket is packed.
        ledger.drop(
            *(converted.pop(i) for i, move in moves.items() if i in self.accumulators and not move.each_pass)
        )
        first = [paths[index][0] for index in sent]
        as_it_is = len(first) == 1 and first[0].kind != "all_reduce" and not first[0].temporary_bytes
        bucket = ledger.new(0 if as_it_is else sum(move.gradient_bytes for move in sent.values()))
        results = ledger.new(sum(step.output_bytes for step in first if step.kind != "all_reduce"))
        ledger.drop(*converted.values(), *(self.gradients.pop(index) for index in moves))
        ledger.drop(
            *(
                self.accumulators.pop(i)
                for i, move in sent.items()
                if i in self.accumulators and not move.each_pass
            )
        )
        self._finish_reduction(_Reduction([index for index in moves if index not in sent], []))
        return _Reduction(
            list(sent), [bucket, results, ledger.new(sum(m.gradient_bytes for m in sent.values()) * as_it_is)]
        )

    def _finish_reduction(self, reduction: _Reduction) -> None:
        self.ledger.drop(*reduction.buffers)
        for index in reduction.parameters:
            if index not in self.accumulators:
                move = self.routes.movement(index)
                nbytes = move.accumulator_bytes if self.in_pipeline else move.master_gradient_bytes
                self.accumulators[index] = self.ledger.new(nbytes, GRADIENTS)

    def _keep(self, buffer: _Buffer) -> _Buffer:
        """Holds what backward will need in order to have this buffer."""
        if buffer.parameter is None:
            self.ledger.hold(buffer.remade[0] if buffer.remade else buffer, saved=True)
        return buffer

    def _run(self, index: int, values: dict[int, _Buffer], *, saving: bool, end: int) -> None:
        """One operator forward. Values that no reader before `end` needs are freed."""
        ledger, facts, cost = self.ledger, self.analysis.facts[index], self.routes.cost(index)
        operands = {}
        for route in self.routes.into(index):
            operands[route.slot] = ledger.moved(values[route.source], route.forward)
            if route.regathered:
                operands[route.slot].remade = ledger.hold(values[route.source]), route
            elif route.source in self.wide and self.analysis.rows[index].kernel in CASTING_KERNELS:
                layout = self.routes.sharding.strategy(index).input(route.slot)
                prices, wide = self.routes.prices, operands[route.slot]
                operands[route.slot] = ledger.new(
                    prices.elements(route.source, layout) * prices.itemsize(route.source)
                )
                ledger.drop(wide)
        is_view = self.analysis.rows[index].kernel == "view"
        if index in self.spared:
            values[index], stash = self.spared.pop(index)
        else:
            values[index] = (
                ledger.hold(operands[0]) if is_view else ledger.new(cost.output_bytes * self._width(index))
            )
            stash = ledger.new(cost.stash_bytes)
            if cost.forward_workspace_bytes:
                ledger.drop(ledger.new(cost.forward_workspace_bytes))
            if index in self.config.replays.spared:
                result = self._keep(values[index]) if index in self.config.replays.held else ledger.new(0)
                if cost.forward_collectives and self.analysis.rows[index].kernel == "attention":
                    ledger.drop(stash)  # it also keeps its swapped queries, which no replay makes
                    stash = ledger.new(cost.stash_bytes + operands[0].nbytes)
                self.spared[index] = result, self._keep(stash)
        if saving and facts.needs_gradient:
            kept = [*(operands[slot] for slot in facts.saved), *[values[index]] * facts.saves_output, stash]
            self.saved[index] = [self._keep(buffer) for buffer in kept]
        ledger.drop(stash, *operands.values())
        for source in self._finished(index, end):
            ledger.drop(values.pop(source))

    def _width(self, index: int) -> int:
        """A value's bytes, or its gradient's, as a multiple of those in the graph."""
        return 2 if index in self.wide else 1

    def _finished(self, index: int, end: int) -> set[int]:
        if (index, end) not in self.finished:
            readers = self.analysis.readers
            self.finished[index, end] = {
                source
                for source in (index, *(route.source for route in self.routes.into(index)))
                if source not in self.sent
                and not any(index < reader < end for reader, _ in reversed(readers[source]))
            }
        return self.finished[index, end]

    def _run_again(self, block: range) -> None:
        replayed = [index for index in block if index in self.config.replayed]
        values = {
            source: self.ledger.hold(self._restored(buffer))
            for source, buffer in self.block_inputs[block].items()
        }
        for index in replayed:
            self._run(index, values, saving=True, end=replayed[-1] + 1)
        self._release(self.block_inputs.pop(block).values())

    def _restored(self, buffer: _Buffer) -> _Buffer:
        if buffer.parameter is not None:
            return self.copies[buffer.parameter]
        if buffer.remade and buffer not in self.remade:
            self.remade[buffer] = self.ledger.moved(buffer.remade[0], buffer.remade[1].forward)
        return self.remade.get(buffer, buffer)

    def _release(self, kept: Iterable[_Buffer]) -> None:
        self.ledger.drop(
            *(buffer.remade[0] if buffer.remade else buffer for buffer in kept if buffer.parameter is None)
        )

    def _differentiate(self, index: int) -> None:
        ledger, cost = self.ledger, self.routes.cost(index)
        kept = self.saved.pop(index, [])
        gradient = self.gradients.pop(index, None)
        if gradient is None:
            self._release(kept)
            return
        for buffer in kept:
            self._restored(buffer)
        workspace = ledger.new(cost.workspace_bytes)
        flowing = [
            (route, made)
            for route in self.routes.into(index)
            if (made := cost.gradient_bytes[route.slot]) is not None
        ]
        results = [
            ledger.new(made * self._width(route.source)) if made else ledger.hold(gradient)
            for route, made in flowing
        ]
        ledger.drop(workspace, gradient)
        self._release(kept)
        for (route, _), result in zip(flowing, results, strict=True):
            for buffer in [buffer for buffer in self.remade if buffer.remade and buffer.remade[1] is route]:
                ledger.drop(self.remade.pop(buffer))
            arrived = ledger.moved(result, route.backward)
            ledger.drop(result)
            self._add_gradient(route.source, arrived)

    def _add_gradient(self, index: int, arrived: _Buffer) -> None:
        """Autograd adds in place when nothing else holds the earlier gradient."""
        if index in self.accumulators and self.routes.movement(index).in_place:
            self.ledger.drop(arrived)
        elif index not in self.gradients:
            self.gradients[index] = arrived
        elif self.gradients[index].holders == 1:
            self.ledger.drop(arrived)
        else:
            earlier, self.gradients[index] = self.gradients[index], self.ledger.new(arrived.nbytes)
            self.ledger.drop(earlier, arrived)
