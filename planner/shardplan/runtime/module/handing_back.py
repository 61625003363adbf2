"""After a call's graph has run: gives the model's Python the values of its handles, and makes its writes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat import pytree
from shardplan.compat.modules import buffer_table
from shardplan.frontend.export.tracing import loss_of
from shardplan.frontend.recording.forward_pass import Owed
from shardplan.frontend.recording.handles import Handle, become
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import Kind, Tape
from shardplan.frontend.recording.towers.slotted_tape import SlottedTape
from shardplan.graph.analysis.structure import layer_of
from shardplan.runtime.executor.outputs import (
    LocalOutput,
    Output,
    as_whole,
    guard_of,
    mark_read_inside,
    whole_tensor,
)
from shardplan.runtime.module.tower_outputs import tower_outputs
from shardplan.runtime.parameters.sharded_parameter import like
from shardplan.runtime.parameters.shards import Shards
from shardplan.runtime.parameters.stale_weights import WeightWatch

EAGER_BYTES = 16 << 20
"""So much of a call's outputs is gathered at once, the smallest first, so that one rank alone may read it."""


class HandBack:
    """One recorded call, from before its graph runs until its Python has the results."""

    def __init__(
        self,
        recorder: Recorder,
        owed: Owed,
        returned: Any,
        shards: Shards,
        *,
        is_step: bool,
        slotted: SlottedTape | None,
    ) -> None:
        self.recorder, self.returned, self._owed, self._shards = recorder, returned, owed, shards
        self._slotted, self._planned = slotted, slotted.direct if slotted else owed.planned
        self.copied = _sources_to_copy(recorder, owed, is_step=is_step)
        """The graph must run on copies of these, by `id`."""
        self._values = dict(zip(owed.known, recorder.evaluate(owed.known), strict=True))

    def after_forward(self, results: Sequence[LocalOutput]) -> list[Tensor]:
        """Hands back the graph's results, tied to autograd. Returns the tensors that Python now holds."""
        recorder, shards, values = self.recorder, self._shards, dict(self._values)
        alive, guard = recorder.alive(), guard_of([p for p in shards.parameters.values() if p.requires_grad])
        leaves = {leaf.value for leaf in pytree.tree_leaves(self.returned) if type(leaf) is Handle}
        found = dict(zip(self._planned, results[1:], strict=False))
        if type(loss := loss_of(self.returned)) is Handle:
            found[loss.value] = results[0]
        buffers = (tensor for module in recorder.model.modules() for tensor in buffer_table(module).values())
        state = {buffer.value for buffer in buffers if type(buffer) is Handle}
        budget, inner = EAGER_BYTES, _read_inside(recorder.tape, found)
        ends = (v for v in found if found[v].local.requires_grad and v in alive and v not in inner)
        # The graph ran on its own values of the copied parameters, so those may change.
        watch = WeightWatch({n: p for n, p in shards.parameters.items() if id(p) not in self.copied}, ends)

        def before_backward(output: int, reads: Callable[[], Set[str]], *gradients: Any) -> None:
            watch.check(output, reads)
            shards.hooks.until_backward_ends()

        for value, result in sorted(found.items(), key=lambda item: math.prod(item[1].shape)):
            if value not in alive:
                self._write({value: result.gather()})  # one at a time, since each is whole
                continue
            elements = math.prod(result.shape)
            budget -= elements * result.local.itemsize
            is_lazy = (value in leaves and elements != 1) or (budget < 0 and value not in state)
            values[value] = tensor = whole_tensor(result, guard, lazy=is_lazy)
            if budget >= 0 and isinstance(tensor, Output):
                tensor.gathered()
            if value in leaves:
                as_whole(tensor)
            if tensor.grad_fn:
                # No pre-hook, so that the check of checkpointed functions, which names the line, comes first.
                tensor.grad_fn.register_hook(partial(before_backward, value, result.backward_reads))
                if value in inner:
                    mark_read_inside(tensor)
        if slotted := self._slotted:
            bases = {}
            for value, result in zip(slotted.bases, results[1 + len(self._planned) :], strict=True):
                budget -= math.prod(result.shape) * result.local.itemsize
                bases[value] = tensor = whole_tensor(result, guard, lazy=budget < 0)
                if tensor.grad_fn:
                    tensor.grad_fn.register_hook(partial(before_backward, value, result.backward_reads))
            for value, tensor in tower_outputs(recorder, slotted, bases, sorted(slotted.moved)).items():
                values[value] = tensor
                if tensor.grad_fn and value in inner:
                    mark_read_inside(tensor)
        self._write(values)
        self._fill(alive, values, leaves)
        return list(alive.values())

    def after_step(self, loss: Tensor, kept: Sequence[Tensor]) -> None:
        """Hands back the results of a step, whose backward has run."""
        values = self._values | dict(zip(self._owed.planned, kept, strict=True))
        values |= {self.returned.value: loss} if type(self.returned) is Handle else {}
        self._write(values)
        self._fill(self.recorder.alive(), {value: tensor.detach() for value, tensor in values.items()}, set())

    def _fill(self, alive: Mapping[int, Handle], values: Mapping[int, Tensor], leaves: set[int]) -> None:
        tape = self.recorder.tape
        for value, handle in alive.items():
            tensor = values[value]
            if type(tensor) is Tensor and not tensor.requires_grad:
                tensor = tensor.detach()  # the handle takes this object over
            source = tape.sources.get(tape.storages[value])
            if source and source.kind is Kind.PARAMETER and type(tensor) is Tensor:
                self._shards.old_views.add(source.name, tensor.untyped_storage())
            become(handle, as_whole(tensor) if value in leaves else tensor)

    @torch.no_grad()
    def _write(self, values: Mapping[int, Tensor]) -> None:
        tape = self.recorder.tape
        for target, value in self._owed.writes.items():
            if value in values:
                (kind, name, tensor), new = tape.sources[target], values[value].detach()
                if kind is Kind.PARAMETER:
                    self._shards.write(name, new)
                elif target in self.recorder.writes.assigned:
                    tensor.data = new.to(tensor.device, tape.metas[value].dtype, copy=True)
                else:
                    tensor.copy_(like(tensor, new) if isinstance(tensor, DTensor) else new)


