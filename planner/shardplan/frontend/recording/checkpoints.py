"""`torch.utils.checkpoint` on a tape. The plan decides what is recomputed, so the function runs once.

torch runs it again in backward. Where that would show, as in a batch norm's statistics or a counter, the function
is taken off the tape, and the pass goes on eagerly under torch's own checkpoint.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from shardplan.frontend.recording.eager import Obstacle, StoppedPass
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.snapshot import Snapshot
from shardplan.frontend.recording.tape import Step
from shardplan.frontend.recording.templates import decode
from shardplan.frontend.tracing import model_line

_REASON = "checkpoints code that changes a buffer or Python's state, and backward must do so again"
_ITERATES = "checkpoints code that can reach an iterator, which backward would advance again"


def checkpointed(recorder: Recorder, run: Callable[[], Any], arguments: Any) -> Any:
    """`run` makes the call to checkpoint. Its `arguments` include the function."""
    if (
        recorder.eager is not None
        or recorder.in_checkpoint
        or not (recorder.trains and torch.is_grad_enabled())
    ):
        return run()
    start, recorder.in_checkpoint = _Mark(recorder, arguments), True
    try:
        if not start.can_rewind:
            raise StoppedPass(Obstacle(recorder.modules[-1], _ITERATES, model_line(), lasts=False))
        result = run()
        if not start.has_written() and not (start.has_changed() and _moves_on(start, run)):
            return result
        obstacle = Obstacle(recorder.modules[-1], _REASON, model_line(), lasts=False)
    except StoppedPass as stop:
        obstacle = stop.obstacle
    finally:
        recorder.in_checkpoint = False
    start.rewind()
    with recorder.paused():
        recorder.go_eager(obstacle)
    return run()


def reentrant(recorder: Recorder, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """torch's reentrant checkpoint gives a gradient to the tensors that the function returns, and to no other."""
    trains = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    first = len(recorder.tape.metas)
    with torch.set_grad_enabled(trains and torch.is_grad_enabled()):
        result = function(*args)
    returned = set(map(id, result if isinstance(result, tuple) else [result]))
    with recorder.paused():
        for value, handle in recorder.alive().items():
            if value >= first and handle.requires_grad and id(handle) not in returned:
                recorder.detach(handle)
    return result


def _moves_on(start: "_Mark", run: Callable[[], Any]) -> bool:
    """Whether a second run leaves another state than the first. Keeping an activation or filling a cache does not."""
    middle = _Mark(start.recorder, start.arguments)
    try:
        run()
    except Exception:  # the model's own code can raise anything
        return True
    tape = start.recorder.tape
    read = {
        value for step in tape.steps[middle.steps :] for value in step.entry.operands
    } - tape.sources.keys()
    builds_on_first = any(start.values <= value < middle.values for value in read)
    moves_on = middle.has_written() or middle.has_other_values() or (builds_on_first and middle.has_changed())
    middle.rewind()
    return moves_on


class _Mark:
    """A point in a recorded pass, and the state that the function could reach there."""

    def __init__(self, recorder: Recorder, arguments: Any) -> None:
        self.recorder, self.arguments = recorder, arguments
        self._roots = arguments, modules._global_forward_pre_hooks, modules._global_forward_hooks
        self.steps, self.values = len(recorder.tape.steps), len(recorder.tape.metas)
        self._assigned, self._hooks = dict(recorder.writes.assigned), len(recorder.writes.hooks)
        with recorder.paused():
            self._state = Snapshot(*self._roots, contents=True, of_tensors=False)
            self._generator, self.can_rewind = torch.get_rng_state(), self._state.reversible
            # transformers collects a call's hidden states in a context variable.
            self._collected = Snapshot(*contextvars.copy_context().values(), contents=False)

    def has_written(self) -> bool:
        """To a tensor from before this point."""
        tape, steps = self.recorder.tape, self.recorder.tape.steps[self.steps :]
        written = (tape.storages[value] for step in steps for value in step.entry.writes)
        return (
            self.recorder.writes.assigned != self._assigned
            or any(storage < self.values or storage in tape.sources for storage in written)
            or any(map(self._updates_statistics, steps))
        )

    def _updates_statistics(self, step: Step) -> bool:
        entry = step.entry
        if step.opaque or self.recorder.writes.statistics.isdisjoint(entry.operands):
            return False
        args, kwargs = decode(entry.template, entry.operands, step.sizes, step.numbers, self.recorder.device)
        return bool(kwargs.get("training") or any(args[5:6]))  # as in `torch.batch_norm`

    def has_changed(self) -> bool:
        with self.recorder.paused():
            return self._state.changed()

    def has_other_values(self) -> bool:
        """Other numbers, lengths or states of generators, and not just other tensors in the same places."""
        with self.recorder.paused():
            now = Snapshot(*self._roots, contents=False)
            return now.fingerprint != self._state.fingerprint or self._state.contents_changed()

    def rewind(self) -> None:
        recorder = self.recorder
        with recorder.paused():
            self._state.restore()
            self._collected.restore()
            torch.set_rng_state(self._generator)
            recorder.draws.drew()
        del recorder.tape.steps[self.steps :], recorder.writes.hooks[self._hooks :]
        recorder.writes.assigned = self._assigned
        recorder.forget_handles(self.values)
