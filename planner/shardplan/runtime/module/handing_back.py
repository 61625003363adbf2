"""After a planned pass: gives the model's Python the values that it holds handles for, and makes its writes."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.frontend.export.tracing import loss_of
from shardplan.frontend.recording.forward_pass import Owed
from shardplan.frontend.recording.handles import Handle, become
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import Kind, Tape
from shardplan.runtime.executor.outputs import (
    Output,
    Result,
    as_whole,
    guard_of,
    mark_read_inside,
    whole_tensor,
)
from shardplan.runtime.parameters.sharded_parameter import like
from shardplan.runtime.parameters.shards import Shards

EAGER_BYTES = 16 << 20
"""So much of a call's outputs is gathered at once, the smallest first, so that one rank alone may read it."""


def after_pass(
    recorder: Recorder,
    owed: Owed,
    known: Mapping[int, Tensor],
    returned: Any,
    results: Sequence[Result],
    shards: Shards,
    copied: Set[int],
) -> list[Tensor]:
    """Gives the tensors that Python now holds."""
    alive, guard = recorder.alive(), guard_of([p for p in shards.parameters.values() if p.requires_grad])
    leaves = {leaf.value for leaf in pytree.tree_leaves(returned) if type(leaf) is Handle}
    found = dict(zip(owed.planned, results[1:], strict=True))
    if type(loss := loss_of(returned)) is Handle:
        found[loss.value] = results[0]
    state = {
        t.value for module in recorder.model.modules() for t in module._buffers.values() if type(t) is Handle
    }
    values, room, inner = dict(known), EAGER_BYTES, _read_inside(recorder.tape, found)
    ends = (v for v, result in found.items() if result.local.requires_grad and v in alive and v not in inner)
    before_backward = shards.backward_check(copied, ends)
    for value in sorted(found, key=lambda value: torch.Size(found[value].shape).numel()):
        result = found[value]
        if value not in alive:
            _write(recorder, owed, {value: result.gather()}, shards)  # one at a time, since each is whole
            continue
        room -= torch.Size(result.shape).numel() * result.local.itemsize
        is_output = value in leaves and torch.Size(result.shape).numel() != 1
        values[value] = tensor = whole_tensor(
            result, guard, lazy=is_output or (room < 0 and value not in state)
        )
        if room >= 0 and isinstance(tensor, Output):
            tensor.gathered()
        if value in leaves:
            as_whole(tensor)
        if tensor.grad_fn:
            # No pre-hook, so that the check of checkpointed functions, which names the line, comes first.
            tensor.grad_fn.register_hook(partial(before_backward, value, result.backward_reads))
            if value in inner:
                mark_read_inside(tensor)
    _write(recorder, owed, values, shards)
    _fill(recorder, alive, values, leaves, shards)
    return list(alive.values())


def _read_inside(tape: Tape, results: Iterable[int]) -> set[int]:
    """The values through which a gradient of these results may flow."""
    places = tape.needed([value for value in results if tape.metas[value].requires_grad], sizes=False)
    entries = (tape.steps[place].entry for place in places)
    return {value for entry in entries for value in entry.operands if value not in entry.results}


def after_step(
    recorder: Recorder,
    owed: Owed,
    known: Mapping[int, Tensor],
    returned: Any,
    loss: Tensor,
    kept: Sequence[Tensor],
    shards: Shards,
) -> None:
    values = {**known, **dict(zip(owed.planned, kept, strict=True))}
    values |= {returned.value: loss} if type(returned) is Handle else {}
    _write(recorder, owed, values, shards)
    _fill(
        recorder,
        recorder.alive(),
        {value: tensor.detach() for value, tensor in values.items()},
        set(),
        shards,
    )


def _fill(
    recorder: Recorder,
    alive: Mapping[int, Handle],
    values: Mapping[int, Tensor],
    leaves: set[int],
    shards: Shards,
) -> None:
    for value, handle in alive.items():
        tensor = values[value]
        if type(tensor) is Tensor and not tensor.requires_grad:
            tensor = tensor.detach()  # the handle takes this object over
        source = recorder.tape.sources.get(recorder.tape.storages[value])
        if source and source.kind is Kind.PARAMETER and type(tensor) is Tensor:
            shards.old_views.add(source.name, tensor.untyped_storage())
        become(handle, as_whole(tensor) if value in leaves else tensor)


@torch.no_grad()
def _write(recorder: Recorder, owed: Owed, values: Mapping[int, Tensor], shards: Shards) -> None:
    for target, value in owed.writes.items():
        if value in values:
            (kind, name, tensor), new = recorder.tape.sources[target], values[value].detach()
            if kind is Kind.PARAMETER:
                shards.write(name, new)
            elif target in recorder.writes.assigned:
                tensor.data = new.to(tensor.device, recorder.tape.metas[value].dtype, copy=True)
            else:
                tensor.copy_(like(tensor, new) if isinstance(tensor, DTensor) else new)
