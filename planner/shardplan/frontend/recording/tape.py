"""The operators that one forward pass called, in order. Tensors are numbered values."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.frontend.recording.call_templates import decode
from shardplan.frontend.recording.handles import Expression, Meta, with_values


class Kind(Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    OUTSIDE = "outside"
    """Any other tensor that the pass met: an attribute, a global, or one made from numpy."""


class Source(NamedTuple):
    kind: Kind
    name: str
    tensor: Tensor


WEIGHTS, INPUTS, PLAN = 1, 2, 4
"""What a value depends on, as bits. Only the PLAN computes activations, random numbers and opaque calls."""


class Mode(NamedTuple):
    grad: bool = True
    autocast: torch.dtype | None = None
    exact: bool = False
    """In a region where the model turned autocast off."""

    def casting(self, device: str) -> AbstractContextManager[Any]:
        if self.autocast or self.exact:
            return torch.autocast(device, self.autocast, enabled=not self.exact)
        return nullcontext()


class Entry(NamedTuple):
    """One call, less the numbers in its arguments. An opaque one has no function, and its Profile as template."""

    function: Any
    template: Any
    operands: tuple[int, ...]
    sizes: tuple[Expression, ...]
    results: tuple[int, ...]
    writes: tuple[int, ...]
    module: str
    mode: Mode

    def sized(self) -> list[int]:
        """Returns the values whose sizes are among its arguments."""
        found: list[int] = []
        for expression in self.sizes:
            with_values(expression, found.append)
        return found


class TapeStep(NamedTuple):
    entry: Entry
    numbers: Sequence[float] = ()
    sizes: Sequence[int] = ()
    opaque: Any = None
    """The OpaqueCall of an opaque entry."""


@dataclass(eq=False)
class Tape:
    steps: list[TapeStep] = field(default_factory=list)
    sources: dict[int, Source] = field(default_factory=dict)
    metas: list[Meta] = field(default_factory=list)
    storages: list[int] = field(default_factory=list)
    """For each value, the first that has its memory."""
    depends: dict[int, int] = field(default_factory=dict)
    """By storage."""
    written: set[int] = field(default_factory=set)
    """The storages that were changed in place."""
    identity: object = field(default_factory=object)
    """Stands for the tape in sizes, which a model may keep for ever."""
    open_dims: dict[str, dict[int, str]] = field(default_factory=dict)
    """Of a tape whose towers are in slots: by input, the symbols of its dimensions."""
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Of such a tape: by index among its inputs, values that are valid at any size."""

    ragged: dict[str, str] = field(default_factory=dict)
    """By input that has an entry for each id of a ragged bag lookup, the symbol of its length."""
    replaced: set[int] = field(default_factory=set)
    """The inputs from which such a lookup's own were worked out. A graph has them only if it reads them."""

    def add(self, meta: Meta, depends: int, view_of: int | None = None) -> int:
        value = len(self.metas)
        self.metas.append(meta)
        self.storages.append(value if view_of is None else self.storages[view_of])
        self.depends.setdefault(self.storages[value], depends)
        return value

    def depends_of(self, values: Iterable[int]) -> int:
        found = 0
        for value in values:
            found |= self.depends[self.storages[value]]
        return found | PLAN if found == WEIGHTS | INPUTS else found

    def needed(self, values: Iterable[int], *, sizes: bool) -> list[int]:
        """The places of the steps that these values need: for their contents or, with `sizes`, their shapes too."""
        wanted, storages = set(values), self.storages
        memory, places = {storages[value] for value in wanted}, []
        for place in reversed(range(len(self.steps))):
            entry = self.steps[place].entry
            if not wanted.isdisjoint(entry.results) or any(storages[v] in memory for v in entry.writes):
                places.append(place)
                for value in (*entry.operands, *entry.sized()) if sizes else entry.operands:
                    wanted.add(value)
                    memory.add(storages[value])
        return places[::-1]

    def differentiated(self, values: Iterable[int]) -> Iterator[int]:
        """Yields, last first, the values that a gradient of these values flows through."""

        def flowing(values: Iterable[int]) -> set[int]:
            """A view's Meta does not show a gradient that was written to its memory later."""
            storages = ((self.storages[value], self.metas[value].requires_grad) for value in values)
            return {storage for storage, has_gradient in storages if has_gradient or storage in self.written}

        reached = flowing(values)
        for entry in (step.entry for step in reversed(self.steps)):
            for made in (*entry.results, *entry.writes):
                if self.metas[made].requires_grad and self.storages[made] in reached:
                    yield made
                    reached |= flowing(entry.operands)

    def evaluate(
        self,
        values: Sequence[int],
        source: Callable[[int], Tensor],
        device: torch.device,
        sizes: Callable[[TapeStep], Sequence[int]] = lambda step: step.sizes,
    ) -> list[Tensor]:
        """Values that need no plan, as they stand now, with no gradient. The sources are left as they are."""
        known: dict[int, Tensor] = {}

        def load(wanted: Iterable[int]) -> None:
            for value in wanted:
                if value not in known:
                    known[value] = source(value).clone() if value in self.written else source(value)

        with torch.no_grad(), torch.device(device):
            for step in (self.steps[place] for place in self.needed(values, sizes=False)):
                load(step.entry.operands)
                run_step(step.entry, known, sizes(step), step.numbers, device)
            load(values)
        return [known[value] for value in values]

    def described(self, source: int) -> Hashable:
        meta = self.metas[source]
        return len(meta.shape) if self.sources[source].kind is Kind.INPUT else meta.shape, *meta[2:]

    @property
    def key(self) -> Hashable:
        """A key that is equal for tapes that differ at most in their numbers, and their inputs' sizes and contents."""
        sources = [(v, kind, name, self.described(v)) for v, (kind, name, _) in self.sources.items()]
        return tuple(sources), tuple([step.entry for step in self.steps])


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [part for item in result for part in tensors_in(item)] if isinstance(result, tuple | list) else []


def run_step(
    entry: Entry,
    values: MutableMapping[int, Tensor],
    sizes: Sequence[Any],
    numbers: Sequence[float],
    device: torch.device,
    opaque: Callable[[list[Tensor]], Sequence[Tensor]] | None = None,
) -> None:
    """Calls the entry's function, and notes its results among the values."""
    operands = [values[value] for value in entry.operands]
    if not entry.mode.grad:
        operands = [tensor.detach() if tensor.requires_grad else tensor for tensor in operands]
    with entry.mode.casting(device.type):
        if opaque:
            results = opaque(operands)
        else:
            args, kwargs = decode(entry.template, operands, sizes, numbers, device)
            results = tensors_in(entry.function(*args, **kwargs))
    for value, tensor in zip(entry.results, results, strict=True):
        if entry.mode.grad or value not in entry.operands:  # else it would lose its gradient from here on
            values[value] = tensor


def renumbered(entry: Entry, new: Mapping[int, int]) -> Entry:
    operands, results, writes = (
        tuple(new[value] for value in values) for values in (entry.operands, entry.results, entry.writes)
    )
    sizes = tuple(with_values(expression, new.__getitem__) for expression in entry.sizes)
    return entry._replace(operands=operands, results=results, writes=writes, sizes=sizes)