def _read_inside(tape: Tape, results: Iterable[int]) -> set[int]:
    """Returns the values through which a gradient of these results may flow."""
    places = tape.needed([value for value in results if tape.metas[value].requires_grad], sizes=False)
    entries = (tape.steps[place].entry for place in places)
    return {value for entry in entries for value in entry.operands if value not in entry.results}


def _sources_to_copy(recorder: Recorder, owed: Owed, *, is_step: bool) -> set[int]:
    """Returns the `id`s of the tensors that forward writes, or that the loop or a hook may write before backward.

    They may where autograd would not have saved them. The graph may still read them then, since it
    recomputes layers and leaves out copies.
    """
    tape, writes = recorder.tape, recorder.writes
    values = set(owed.writes)
    has_effects = any(step.opaque and step.entry.template.backward_effects for step in tape.steps)
    if recorder.trains and (has_effects or not is_step):
        layers = {
            value: layer_of(source.name.rpartition(".")[0])
            for value, source in tape.sources.items()
            if source.kind is Kind.PARAMETER
        }
        trained = {layer for value, layer in layers.items() if layer and tape.metas[value].requires_grad}
        clones = (s.entry for s in tape.steps if getattr(s.entry.function, "__name__", "") == "clone")
        cloned = {tape.storages[value] for entry in clones for value in entry.operands}
        for value in tape.sources.keys() - writes.saved.keys() - writes.statistics:
            is_exposed = value not in layers or layers[value] in trained or value in cloned
            if is_exposed and not tape.metas[value].requires_grad:
                values.add(value)
    return {id(tape.sources[value].tensor) for value in values}
