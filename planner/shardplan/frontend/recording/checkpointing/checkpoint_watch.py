"""Watches what the checkpointed functions on a tape read, from their forward to their backward.

torch recomputes them with the state that backward finds, while a graph differentiates what forward computed.
Where those differ, the backward is refused.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.distributed import local_shard
from shardplan.compat.tensors import version_of
from shardplan.errors import InputError
from shardplan.frontend.recording.checkpointing.second_run import Mark, moves_on, reachable, same_gradients
from shardplan.frontend.recording.handles import Handle
from shardplan.frontend.recording.opaque.eager import Obstacle, StoppedPass
from shardplan.frontend.recording.opaque.snapshot import MAX_DEPTH, Snapshot, same_values
from shardplan.frontend.tracebacks import model_line

if TYPE_CHECKING:
    from shardplan.frontend.recording.recorder import Recorder

SAMPLED_ELEMENTS = 4096


class _Call:
    """One call to checkpoint, made just after it has run."""

    def __init__(self, start: Mark) -> None:
        recorder = start.recorder
        self.run, self.steps, self.generator = start.run, start.steps(), start.generator
        self.mode, self.modules, self.line = recorder.mode(), list(recorder.modules), model_line()
        self._first, self._end, self._assigned = start.values, len(recorder.tape.steps), start.assigned
        self.reads: set[int] = set()
        """The storages from outside that its gradients depend on."""
        self.is_suspect = self.is_overwritten = False
        """Whether state that it can reach has changed, and whether one of its `reads` has."""

    def note_writes(
        self, recorder: "Recorder", trained: Sequence[int], last_writes: Mapping[int, int]
    ) -> None:
        """Notes whether forward later wrote to what this call reads. `last_writes` has each storage's last step."""
        tape, assigned = replace(recorder.tape, steps=self.steps), recorder.writes.assigned
        entries = (self.steps[place].entry for place in tape.needed(trained, sizes=False))
        read = {tape.storages[value] for entry in entries for value in entry.operands}
        self.reads = {storage for storage in read if storage < self._first or storage in tape.sources}
        sources = [source for source, value in assigned.items() if self._assigned.get(source) != value]
        later = {storage for storage, place in last_writes.items() if place >= self._end}
        later |= {self._assigned.get(source, source) for source in sources}
        self.is_overwritten = not later.isdisjoint(self.reads)
        self.is_suspect |= bool(sources or later & tape.sources.keys())


class CheckpointWatch:
    """A pass calls `add` for each checkpoint, `seal` when its tape ends, and `start` once the tape has been run."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        """The calls to checkpoint that a backward can reach."""
        self._starts: dict[_Call, Mark] = {}
        self._outline: Hashable = None
        self._samples: list[_Sample] = []

    def add(self, start: Mark) -> None:
        self._starts[_Call(start)] = start

    def seal(self, recorder: "Recorder") -> None:
        """Lets go of the calls' handles, and notes what the rest of the forward pass has changed."""
        if not (calls := list(self._starts)):
            return
        with recorder.paused():
            for call in calls:
                call.run = _with_twins(call.run, MAX_DEPTH)
                call.is_suspect = self._starts.pop(call).has_changed()
        tape = recorder.tape
        reached = set(tape.differentiated(recorder.alive()))
        last_writes = {tape.storages[v]: at for at, step in enumerate(tape.steps) for v in step.entry.writes}
        for call in calls:
            if trained := [value for step in call.steps for value in step.entry.results if value in reached]:
                call.note_writes(recorder, trained, last_writes)
                self.calls.append(call)

    @property
    def has_started(self) -> bool:
        return self._outline is not None

    def _state(self) -> Snapshot:
        return reachable(*(call.run for call in self.calls), contents=False)

    def start(self, recorder: "Recorder") -> None:
        if self.calls:
            state, sources = self._state(), recorder.tape.sources
            read = {value for call in self.calls for value in call.reads} & sources.keys()
            self._outline = state.outline()
            self._samples = [_Sample(sources[value].tensor, value) for value in read]
            self._samples += [_Sample(tensor, None) for tensor in state.tensors if not tensor.requires_grad]

    def suspects(self) -> list[_Call]:
        """Returns, in backward's order, the calls that may now compute something else."""
        changed = {sample.source for sample in self._samples if sample.has_changed()}
        has_changed = bool(changed) or (self.has_started and self._outline != self._state().outline())
        for call in self.calls:
            if call.is_overwritten or not changed.isdisjoint(call.reads):
                raise _refusal(call, "a tensor")
        return [call for call in reversed(self.calls) if has_changed or call.is_suspect]


def refuse_other_gradient(recorder: "Recorder", call: _Call) -> None:
    """Runs the call again on the tape, with the state as it is now, and leaves no trace of that."""
    now, recorder.modules = Mark(recorder, call.run), list(call.modules)
    try:
        with call.mode.casting(recorder.device.type):
            now.run_from(call.generator)
            is_same = not now.has_written() and same_gradients(recorder, call.steps, now.steps())
            is_same = is_same and not moves_on(now, call.generator, may_cache=False)
    except (Exception, StoppedPass) as error:  # the model's own code can raise anything
        raise _refusal(call, "the state") from error
    finally:
        now.rewind()
    if not is_same:
        raise _refusal(call, "the state")


def _refusal(call: _Call, what: str) -> InputError:
    return InputError(
        f"{Obstacle(call.modules[-1], 'checkpoints a function', call.line)}, and {what} that it reads has changed "
        "before backward, which recomputes it. Give the function such values as arguments, or change them later."
    )


class _Sample:
    """Elements of a tensor, or of this rank's shard. They also show a write through `.data`, which has no version."""

    def __init__(self, tensor: Tensor, source: int | None) -> None:
        self._tensor, self.source = tensor, source
        self._version, self._elements = self._take()

    def _take(self) -> tuple[int, Tensor]:
        local = local_shard(self._tensor).detach()
        if local.is_meta or local.is_nested or local.layout != torch.strided:
            return 0, torch.empty(0)
        stride = local.numel() // SAMPLED_ELEMENTS | 1
        version = version_of(self._tensor) if stride > 1 and not self._tensor.is_inference() else 0
        return version, local.reshape(-1)[::stride].clone()

    def has_changed(self) -> bool:
        version, elements = self._take()
        return version != self._version or not same_values(elements, self._elements)


def _with_twins(value: Any, depth: int) -> Any:
    """Returns the value or, if it holds handles, a copy with twins of them, which need never get values."""
    if type(value) is Handle:
        return value.twin()
    parts, build = _taken_apart(value) if depth else ([], list)
    copies = [_with_twins(part, depth - 1) for part in parts]
    return value if all(map(operator.is_, copies, parts)) else build(copies)


def _taken_apart(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a closure, a partial or a container holds, and how to make one that holds something else."""
    if type(value) is CellType and value != CellType():
        return [value.cell_contents], lambda new: CellType(*new)
    if type(value) is partial:
        return [value.func, value.args, value.keywords], lambda new: partial(new[0], *new[1], **new[2])
    if type(value) is FunctionType:
        return [value.__defaults__, value.__kwdefaults__, value.__closure__], partial(_function, value)
    leaves, structure = pytree.tree_flatten(value)
    return [] if structure.is_leaf() else leaves, structure.unflatten


def _function(function: FunctionType, parts: list[Any]) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, parts[0], parts[2])
    copy.__kwdefaults__ = parts[1]
    return copy
