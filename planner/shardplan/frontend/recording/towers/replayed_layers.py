"""A script's layers as modules, so that a trace can copy the equal ones as it does a model's."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardplan.frontend.export.likeness import LayerState
from shardplan.frontend.recording.tape import Entry, renumbered
from shardplan.graph.analysis.structure import layer_of


class _Caller(nn.Module):
    """It holds no weights. What it runs is set before each call, and takes the layer's arguments."""

    run: Callable[[Sequence[Tensor]], list[Tensor]]

    def forward(self, *given: Tensor) -> list[Tensor]:
        return self.run(given)


class ReplayedLayer(NamedTuple):
    entries: range
    given: tuple[int, ...]
    """The values that it reads, other than its own weights."""
    made: tuple[int, ...]
    """The values that are read after it."""
    state: LayerState

    def call(self, values: dict[int, Tensor], run: Callable[[range, dict[int, Tensor]], None]) -> None:
        """Adds what the layer makes to the values. `run` computes entries, unless the trace copies the layer."""

        def computed(given: Sequence[Tensor]) -> list[Tensor]:
            own = values | dict(zip(self.given, given, strict=True))
            run(self.entries, own)
            return [own[value] for value in self.made]

        caller: Any = self.state.module
        caller.run = computed
        values.update(zip(self.made, caller.forward(*(values[v] for v in self.given)), strict=True))


def replayed_layers(
    entries: Sequence[Entry],
    numbers: Sequence[Sequence[float]],
    weights: Mapping[int, tuple[str, Hashable]],
    wanted: Set[int],
) -> Iterator[ReplayedLayer]:
    """`weights` has the name and the type of each parameter and buffer. Layers of one kind have equal entries."""
    last_reads = {v: place for place, entry in enumerate(entries) for v in (*entry.operands, *entry.sized())}
    kinds: dict[Hashable, int] = {}
    for path, run in groupby(range(len(entries)), lambda place: layer_of(entries[place].module)):
        places = list(run)
        own = [entries[place] for place in places]
        if path is None or any(entry.function is None for entry in own):
            continue
        made = dict.fromkeys(value for entry in own for value in entry.results if value not in entry.operands)
        read = dict.fromkeys(v for entry in own for v in (*entry.operands, *entry.sized()) if v not in made)
        held = [value for value in read if value in weights and weights[value][0].startswith(f"{path}.")]
        given = tuple(value for value in read if value not in held)
        results = tuple(v for v in made if v in wanted or last_reads.get(v, 0) > places[-1])
        new = {value: number for number, value in enumerate((*given, *held, *made))}
        key = (
            tuple(renumbered(entry, new)._replace(module=entry.module.removeprefix(path)) for entry in own),
            tuple(tuple(numbers[place]) for place in places),
            tuple(weights[value][1] for value in held),
            tuple(new[value] for value in results),
        )
        state = LayerState(
            path, _Caller(), kinds.setdefault(key, len(kinds)), tuple(weights[v][0] for v in held)
        )
        yield ReplayedLayer(range(places[0], places[-1] + 1), given, results, state)
