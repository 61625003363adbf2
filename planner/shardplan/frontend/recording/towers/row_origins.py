"""Where each row of a tensor came from, if it was made only by moving rows about: by splits, joins, crops and masks.

The tape's steps are run again on the rows' numbers. So whatever a model's Python does to each image between its
tower and its text becomes one lookup.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan.frontend.recording.call_templates import decode
from shardplan.frontend.recording.inference import CPU
from shardplan.frontend.recording.tape import PLAN, WEIGHTS, Tape, tensors_in

_RESHAPE_NAMES = (
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous clone to type type_as"
)
_PICK_NAMES = "__getitem__ index_select split split_with_sizes chunk unbind narrow select permute transpose"
_RESHAPES = frozenset(_RESHAPE_NAMES.split())
_EXPANDS = frozenset({"expand", "expand_as"})
_JOINS = frozenset({"cat", "concat", "concatenate", "stack"})
_MOVES = _RESHAPES | _EXPANDS | _JOINS | frozenset(_PICK_NAMES.split())
_ENDS = 2
"""A row stands as two numbers, so that a step that cuts or mixes its columns shows."""


class NoSlotsError(Exception):
    """A tape has no form in which each sample has its own slots."""


class Origin(NamedTuple):
    root: int
    """The value that the rows were computed in."""
    rows: Tensor
    """For each row of the result, its number among the root's rows, or -1 if it is from another root."""


class RowOrigins:
    def __init__(self, tape: Tape, evaluate: Callable[[Sequence[int]], list[Tensor]]) -> None:
        self._tape, self._evaluate = tape, evaluate
        self.makers: dict[int, int] = {}
        """For each value, the place of the step that made it."""
        self._writes: dict[int, list[int]] = {}
        for place, step in enumerate(tape.steps):
            for value in step.entry.results:
                if value not in step.entry.operands:
                    self.makers.setdefault(value, place)
            for value in step.entry.writes:
                self._writes.setdefault(tape.storages[value], []).append(place)

    def name(self, place: int) -> str:
        return getattr(self._tape.steps[place].entry.function, "__name__", "")

    def is_written(self, value: int, start: int, end: float = math.inf) -> bool:
        """Whether a step between these places writes to the value's memory."""
        return any(start < place < end for place in self._writes.get(self._tape.storages[value], ()))

    def table(self, value: int, place: int) -> Tensor:
        """The values that the step at this place read of an operand that needs no plan."""
        if self._tape.depends_of([value]) & (PLAN | WEIGHTS) or self.is_written(value, place):
            raise NoSlotsError
        return self._evaluate([value])[0]

    def moved(self, value: int) -> Sequence[int]:
        """The operands whose elements the value holds, if its step only moves them, and otherwise none."""
        place = self.makers.get(value)
        if place is None or self.name(place) not in _MOVES or self.is_written(value, place):
            return ()
        entry, metas = self._tape.steps[place].entry, self._tape.metas
        moved = entry.operands if self.name(place) in _JOINS else entry.operands[:1]
        hides_gradient = not entry.mode.grad and any(metas[each].requires_grad for each in moved)
        is_float = all(metas[each].dtype.is_floating_point for each in (value, *moved))
        return moved if is_float and not hides_gradient else ()

    def of(self, value: int, reader: int, until: int | None = None) -> list[Origin]:
        """The origins of the value's rows, as the step at the place `reader` finds them. `until` counts as a root."""
        metas = self._tape.metas
        width, first_reads, places = metas[value].shape[-1], dict[int, int](), set[int]()
        reaches_rows: dict[int, bool] = {}

        def is_moved(each: int) -> bool:
            if each not in reaches_rows:
                moved = () if each == until else self.moved(each)
                is_whole = (is_moved(source) or metas[source].shape[-1:] == (width,) for source in moved)
                reaches_rows[each] = bool(moved) and all(is_whole)
            return reaches_rows[each]

        waiting = [(value, reader)]
        while waiting:
            each, place = waiting.pop()
            if not is_moved(each):
                first_reads[each] = min(place, first_reads.get(each, place))
            elif self.makers[each] not in places:
                places.add(self.makers[each])
                waiting += [(source, self.makers[each]) for source in self.moved(each)]
        if width <= _ENDS or any(self.is_written(root, place, reader) for root, place in first_reads.items()):
            raise NoSlotsError

        numbers, spans, start = dict[int, Tensor](), dict[int, range](), 0
        for root in sorted(first_reads):
            leading = metas[root].shape[:-1]
            spans[root] = range(start, start := start + math.prod(leading))
            numbers[root] = torch.arange(_ENDS * spans[root].start, _ENDS * start).view(*leading, _ENDS)
        for place in sorted(places):
            self._run(place, numbers, width)
        left, right = numbers[value].reshape(-1, _ENDS).unbind(1)
        if numbers[value].shape[-1] != _ENDS or bool((left % _ENDS).any() or (right != left + 1).any()):
            raise NoSlotsError
        rows = left // _ENDS
        return [
            Origin(root, torch.where((rows >= span.start) & (rows < span.stop), rows - span.start, -1))
            for root, span in spans.items()
        ]

    def _run(self, place: int, numbers: dict[int, Tensor], width: int) -> None:
        step, name, metas = self._tape.steps[place], self.name(place), self._tape.metas
        entry = step.entry
        try:
            if name in _RESHAPES or name in _EXPANDS:
                source, shape = numbers[entry.operands[0]], list(metas[entry.results[0]].shape)
                # Where several dimensions have the width, the columns stay first if they were, and else go last.
                dims = [dim for dim, size in enumerate(shape) if size == width]
                was = metas[entry.operands[0]].shape
                shape[dims[0 if len(was) > 1 and source.shape[0] != was[0] else -1]] = _ENDS
                results = [source.expand(shape) if name in _EXPANDS else source.reshape(shape)]
            else:
                given = [numbers[v] if v in numbers else self.table(v, place).cpu() for v in entry.operands]
                args, kwargs = decode(entry.template, given, step.sizes, step.numbers, CPU)
                results = tensors_in(entry.function(*args, **kwargs))
            for value, result in zip(entry.results, results, strict=True):
                if result.numel() * width != math.prod(metas[value].shape) * _ENDS:
                    raise NoSlotsError
                numbers[value] = result
        except (RuntimeError, LookupError, ValueError) as error:  # the step does not keep rows whole
            raise NoSlotsError from error
