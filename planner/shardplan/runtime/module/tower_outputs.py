"""What a model returns of its towers, such as each image's features. They leave their slots only if they are read."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.compat.tensors import make_wrapper_subclass
from shardplan.frontend.recording.handles import Meta
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import Tape, run_step
from shardplan.frontend.recording.towers.slotted_tape import SlottedTape
from shardplan.runtime.comm.edges import apply
from shardplan.runtime.executor.outputs import Whole


class Rearranged(Whole):
    """Rows of other outputs, which are gathered when it is first used."""

    whole: Callable[[], Tensor]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(Rearranged, lambda each: each.whole(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def data_ptr(self) -> int:
        return self.whole().data_ptr()


class _Rearrange(torch.autograd.Function):
    """`move` only moves elements, so its gradient needs no values."""

    @staticmethod
    def forward(context: Any, move: Callable[..., Tensor], meta: Meta, *bases: Tensor) -> Tensor:
        context.move, context.likes = move, [(base.shape, base.dtype) for base in bases]
        apart = [base.detach() if type(base) is Tensor else base for base in bases]

        def whole() -> Tensor:
            with torch.no_grad():
                return move(*apart).detach().contiguous()

        made: Rearranged = make_wrapper_subclass(
            Rearranged, meta.shape, dtype=meta.dtype, device=bases[0].device
        )
        made.whole = cache(whole)
        return made

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bases = [gradient.new_zeros(shape, dtype=dtype, requires_grad=True) for shape, dtype in context.likes]
        with torch.enable_grad():
            return None, None, *torch.autograd.grad(context.move(*bases), bases, gradient, allow_unused=True)


def tower_outputs(
    recorder: Recorder, slotted: SlottedTape, bases: Mapping[int, Tensor], wanted: Sequence[int]
) -> dict[int, Tensor]:
    """Returns the wanted values, from the graph's outputs that they are moved from."""
    tape, steps = recorder.tape, [recorder.tape.steps[place] for place in slotted.moves]
    makers = {value: place for place, step in enumerate(steps) for value in step.entry.results}
    others = list({v for step in steps for v in step.entry.operands if v not in makers and v not in bases})
    known = [value for value in others if not tape.metas[value].dtype.is_floating_point]
    tables = dict(zip(known, recorder.evaluate(known), strict=True))
    # As in `x.type_as(y)`, only the shape and the type of the rest count.
    for value in set(others) - tables.keys():
        shape, _, dtype, _ = tape.metas[value]
        tables[value] = torch.zeros((), dtype=dtype, device=recorder.device).expand(shape)
    moves = Tape(steps, storages=tape.storages)
    layouts, device = slotted.bases, recorder.device

    def moved(value: int, places: list[int], used: list[int], *given: Tensor) -> Tensor:
        values = dict(tables)
        for base, tensor in zip(used, given, strict=True):
            values[base] = slots.unpacked(tensor) if (slots := layouts[base]) else tensor
        for step in map(steps.__getitem__, places):
            run_step(step.entry, values, step.sizes, step.numbers, device)
        return values[value]

    found = {}
    for value in wanted:
        places = moves.needed([value], sizes=False)
        read = {value, *(operand for place in places for operand in steps[place].entry.operands)}
        used = [base for base in bases if base in read]
        move = partial(moved, value, places, used)
        found[value] = apply(_Rearrange, move, tape.metas[value], *(bases[base] for base in used))
    return found
