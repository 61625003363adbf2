"""Runs a checkpointed function again on the tape, as torch would in backward, to see whether that would show."""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardplan.compat.modules import forward_hooks, forward_pre_hooks
from shardplan.frontend.recording.call_templates import decode
from shardplan.frontend.recording.opaque.snapshot import Snapshot
from shardplan.frontend.recording.tape import PLAN, WEIGHTS, TapeStep

if TYPE_CHECKING:
    from shardplan.frontend.recording.recorder import Recorder


def reachable(*functions: Callable[[], Any], contents: bool) -> Snapshot:
    """The state that these can reach, also through the hooks of all modules."""
    hooks = forward_pre_hooks(None), forward_hooks(None)
    return Snapshot(*functions, *hooks, contents=contents, of_tensors=False)


class Mark:
    """A point in a recorded pass, and the state that `run` could reach there."""

    def __init__(self, recorder: "Recorder", run: Callable[[], Any]) -> None:
        self.recorder, self.run = recorder, run
        self.place, self.values = len(recorder.tape.steps), len(recorder.tape.metas)
        self.assigned, self._hooks = dict(recorder.writes.assigned), len(recorder.writes.hooks)
        with recorder.paused():
            self._state = reachable(run, contents=True)
            self.generator, self.can_rewind = torch.get_rng_state(), self._state.reversible
            # transformers collects a call's hidden states in a context variable.
            self._collected = Snapshot(*contextvars.copy_context().values(), contents=False)

    def steps(self) -> list[TapeStep]:
        """Returns the steps that were recorded since this point."""
        return self.recorder.tape.steps[self.place :]

    def run_from(self, generator: torch.Tensor) -> None:
        """Runs the function again from this state of the generator, as torch's recompute does."""
        with self.recorder.paused():
            torch.set_rng_state(generator)
            self.recorder.draws.drew()
        self.run()

    def has_written(self) -> bool:
        """Whether a step since this point has written to a tensor from before it."""
        tape, steps = self.recorder.tape, self.steps()
        written = (tape.storages[value] for step in steps for value in step.entry.writes)
        return (
            self.recorder.writes.assigned != self.assigned
            or any(storage < self.values or storage in tape.sources for storage in written)
            or any(map(self._updates_statistics, steps))
        )

    def _updates_statistics(self, step: TapeStep) -> bool:
        entry = step.entry
        if step.opaque or self.recorder.writes.statistics.isdisjoint(entry.operands):
            return False
        args, kwargs = decode(entry.template, entry.operands, step.sizes, step.numbers, self.recorder.device)
        return bool(kwargs.get("training") or any(args[5:6]))  # as in `torch.batch_norm`

    def has_changed(self) -> bool:
        """Whether anything in the state is another object."""
        with self.recorder.paused():
            return self._state.changed()

    def has_other_values(self) -> bool:
        """Whether the state has other numbers, lengths or generator states, and not just other tensors."""
        with self.recorder.paused():
            now = reachable(self.run, contents=False)
            return now.fingerprint != self._state.fingerprint or self._state.contents_changed()

    def rewind(self) -> None:
        recorder = self.recorder
        with recorder.paused():
            self._state.restore()
            self._collected.restore()
            torch.set_rng_state(self.generator)
            recorder.draws.drew()
        del recorder.tape.steps[self.place :], recorder.writes.hooks[self._hooks :]
        recorder.writes.assigned = self.assigned
        recorder.forget_handles(self.values)


def moves_on(start: Mark, generator: torch.Tensor, *, may_cache: bool) -> bool:
    """Whether the run since `start` has left state that makes one more run differ, in its operators or its effects.

    Keeping an activation does not. Nor does filling a cache, if that is constant or the run `may_cache`.
    """
    recorder, first = start.recorder, start.steps()
    if not start.has_changed():
        return False
    middle, tape = Mark(recorder, start.run), recorder.tape
    try:
        middle.run_from(generator)
    except Exception:  # the model's own code can raise anything
        return True
    read = {value for step in middle.steps() for value in step.entry.operands} - tape.sources.keys()
    cached = [value for value in read if start.values <= value < middle.values]
    differs = (
        middle.has_written()
        or middle.has_other_values()  # a counter, or a list that grows
        or (bool(cached) and middle.has_changed())  # a running sum
        or (bool(tape.depends_of(cached)) and not may_cache)  # an activation that the next pass would find
        or not same_gradients(recorder, first, middle.steps())  # a flag for the first call
    )
    middle.rewind()
    return differs


def same_gradients(recorder: "Recorder", first: Sequence[TapeStep], second: Sequence[TapeStep]) -> bool:
    """Whether two runs give autograd the same operators on the same operands."""
    numberings = (_ValueNumbering(recorder, by_contents) for by_contents in (False, True))
    with recorder.paused():
        return any(numbering.of(first) == numbering.of(second) for numbering in numberings)


class _ValueNumbering:
    """Gives equal expressions one number. `by_contents`, it also does so for equal values that need no plan."""

    def __init__(self, recorder: "Recorder", by_contents: bool) -> None:
        self._recorder, self._tape, self._by_contents = recorder, recorder.tape, by_contents
        self._numbers: dict[Hashable, int] = {}
        self._made: dict[int, tuple[int, int]] = {}
        self._last_write: dict[int, int] = {}

    def of(self, steps: Sequence[TapeStep]) -> list[int]:
        """The numbers of the differentiable steps."""
        tape, found = self._tape, []
        for step in steps:
            entry = step.entry
            if self._by_contents and not tape.depends_of((*entry.results, *entry.writes)) & (PLAN | WEIGHTS):
                continue
            operands = [f"%{self._number(self._operand(value))}" for value in entry.operands]
            call = (
                (step.opaque.state.fingerprint, operands, step.opaque.sizes)
                if step.opaque
                else decode(entry.template, operands, step.sizes, step.numbers, self._recorder.device)
            )
            number = self._number((entry.function, entry.mode, repr(call)))
            made = (value for value in entry.results if value not in entry.operands)
            self._made |= {value: (number, slot) for slot, value in enumerate(made)}
            self._last_write |= {tape.storages[value]: number for value in entry.writes}
            if any(tape.metas[value].requires_grad for value in (*entry.results, *entry.writes)):
                found.append(number)
        return found

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _operand(self, value: int) -> Hashable:
        if self._by_contents and not self._tape.depends_of([value]) & (PLAN | WEIGHTS):
            (tensor,) = self._recorder.evaluate([value])
            contents = tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            return tensor.shape, tensor.dtype, hash(contents.numpy().tobytes())
        return self._made.get(value, value), self._last_write.get(self._tape.storages[value])
