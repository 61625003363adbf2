"""The part of a tape that some results need, as a pure function of its sources, and that function's Graph."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback

from shardplan.compat import pytree
from shardplan.compat.dispatch import OPERATORS_HOME
from shardplan.compat.modules import place_tensor
from shardplan.compat.tracers import tracing_alone
from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.cache import cached_graph
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.export.likeness import LayerState
from shardplan.frontend.export.lowering import MODULE, OPAQUE_MARKER
from shardplan.frontend.recording.handles import Meta, size_of
from shardplan.frontend.recording.inference import CPU
from shardplan.frontend.recording.opaque.opaque_call import Profile
from shardplan.frontend.recording.tape import Entry, Kind, Tape, renumbered, run_step
from shardplan.frontend.recording.towers.replayed_layers import replayed_layers
from shardplan.frontend.recording.towers.slot_graph import slot_graph
from shardplan.frontend.recording.towers.tower_recorder import has_towers
from shardplan.frontend.refusal import CannotRunError, NoGraphError
from shardplan.graph.graph import Graph

OUTSIDE = "outside:"
"""How the name begins of an input that is no argument of the call."""
_GRAPH_INPUTS = Kind.INPUT, Kind.OUTSIDE


@dataclass(frozen=True)
class Script:
    """The steps that some results need, renumbered. It holds no tensor, so it serves every tape with the same key."""

    sources: tuple[tuple[Kind, str, int], ...]
    """The first values: for each its kind, its name in the graph, and its number on the tape."""
    entries: tuple[Entry, ...]
    places: tuple[int, ...]
    """Where each entry lies on the tape."""
    loss: int | None
    results: tuple[int, ...]
    written: frozenset[int]
    types: tuple[Any, ...]
    """All about the sources that the graph depends on."""

    @staticmethod
    def of(tape: Tape, loss: int | None, results: Sequence[int], statistics: Set[int]) -> "Script":
        wanted = [*results, *([] if loss is None else [loss])]
        norms = (step.entry for step in tape.steps if not statistics.isdisjoint(step.entry.operands))
        places = tape.needed([*wanted, *(value for norm in norms for value in norm.results)], sizes=True)
        entries = [tape.steps[place].entry for place in places]
        inputs = [value for value, source in tape.sources.items() if source.kind is Kind.INPUT]
        inputs = [value for value in inputs if value not in tape.replaced]
        read = [value for entry in entries for value in (*entry.operands, *entry.sized())]
        first = [value for value in dict.fromkeys([*inputs, *read, *wanted]) if value in tape.sources]
        order = dict.fromkeys([*first, *(value for entry in entries for value in entry.results)])
        new = {value: number for number, value in enumerate(order)}
        sources = tuple(
            (tape.sources[value].kind, tape.sources[value].name or f"{OUTSIDE}{new[value]}", value)
            for value in first
        )
        return Script(
            sources,
            tuple(renumbered(entry, new) for entry in entries),
            tuple(places),
            None if loss is None else new[loss],
            tuple(new[value] for value in results),
            frozenset(new[value] for value in first if value in tape.written),
            tuple(tape.described(value) for value in first),
        )

    @cached_property
    def digest(self) -> str:
        """A hash that is equal on ranks that compute the same, whatever else their Python did."""

        def described(entry: Entry) -> Any:
            owners = entry.function, getattr(entry.function, "__self__", None)
            names = [getattr(each, key, "") for each in owners for key in ("__module__", "__name__")]
            # A probe's costs depend on the rank's own samples.
            template = entry.template if entry.function else replace(entry.template, costs=())
            return names, template, entry[2:]

        sources, entries = [source[:2] for source in self.sources], list(map(described, self.entries))
        text = repr((sources, self.types, entries, self.loss, self.results))
        return hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def opaque(self) -> dict[tuple[str, int], int]:
        """For each opaque call, by its module and its number there, its place on the tape."""
        counts, found = Counter[str](), {}
        for entry, place in zip(self.entries, self.places, strict=True):
            if entry.function is None:
                found[entry.module, counts[entry.module]] = place
                counts[entry.module] += 1
        return found

    def numbers(self, tape: Tape) -> list[float]:
        return [number for place in self.places for number in tape.steps[place].numbers]

    def shapes(self, tape: Tape, positions: Set[int]) -> tuple[Any, ...]:
        """Returns the shapes of the results of the calls that take the numbers at these positions."""
        steps = [tape.steps[place] for place in self.places] if positions else []
        takers = [step.entry for step in steps for _ in step.numbers]
        return tuple(tape.metas[v].shape for place in sorted(positions) for v in takers[place].results)

    def graph(self, tape: Tape, numbers: Sequence[float], state: nn.Module, dtypes: Any, name: str) -> Graph:
        """Returns a graph whose outputs are the loss and then the results. `state` has all the model's weights."""

        def trace() -> Graph:
            return self._traced(_Replay(self, numbers, tape, state, dtypes), tape, name)

        if not all(_is_stock(entry.function) for entry in self.entries):
            return trace()
        weights = [(n, p.shape, dtypes.get(n, p.dtype), p.requires_grad) for n, p in state.named_parameters()]
        costs = [entry.template.costs for entry in self.entries if entry.function is None]
        shapes = [tape.metas[value].shape for _, _, value in self.sources]
        key = self.digest, list(numbers), shapes, weights, costs, name, tape.open_dims
        return cached_graph({"script": repr(key)}, trace)

    def _traced(self, module: "_Replay", tape: Tape, name: str) -> Graph:
        given = {
            f"input:{its}" if its in module.names else its: (kind, tape.metas[value])
            for kind, its, value in self.sources
            if kind in _GRAPH_INPUTS
        }
        blanks = {its: _blank(meta) for its, (_, meta) in given.items()}
        ragged = {its: {0: symbol} for its, symbol in tape.ragged.items() if its in blanks}
        arguments = Arguments(blanks, pytree.tree_structure(((), blanks)), opened=ragged | tape.open_dims)
        outside = frozenset(its for its, (kind, _) in given.items() if kind is Kind.OUTSIDE)

        def captured(fixed: frozenset[str]) -> Graph:
            traced = replace(arguments, fixed=fixed)
            with tracing_alone(), traceback.preserve_node_meta():
                return capture_module(module, traced, name, layers=module._layer_states())

        if tape.open_dims:
            try:
                return slot_graph(captured(outside), tape)
            except CannotRunError as error:  # the model itself has just run
                raise NoGraphError("", "its code fixes the number or the size of its images") from error
        try:
            graph = captured(outside)
        except InputError as error:
            if "fixes its batch size" not in str(error):
                raise
            return captured(frozenset(blanks))
        batch = next((tensor.shape[:1] for tensor in blanks.values() if tensor.dim()), None)
        by_sample = {its for its in outside if blanks[its].shape[:1] == batch}
        return captured(outside - by_sample) if by_sample and "batch" not in graph.symbols else graph

    def inputs(self, tape: Tape, instead: Mapping[str, Tensor] | None = None) -> list[Tensor]:
        """Returns the input tensors, in the order of the graph's inputs."""
        found = [(name, tape.sources[v].tensor) for kind, name, v in self.sources if kind in _GRAPH_INPUTS]
        return [(instead or {}).get(name, tensor) for name, tensor in found]


