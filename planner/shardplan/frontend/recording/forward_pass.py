"""Records one call of a model, and lists what its Python is still owed when it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.frontend.arguments import Arguments
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.recording.checkpointing.checkpoint_watch import refuse_other_gradient
from shardplan.frontend.recording.interception import intercepting
from shardplan.frontend.recording.opaque.eager import Obstacle
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import PLAN, WEIGHTS, Kind

_DOCUMENT_ENDS = {"cu_seq_lens_q", "cu_seq_lens_k"}
"""Their size changes with the number of documents, so as inputs they would need a new graph in most calls."""


def record(
    recorder: Recorder,
    model: nn.Module,
    call: Callable[..., Any],
    arguments: Arguments,
    opaque: Mapping[str, Obstacle],
) -> Any:
    """Records a model's call and returns its result, with handles for tensors unless the recorder has gone eager."""
    tensors = arguments.tensors
    if tensors.keys() & _DOCUMENT_ENDS and hugging_face_parts(model):
        tensors = {
            path: t for path, t in tensors.items() if path not in _DOCUMENT_ENDS or type(t) is not Tensor
        }
    args, kwargs = arguments.filled({path: recorder.input(path, t) for path, t in tensors.items()})
    with intercepting(recorder, model, opaque), recorder:
        if "" in opaque:
            recorder.go_eager(opaque[""])
        result = call(*args, **kwargs)
        recorder.checkpoints.seal(recorder)
        awaits_backward = recorder.trains and recorder.eager is None
        if awaits_backward and (module := recorder.writes.overwriter(recorder.alive())) is not None:
            recorder.go_eager(Obstacle(module, "changes a buffer or a weight that backward still reads"))
    recorder.writes.place_hooks()
    return result


def check_checkpoints(recorder: Recorder, opaque: Mapping[str, Obstacle]) -> None:
    """Raises, before backward, if torch would recompute a checkpointed function differently."""
    if suspects := recorder.checkpoints.suspects():
        with (
            torch.enable_grad(),
            torch.autocast(recorder.device.type, enabled=False),
            recorder.reopened(),
            intercepting(recorder, recorder.model, opaque),
            recorder,
        ):
            for call in suspects:
                refuse_other_gradient(recorder, call)


@dataclass(frozen=True)
class Owed:
    """The values that Python can still see: by a handle that it holds, or in a tensor that it wrote to."""

    planned: tuple[int, ...]
    """The values that the plan must compute."""
    known: tuple[int, ...]
    writes: dict[int, int]
    """For each source that changed, its new value."""

    @staticmethod
    def of(recorder: Recorder, but: int | None = None) -> "Owed":
        tape = recorder.tape
        writes = {value: value for value in tape.sources if value in tape.written} | recorder.writes.assigned
        values = sorted({*(value for value in recorder.alive() if value != but), *writes.values()})
        opaque_steps = ((place, step) for place, step in enumerate(tape.steps) if step.opaque)
        if modules := [place for place, step in opaque_steps if isinstance(step.opaque.owner, nn.Module)]:
            needed = set(tape.needed([*values, *([] if but is None else [but])], sizes=False))
            values += [tape.steps[p].entry.results[0] for p in modules if p not in needed]  # it may raise

        def is_planned(value: int) -> bool:
            source = tape.sources.get(value)
            if source and value not in writes and source.kind is not Kind.PARAMETER:
                return False
            return bool(tape.depends_of([value]) & (PLAN | WEIGHTS))

        return Owed(tuple(filter(is_planned, values)), tuple(v for v in values if not is_planned(v)), writes)
