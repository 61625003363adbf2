"""Rewrites a tape so that each sample has its own slots for images, and the towers split with the batch.

The new tape is the same for any number and size of images. Only its inputs differ.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.frontend.recording.handles import Meta
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.recording.tape import INPUTS, PLAN, Entry, Kind, Mode, Source, Tape, TapeStep
from shardplan.frontend.recording.towers import slot_steps
from shardplan.frontend.recording.towers.merges import (
    MaskedLoss,
    Merge,
    arguments_of,
    find_masked_losses,
    find_merges,
)
from shardplan.frontend.recording.towers.patch_attention import patch_attention
from shardplan.frontend.recording.towers.row_origins import NoSlotsError, RowOrigins
from shardplan.frontend.recording.towers.slot_steps import step_like
from shardplan.frontend.recording.towers.slots import Slots, assign_slots
from shardplan.frontend.recording.towers.split_rows import SplitRows
from shardplan.frontend.recording.towers.tower_recorder import TowerRecorder
from shardplan.graph.analysis.slot_dims import slot_symbol

TABLE = "table:"
"""How the name begins of an input that the model's Python has worked out, or that says where rows go."""
_TEXT = 1
"""A value's *sides* are bits: this one if it depends on the text, and the next ones for the towers."""
_AT_THE_TOP = Entry(None, None, (), (), (), (), "", Mode())


class Share(NamedTuple):
    """The samples for which this rank makes the new inputs, and how those become the whole batch's."""

    rank: int = 0
    ranks: int = 1
    joined: Callable[[Tensor], Tensor] = lambda part: part


@dataclass(frozen=True)
class SlottedTape:
    tape: Tape
    direct: tuple[int, ...]
    """The wanted values that the new tape computes as they are."""
    moved: frozenset[int]
    """The other wanted values, which are a tower's."""
    bases: dict[int, Slots | None]
    """The values from which those are moved, each with its slots if it is a tower's."""
    moves: tuple[int, ...]
    """The places of the steps that do so, on the recorded tape."""
    filled: dict[str, list[int]]
    """By symbol and sample, how many slots are in use."""
    results: tuple[int, ...]
    """What the new tape must give: the direct values, and then the bases."""


def slotted(
    recorder: Recorder, loss: int | None, wanted: Sequence[int], share: Share | None = None
) -> SlottedTape | None:
    """Returns None if the tape has no tower, or one whose rows cannot be given to the samples.

    Without a `share` it is for a plan: attention is priced by its segments, and no tower's value is kept.
    """
    if not isinstance(recorder, TowerRecorder):
        return None
    try:
        with torch.no_grad():
            return _Rewriter(recorder, share).rewritten(loss, wanted)
    except NoSlotsError:
        return None


@dataclass
class _Tower:
    sources: set[int]
    roots: set[int]
    orders: dict[int, Tensor] = field(default_factory=dict)
    """By place, the index of each step that reorders its rows."""
    attentions: dict[int, Tensor] = field(default_factory=dict)
    """By place, the ends of the segments."""
    pick: int | None = None
    """The place of a step that drops padded rows by a mask. The graph keeps them, and no token reads them."""
    picked: set[int] = field(default_factory=set)
    """The values that are computed from the rows that it keeps."""


