"""`torch.utils.checkpoint` on a tape. The plan decides what is recomputed, so the function runs once.

torch runs it again in backward. Where that would show, as in a batch norm's statistics or a counter, the function
is taken off the tape, and the pass goes on eagerly under torch's own checkpoint.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardplan.compat.checkpointing import is_composable_checkpoint
from shardplan.compat.modules import forward_pre_hooks
from shardplan.frontend.recording.checkpointing.second_run import Mark, moves_on
from shardplan.frontend.recording.opaque.eager import StoppedPass

if TYPE_CHECKING:
    from shardplan.frontend.recording.recorder import Recorder

_PRE_HOOKED = "checkpoints a module after a pre-hook, which backward would apply to its own result"
_REASON = "checkpoints code that changes a buffer or Python's state, and backward must do so again"
_ITERATES = "checkpoints code that can reach an iterator, which backward would advance again"


def checkpointed(recorder: "Recorder", run: Callable[[], Any]) -> Any:
    """Records `run`, a call to checkpoint, or goes eager if running it twice would show."""
    trains = recorder.trains and torch.is_grad_enabled()
    if recorder.eager is not None or recorder.in_checkpoint or not trains:
        return run()
    start, recorder.in_checkpoint = Mark(recorder, run), True
    try:
        if not start.can_rewind:
            raise StoppedPass(recorder.obstacle(_ITERATES, lasts=False))
        result = run()
        if not start.has_written() and not moves_on(start, start.generator, may_cache=True):
            recorder.checkpoints.add(start)
            return result
        obstacle = recorder.obstacle(_REASON, lasts=False)
    except StoppedPass as stop:
        obstacle = stop.obstacle
    finally:
        recorder.in_checkpoint = False
    start.rewind()
    recorder.go_eager(obstacle)
    return run()


def is_checkpointed(module: nn.Module) -> bool:
    return any(map(is_composable_checkpoint, forward_pre_hooks(module).values()))


def checkpointed_module(recorder: "Recorder", module: nn.Module, run: Callable[[], Any]) -> Any:
    """Records `run`, a call of a module under the composable checkpoint, with the module's hooks."""
    first, *_ = *forward_pre_hooks(None).values(), *forward_pre_hooks(module).values()
    if recorder.eager is None and recorder.trains and not is_composable_checkpoint(first):
        recorder.go_eager(recorder.obstacle(_PRE_HOOKED, lasts=False))
    return checkpointed(recorder, run)


def reentrant(recorder: "Recorder", function: Callable[..., Any], args: Sequence[Any]) -> Any:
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