def _is_stock(function: Any) -> bool:
    """Whether its name and the versions of torch and shardplan say what it does."""
    home = str(getattr(function, "__module__", None) or "torch")
    is_custom_operator = home.startswith(OPERATORS_HOME) and "aten" not in home
    return home.startswith(("torch", "shardplan.")) and not is_custom_operator


def _blank(meta: Meta) -> Tensor:
    return torch.empty(meta.shape, dtype=meta.dtype, device="meta")


class _Replay(nn.Module):
    """The script as a module that torch can export, with the model's parameters and buffers under their names."""

    def __init__(
        self, script: Script, numbers: Sequence[float], tape: Tape, state: nn.Module, dtypes: Any
    ) -> None:
        super().__init__()
        given = iter(numbers)
        by_entry = [[next(given) for _ in tape.steps[place].numbers] for place in script.places]
        layers = {}
        if tape.open_dims or has_towers(state):
            weights = {
                value: (name, tape.metas[on_tape])
                for value, (kind, name, on_tape) in enumerate(script.sources)
                if kind not in _GRAPH_INPUTS
            }
            wanted = {*script.results, *([] if script.loss is None else [script.loss])}
            layers = {
                each.entries.start: each
                for each in replayed_layers(script.entries, by_entry, weights, wanted)
            }
        # In a closure, because export would walk through an attribute.
        self._given: Callable[[], Any] = lambda: (script, by_entry, layers, tape.open_dims)
        tensors: dict[str, Tensor] = {
            name: nn.Parameter(_blank(Meta.of(p)._replace(dtype=dtypes.get(name, p.dtype))), p.requires_grad)
            for name, p in state.named_parameters()
        }
        tensors |= {name: _blank(tape.metas[v]) for kind, name, v in script.sources if kind is Kind.BUFFER}
        self.names = frozenset(tensors)
        for name, tensor in tensors.items():
            place_tensor(self, name, tensor)

    def _layer_states(self) -> list[LayerState]:
        """Private, since the names of the model's submodules are attributes here too."""
        return [layer.state for layer in self._given()[2].values()]

    def forward(self, /, **inputs: Tensor) -> dict[str, Any]:
        (script, numbers, layers, open_dims), given = self._given(), iter(inputs.values())
        first_sizes: dict[str, int] = {}
        for name, dims in open_dims.items():
            for (
                dim,
                symbol,
            ) in dims.items():  # comparing them gives them one symbol, before they are multiplied
                if name in inputs and first_sizes.setdefault(symbol, size := inputs[name].shape[dim]) != size:
                    raise AssertionError(f"the inputs differ in {symbol}")
        state = dict(self.named_parameters()) | dict(self.named_buffers())
        values: dict[int, Tensor] = {}
        for value, (kind, name, _) in enumerate(script.sources):
            source = next(given) if kind in _GRAPH_INPUTS else state[name]
            values[value] = source.clone() if value in script.written else source
        calls = Counter[str]()

        def run(places: range, values: dict[int, Tensor]) -> None:
            for place in places:
                entry = script.entries[place]
                sizes = [size_of(expression, lambda value: values[value].shape) for expression in entry.sizes]
                opaque = None if entry.function else partial(_opaque, entry.template, calls[entry.module])
                calls[entry.module] += entry.function is None
                with traceback.annotate({MODULE: entry.module}):
                    run_step(entry, values, sizes, numbers[place], CPU, opaque)

        place = 0
        while place < len(script.entries):
            if place in layers:
                layers[place].call(values, run)
                place = layers[place].entries.stop
            else:
                run(range(place, place := place + 1), values)
        loss = torch.zeros(()) if script.loss is None else values[script.loss]
        return {"loss": loss, "results": [values[value] for value in script.results]}


def _opaque(profile: Profile, number: int, operands: list[Tensor]) -> list[Tensor]:
    shapes = [operand.shape for operand in operands]
    like = [torch.empty(made.sizes(shapes), dtype=made.dtype) for made in profile.results]
    attrs = {"call": number, "split": profile.split, "additive": profile.additive, **dict(profile.costs)}
    results = OPAQUE_MARKER(operands, like, json.dumps(attrs))
    return [t if made.requires_grad else t.detach() for t, made in zip(results, profile.results, strict=True)]