class _Rewriter:
    def __init__(self, recorder: TowerRecorder, share: Share | None) -> None:
        self._old = old = recorder.tape
        self._recorder, self._is_plan, self._share = recorder, share is None, share or Share()
        self._origins = RowOrigins(old, recorder.evaluate)
        self._merges = {merge.place: merge for merge in find_merges(old, self._origins)}
        self._losses = {each.place: each for each in find_masked_losses(old, self._origins, recorder.masked)}
        shapes = {old.metas[old.steps[place].entry.operands[0]].shape[:2] for place in self._merges}
        shapes |= {old.metas[each.logits].shape[:2] for each in self._losses.values()}
        if len({batch for batch, _ in shapes}) != 1:
            raise NoSlotsError
        self._batch, self._seq = max(shapes)
        self._per_call = {
            value
            for value, source in old.sources.items()
            if source.kind is Kind.INPUT or (source.kind is Kind.OUTSIDE and source.tensor in recorder.tables)
        }
        self._new = replace(old, metas=[*old.metas], storages=[*old.storages], depends={**old.depends})
        self._new.sources, self._new.open_dims, self._new.ranges = {}, {}, {}
        self._segments: dict[int, int] = {}
        self._row_counts: dict[int, int] = {}
        self._wrapped: set[int] = set()
        """The towers' tables that have their rows in dimension 1, after one of size 1."""

    def rewritten(self, loss: int | None, wanted: Sequence[int]) -> SlottedTape:
        old, new = self._old, self._new
        new.steps = [self._outline(place) for place in range(len(old.steps))]
        towers = self._towers()
        sides = self._sides(towers)

        def side(value: int) -> int:
            return sides.get(value, 0) | sides.get(old.storages[value], 0)

        direct = tuple(value for value in wanted if side(value) <= _TEXT)
        moves, bases = self._moves(() if self._is_plan else (v for v in wanted if side(v) > _TEXT))
        ends = [*direct, *bases, *([] if loss is None else [loss])]
        places = new.needed(ends, sizes=True)
        read = {v for place in places for v in _reads(new.steps[place].entry)} | set(ends)
        if any(side(value).bit_count() > 1 for value in read) or (loss is not None and side(loss) > _TEXT):
            raise NoSlotsError
        for place in places:
            entry = new.steps[place].entry
            if (bits := max(map(side, entry.operands), default=0)) > _TEXT and place not in self._merges:
                self._note_reach(towers[bits.bit_length() - 2], place, side)
            elif entry.function is patch_attention:
                raise NoSlotsError
        kept = set(map(side, bases))
        slots = [self._slots(tower, places, keeps_all=2 << n in kept) for n, tower in enumerate(towers)]

        steps: list[TapeStep] = []
        # By name, so that the order of the call's arguments does not count.
        for value, source in sorted(old.sources.items(), key=lambda item: (not item[1].name, item[1].name)):
            if value not in self._per_call or (value in read and side(value) == 0):
                new.sources[value] = source
            elif value in read and side(value) == _TEXT:
                steps += self._text_input(value)
        started, copies = set[int](), dict[int, int]()
        for place in places:
            entry = new.steps[place].entry
            number = max(map(side, _reads(entry)), default=0).bit_length() - 2
            if place in self._merges:
                steps += self._merged(self._merges[place], towers, slots)
                for weight in (v for v in bases if v in new.sources and v not in copies):
                    copies[weight] = new.add(old.metas[weight], PLAN)
                    steps.append(
                        step_like(entry, slot_steps.by_sample, [weight, entry.operands[0]], copies[weight])
                    )
            elif place in self._losses:
                steps.append(self._loss(self._losses[place]))
            elif number < 0:
                steps.append(old.steps[place])
            else:
                if number not in started:  # its inputs are read on the stage that begins it
                    started.add(number)
                    steps += self._tower_inputs(towers[number], number, slots[number], places)
                steps.append(self._tower_step(place, towers[number], number, slots[number]))
        new.steps = steps
        numbers = {value: side(value).bit_length() - 2 for value in bases}
        of_bases = {v: self._layout(v, towers[n], slots[n]) if n >= 0 else None for v, n in numbers.items()}
        first = torch.arange(self._batch) == 0
        of_bases |= dict.fromkeys(copies, Slots(1, first * 0, first.long()))
        filled = {slot_symbol(number): each.counts.tolist() for number, each in enumerate(slots)}
        results = *direct, *(copies.get(value, value) for value in bases)
        return SlottedTape(new, direct, frozenset(wanted) - set(direct), of_bases, moves, filled, results)

    def _outline(self, place: int) -> TapeStep:
        """The step, with the operands that it will have once it is rewritten, less its new tables."""
        step = self._old.steps[place]
        if place in self._merges:
            operands = step.entry.operands[0], *(root for root, _ in self._merges[place].origins)
        elif place in self._losses:
            operands = (self._losses[place].logits,)
        elif step.entry.function is patch_attention:
            operands = step.entry.operands[:3]
        elif self._origins.name(place) in ("to", "type_as") and step.entry.results == step.entry.operands[:1]:
            return step._replace(entry=_AT_THE_TOP)  # it does nothing, whichever side its type is from
        else:
            return step
        return step._replace(entry=step.entry._replace(operands=operands, sizes=()))

    def _towers(self) -> list[_Tower]:
        """Roots that come from the same inputs are one tower's. Those that come from none are no tower's."""
        towers: list[_Tower] = []
        for root in dict.fromkeys(root for merge in self._merges.values() for root, _ in merge.origins):
            steps = (self._new.steps[place] for place in self._new.needed([root], sizes=True))
            if sources := self._per_call & {root, *(value for step in steps for value in _reads(step.entry))}:
                sharing = [tower for tower in towers if tower.sources & sources]
                if len(sharing) > 1:
                    raise NoSlotsError
                towers += [] if sharing else [_Tower(set(), set())]
                tower = (sharing or towers)[-1]
                tower.sources |= sources
                tower.roots.add(root)
        return towers

    def _sides(self, towers: Sequence[_Tower]) -> dict[int, int]:
        """By value. What is written to a view counts for its storage too."""
        storages, sides = self._old.storages, dict.fromkeys(self._per_call, _TEXT)
        for number, tower in enumerate(towers):
            rows = {value: (self._old.metas[value].shape or (0,))[0] for value in tower.sources}
            for value in [
                value for value, count in rows.items() if count == 1 and not self._old.sources[value].name
            ]:
                if (second := (*self._old.metas[value].shape, 0)[1]) > 1 and second in rows.values():
                    rows[value] = second
                    self._wrapped.add(value)
            least = min(2, max(rows.values()))  # a table of one row serves all rows
            tower.sources = {value for value, count in rows.items() if count >= max(least, 1)}
            sides |= {value: 2 << number if value in tower.sources else 0 for value in rows}
        for place, step in enumerate(self._new.steps):
            bits = 0
            for value in step.entry.operands[:1] if place in self._merges else _reads(step.entry):
                bits |= sides.get(value, 0) | sides.get(storages[value], 0)
            for value in (*step.entry.results, *map(storages.__getitem__, step.entry.writes)):
                sides[value] = sides.get(value, 0) | bits | (_TEXT if place in self._merges else 0)
        return sides

    def _moves(self, wanted: Iterable[int]) -> tuple[tuple[int, ...], list[int]]:
        """The places of the steps that only move a tower's rows to these values, and the values they start from."""
        places, bases, waiting = set[int](), set[int](), list(wanted)
        while waiting:
            value = waiting.pop()
            if not (moved := self._origins.moved(value)):
                bases.add(value)
            elif (place := self._origins.makers[value]) not in places:
                if any(self._origins.is_written(v, place) for v in self._old.steps[place].entry.operands):
                    raise NoSlotsError
                places.add(place)
                waiting += moved
        return tuple(sorted(places)), sorted(bases)

    def _note_reach(self, tower: _Tower, place: int, side: Callable[[int], int]) -> None:
        """Notes a step of the tower in which a row reads other rows."""
        step = self._old.steps[place]
        operands, metas = step.entry.operands, self._old.metas
        if tower.picked.intersection(operands) or self._recorder.masked.intersection(step.entry.results):
            self._note_picked(tower, place, side)
        elif step.entry.function is patch_attention:
            if metas[operands[0]].shape[0] != 1:
                raise NoSlotsError
            tower.attentions[place] = self._table(operands[3], place)
        elif len(operands) == 2 and min(map(side, operands)) > _TEXT and self._takes_rows(place):
            tower.orders[place] = self._table(operands[1], place)

    def _takes_rows(self, place: int) -> bool:
        """Whether the step is `rows[index]`, for a list of row numbers."""
        step, name = self._old.steps[place], self._origins.name(place)
        index = self._old.metas[step.entry.operands[1]]
        if name not in ("__getitem__", "index_select") or len(index.shape) != 1 or index.dtype == torch.bool:
            return False
        (_, *given), named = arguments_of(step, [None, True])
        if name == "index_select":
            return bool(named.get("dim", *given[:1]) == 0)
        first, *rest = given[0] if isinstance(given[0], tuple) else given
        return first is True and all(piece in (slice(None), ...) for piece in rest)

    def _note_picked(self, tower: _Tower, place: int, side: Callable[[int], int]) -> None:
        step, metas = self._old.steps[place], self._old.metas
        entry = step.entry
        if tower.pick is None and arguments_of(step, [None, True])[0][1] is True:
            tower.pick = place
        elif tower.pick is None or any(side(v) and v not in tower.picked for v in entry.operands):
            raise NoSlotsError
        count = metas[self._old.steps[tower.pick].entry.results[0]].shape[0]
        if not count or any(metas[value].shape[:1] != (count,) for value in entry.results):
            raise NoSlotsError
        tower.picked.update(entry.results)

    def _kept_rows(self, tower: _Tower) -> tuple[Tensor, int]:
        """The rows that the tower's mask keeps, and of how many."""
        assert tower.pick is not None
        mask = self._table(self._old.steps[tower.pick].entry.operands[1], tower.pick).flatten()
        return mask.nonzero()[:, 0], len(mask)

    def _read_past_padding(self, tower: _Tower) -> None:
        kept, total = self._kept_rows(tower)
        for root in tower.roots & tower.picked:
            size = self._rows(root) // len(kept)
            self._row_counts[root] = total * size
            for origin in (o for merge in self._merges.values() for o in merge.origins if o.root == root):
                rows = origin.rows.clamp_min(0)
                origin.rows.copy_(torch.where(origin.rows < 0, -1, kept[rows // size] * size + rows % size))

    def _layout(self, value: int, tower: _Tower, slots: Slots) -> Slots:
        return replace(slots, kept=self._kept_rows(tower)[0]) if value in tower.picked else slots

    def _table(self, value: int, place: int) -> Tensor:
        return self._origins.table(value, place).to("cpu", torch.int64)

    def _rows(self, value: int) -> int:
        return self._row_counts.get(value) or math.prod(self._old.metas[value].shape[:-1])

    def _read_sources(self, tower: _Tower, places: Iterable[int]) -> list[int]:
        """The tower's inputs that its steps still read once they have new tables for their orders."""
        read: set[int] = set()
        for place in places:
            entry = self._new.steps[place].entry
            read.update(entry.operands[:1] if place in tower.orders else _reads(entry))
        # By name, so that the order of the call's arguments does not count.
        return sorted(tower.sources & read, key=lambda value: (self._old.sources[value].name, value))

    def _slots(self, tower: _Tower, places: Sequence[int], *, keeps_all: bool) -> Slots:
        steps, metas = self._old.steps, self._old.metas
        inputs = self._read_sources(tower, places)
        if tower.pick is not None:
            self._read_past_padding(tower)
        lengths = [
            *(metas[value].shape[value in self._wrapped] for value in inputs),
            *map(self._rows, tower.roots),
        ]
        if (
            not inputs
            or 0 in lengths
            or any(self._old.storages[value] in self._old.written for value in inputs)
        ):
            raise NoSlotsError
        origins = (origin for merge in self._merges.values() for origin in merge.origins)
        shapes = {
            place: metas[steps[place].entry.operands[0]].shape for place in (*tower.orders, *tower.attentions)
        }
        ends = {
            steps[place].entry.operands[3]: (ends, shapes[place][2])
            for place, ends in tower.attentions.items()
        }
        return assign_slots(
            math.gcd(*lengths),
            [(rows, self._rows(root)) for root, rows in origins if root in tower.roots],
            [(index, shapes[place][0]) for place, index in tower.orders.items()],
            ends.values(),
            keeps_all=keeps_all,
        )

    @property
    def _samples(self) -> slice:
        count = self._batch // self._share.ranks
        return slice(self._share.rank * count, (self._share.rank + 1) * count)

    def _input(self, part: Tensor, dims: dict[int, str], name: str = "", values: range | None = None) -> int:
        """Adds an input, of which `part` has this rank's samples."""
        new, tensor = self._new, self._share.joined(part.contiguous())
        name = name or self._table_name()
        value = new.add(Meta.dense(tuple(tensor.shape), tensor.dtype, False), INPUTS)
        new.sources[value], new.open_dims[name] = Source(Kind.INPUT, name, tensor), {0: "batch", **dims}
        if values:
            new.ranges[name] = values.start, values.stop
        return value

    def _table_name(self) -> str:
        return f"{TABLE}{sum(name.startswith(TABLE) for name in self._new.open_dims)}"

    def _text_input(self, value: int) -> list[TapeStep]:
        new, (kind, name, tensor), shape = self._new, self._old.sources[value], self._old.metas[value].shape
        pairs = [dim for dim in range(len(shape)) if shape[dim : dim + 2] == (self._batch, self._seq)]
        at = min(pairs, default=0)
        has_batch = shape[at : at + 1] == (self._batch,)
        dims = {dim: "seq" for dim in range(at + has_batch, len(shape)) if shape[dim] == self._seq}
        if not has_batch or (kind is Kind.INPUT and not at):
            name = name or self._table_name()
            new.sources[value] = Source(Kind.INPUT, name, tensor)
            new.open_dims[name] = {0: "batch", **dims} if has_batch else dims
            return []
        if value in self._old.written:
            raise NoSlotsError
        given = self._input(self._recorder.evaluate([value])[0].movedim(at, 0)[self._samples], dims, name)
        return [step_like(_AT_THE_TOP, slot_steps.batch_moved, [given], value, at)]

    def _tower_inputs(
        self, tower: _Tower, number: int, slots: Slots, places: Sequence[int]
    ) -> list[TapeStep]:
        steps = []
        for value in self._read_sources(tower, places):
            _, name, tensor = self._old.sources[value]
            if isinstance(tensor, SplitRows):
                part = tensor.in_slots(slots, self._samples)
            else:
                rows = self._recorder.evaluate([value])[0] if isinstance(tensor, DTensor) else tensor.detach()
                part = slots.filled(rows[0] if value in self._wrapped else rows, slots.held[self._samples])
            given = self._input(part, {1: slot_symbol(number)}, name)
            steps.append(step_like(_AT_THE_TOP, slot_steps.all_slots, [given], value, value in self._wrapped))
        return steps

    def _tower_step(self, place: int, tower: _Tower, number: int, slots: Slots) -> TapeStep:
        step, dims = self._old.steps[place], {1: slot_symbol(number)}
        entry = step.entry
        if place == tower.pick:
            return step_like(entry, slot_steps.with_padding, entry.operands, entry.results[0])
        if place in tower.orders:
            rows = self._old.metas[entry.operands[0]].shape[0]
            order = slots.order(tower.orders[place], rows)[self._samples]
            index = self._input(order, dims, values=range(rows // slots.pieces))
            return step_like(entry, slot_steps.reordered, [entry.operands[0], index], entry.results[0])
        if place in tower.attentions:
            ends, (*operands, table) = tower.attentions[place], entry.operands
            if table not in self._segments:
                self._segments[table] = self._input(slots.segments(ends)[self._samples], dims)
            length = round(float(ends.diff().square().sum() / ends[-1])) if self._is_plan else None
            settings = *arguments_of(step, entry.operands)[0][4:], length
            operands.append(self._segments[table])
            return step_like(entry, slot_steps.attention_by_sample, operands, entry.results[0], *settings)
        return step

    def _merged(self, merge: Merge, towers: Sequence[_Tower], slots: Sequence[Slots]) -> list[TapeStep]:
        entry, steps = self._old.steps[merge.place].entry, []
        tokens = target = entry.operands[0]
        for count, (root, rows) in enumerate(merge.origins, 1):
            own = next((each for tower, each in zip(towers, slots, strict=True) if root in tower.roots), None)
            rows = own.own_rows(rows, self._rows(root)) if own else rows
            values = range(-1, self._rows(root) // (own.pieces if own else 1))
            index = self._input(rows[self._samples], self._by_token(rows), values=values)
            is_last = count == len(merge.origins) and not entry.writes
            result = entry.results[0] if is_last else self._new.add(self._old.metas[target], PLAN)
            steps.append(
                step_like(entry, slot_steps.merged, [tokens, root, index], result, not own, merge.adds)
            )
            tokens = result
        if entry.writes:
            steps.append(step_like(entry, slot_steps.overwrite, [target, tokens], None))
        return steps

    def _by_token(self, table: Tensor) -> dict[int, str]:
        if table.shape[1] != self._seq:
            raise NoSlotsError
        return {1: "seq"}

    def _loss(self, loss: MaskedLoss) -> TapeStep:
        entry = self._old.steps[loss.place].entry
        labels = self._input(loss.labels[self._samples], self._by_token(loss.labels))
        settings = self._old.metas[entry.operands[0]].dtype, *loss.settings
        return step_like(
            entry, slot_steps.loss_of_all_tokens, [loss.logits, labels], entry.results[0], *settings
        )


def _reads(entry: Entry) -> tuple[int, ...]:
    return *entry.operands, *entry.sized()
