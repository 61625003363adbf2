"""Counts memory: one sweep over a stage's instructions, which allocate and free its buffers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

from shardplan.step.ir import Body, Buffer, Category, Compute, Instruction, Layer, Repeat, StartHostCopy
from shardplan.step.lower import StageProgram
from shardplan.step.schedules import Action, early_receives, filling_micro_batches
from shardplan.step.unblocking import unblocking_receives

KINDS = tuple(category.name.lower() for category in Category)

Bytes = list[int]
"""By Category."""
_NESTED = (Layer, Repeat)


@dataclass(frozen=True)
class Peak:
    breakdown: dict[str, int]
    """What is alive at the peak, by kind."""
    host_bytes: int = 0
    """The most that is in the host's memory at any time."""

    @property
    def nbytes(self) -> int:
        return sum(self.breakdown.values())


class MemoryProfile(NamedTuple):
    """What instructions add to the memory that was in use before them."""

    peak: Bytes
    change: Bytes
    peak_total: int
    change_total: int


class MemorySweep:
    """It goes through each Layer and each action's body once, however often they run."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Body, MemoryProfile]] = {}
        """By the body's `id`, which keeping the body keeps unique."""

    def peak(self, stage: StageProgram, micro_batches: int) -> Peak:
        action, before = self.fullest(stage, micro_batches)
        breakdown = dict(zip(KINDS, _plus(before, self.profile(stage.body(action)).peak), strict=True))
        return Peak(breakdown, _host_peak(stage, micro_batches))

    def fullest(
        self, stage: StageProgram, micro_batches: int, among: Iterable[str] | None = None
    ) -> tuple[Action, Bytes]:
        """The action in which a stage holds most, of any phase or of one `among` these, and what it holds before."""
        count = filling_micro_batches(stage.table, micro_batches, stage.stage)
        actions = stage.actions(count)
        bodies = [stage.body(action) for action in actions]
        total, most, place = 0, -1, 0
        ahead = list(_receive_buffers(stage, count))
        for number, body in enumerate(bodies):
            _, _, peak, change = self.profile(body)
            peak += sum(buffer.nbytes for buffer in ahead[number])
            if total + peak >= most and (among is None or actions[number].phase in among):
                most, place = total + peak, number
            total += change
        held = [0] * len(KINDS)
        for buffer in chain(ahead[place], *(chunk.resident for chunk in stage.chunks.values())):
            held[buffer.category] += buffer.nbytes
        for body_id, times in Counter(map(id, bodies[:place])).items():
            held = _plus(held, self._known[body_id][1].change, times)
        return actions[place], held

    def profile(self, body: Body) -> MemoryProfile:
        if id(body) not in self._known:
            self._known[id(body)] = body, self._sweep(body)
        return self._known[id(body)][1]

    def _sweep(self, body: Iterable[Instruction]) -> MemoryProfile:
        live, peak, total, most = [0] * len(KINDS), [0] * len(KINDS), 0, 0
        for instruction in body:
            if isinstance(instruction, _NESTED):
                inner = self.profile(instruction.body)
                times = instruction.count if isinstance(instruction, Repeat) else 1
                fullest = times - 1 if inner.change_total > 0 else 0  # the last iteration, or the first
                if (reached := total + fullest * inner.change_total + inner.peak_total) > most:
                    most, peak = reached, _plus(_plus(live, inner.change, fullest), inner.peak)
                live, total = _plus(live, inner.change, times), total + times * inner.change_total
                continue
            for buffer in instruction.writes:
                live[buffer.category] += buffer.nbytes
                total += buffer.nbytes
            if total > most:
                most, peak = total, live.copy()
            for buffer in instruction.frees:
                live[buffer.category] -= buffer.nbytes
                total -= buffer.nbytes
        return MemoryProfile(peak, live, most, total)

    def curve(self, body: Body, held: Bytes) -> Iterator[tuple[int, Bytes]]:
        """For an unfolded body: each operator, or -1 at the end, and the fullest instant since the one before."""
        since: Body = []
        flat = (each for outer in body for each in (outer.body if isinstance(outer, Layer) else [outer]))
        for instruction in flat:
            since.append(instruction)
            if type(instruction) is Compute and not instruction.is_recompute:
                profile, since = self._sweep(since), []
                yield instruction.node, _plus(held, profile.peak)
                held = _plus(held, profile.change)
        yield -1, _plus(held, self._sweep(since).peak)


def _receive_buffers(stage: StageProgram, micro_batches: int) -> Iterator[list[Buffer]]:
    """For each action, the buffers in which later ones have begun to receive."""
    early, begun = early_receives(stage.table, micro_batches), set[Action]()
    has_launcher = any(chunk.routes.config.workload.options.launcher for chunk in stage.chunks.values())
    unblocking = {} if has_launcher else unblocking_receives(stage.table, micro_batches)
    for action in stage.actions(micro_batches):
        begun.discard(action)
        begun.update(unblocking.get(action, ()))
        later = begun | {early[action]} if action in early else begun
        yield [buffer for each in later for buffer in stage.body(each)[0].writes]


def _host_peak(stage: StageProgram, micro_batches: int) -> int:
    """A forward only adds to the host's memory, and a backward only takes from it."""
    if not any(chunk.routes.outline.fates.offloaded for chunk in stage.chunks.values()):
        return 0
    actions = stage.actions(filling_micro_batches(stage.table, micro_batches, stage.stage))
    bodies = [stage.body(action) for action in actions]
    changes = {key: _host_change(body) for key, body in {id(body): body for body in bodies}.items()}
    return max(accumulate(changes[id(body)] for body in bodies))


def _host_change(body: Body) -> int:
    change = 0
    for each in body:
        if isinstance(each, Repeat):
            change += each.count * _host_change(each.body)
        elif isinstance(each, StartHostCopy):
            change += sum(buffer.nbytes for buffer in each.reads) - sum(
                buffer.nbytes for buffer in each.writes
            )
    return change


def _plus(first: Bytes, second: Bytes, times: int = 1) -> Bytes:
    return [own + times * other for own, other in zip(first, second, strict=True)]
