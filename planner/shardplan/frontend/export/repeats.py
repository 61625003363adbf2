"""Skips, during a trace, each call of a layer that equals two calls already traced.

The model's own loop over its layers runs in full, so which mask or table goes to which layer is never guessed.
Markers in the trace say where the traced calls lie, and where a copy of one belongs; `LayerReplay` makes the copies.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.compat import pytree
from shardplan.compat.modules import TABLE_NAMES, forward_hooks, forward_pre_hooks
from shardplan.compat.patches import intercepting_reads, patched
from shardplan.frontend.export.likeness import INDEX, LayerState, describe
from shardplan.frontend.export.unread_index import UnreadIndex
from shardplan.frontend.huggingface.hf_experts import only_collects_scores, router_scores

SPARE_LAYERS = 4
"""How many layers of a kind show their weights to the trace, which takes a millisecond for each that it sees."""

_library = torch.library.Library("shardplan", "FRAGMENT")
_library.define("layer_marker(Tensor[] tensors, Tensor[] like, int call) -> Tensor[]")
MARKER = torch.ops.shardplan.layer_marker.default


def _fake_marker(tensors: list[Tensor], like: list[Tensor], call: int) -> list[Tensor]:
    return list(map(_laid_out_like, like))


def _laid_out_like(tensor: Tensor) -> Tensor:
    """A layer's result may be the later part of a tensor, as an image's tokens after a text's are."""
    if not (offset := tensor.storage_offset()):
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.new_empty(offset + span + 1).as_strided(tensor.shape, tensor.stride(), offset)


torch.library.register_fake("shardplan::layer_marker", _fake_marker, lib=_library)


class DoubtError(Exception):
    """Skipping layers might not give the graph that tracing them all does."""


@dataclass(frozen=True)
class ModuleCall:
    layer: LayerState
    copies: tuple[int, ...] = ()
    """For a skipped call, the numbers of the traced calls that it equals."""


@dataclass(frozen=True)
class _Result:
    """What a traced call returned."""

    call: int
    leaves: list[Any]
    structure: pytree.TreeSpec
    given: list[Tensor]
    made: list[Tensor]
    description: Hashable


class Repeats:
    def __init__(self, layers: list[LayerState], *, hide_weights: bool) -> None:
        self.calls: list[ModuleCall] = []
        self.missed_weights = False
        """Whether the trace reached for the weights of a layer that hid them."""
        self._layers = {id(vars(layer.module)): layer for layer in layers}  # export's proxies share `vars`
        seen: Counter[int] = Counter()
        self._hollow: set[str] = set()
        for layer in layers:
            seen[layer.kind] += 1
            if hide_weights and seen[layer.kind] > SPARE_LAYERS:
                self._hollow.add(layer.path)
        self._results: dict[Hashable, list[_Result]] = defaultdict(list)
        self._inside = self._read_index = False
        self._handed_out: list[weakref.ref[UnreadIndex]] = []

    @contextmanager
    def skipping(self) -> Iterator[None]:
        with ExitStack() as stack:
            indices = set()
            for layer in self._layers.values():
                if layer.path in self._hollow:
                    state = vars(layer.module)
                    tables = {name: state[name] for name in TABLE_NAMES}
                    stack.callback(state.update, tables)
                    state.update({name: _Hidden(table, self._miss) for name, table in tables.items()})
                else:
                    for part in layer.module.modules():
                        indices |= {(type(part), name) for name in vars(part) if INDEX.fullmatch(name)}
            for kind, name in indices:
                stack.enter_context(intercepting_reads(kind, name, self._watched_index))
            for kind in {type(layer.module) for layer in self._layers.values()}:
                stack.enter_context(patched(kind, "forward", self._wrapped(kind.forward)))
            yield
        if self.missed_weights:  # the model may have caught the error
            raise DoubtError

    def _miss(self) -> None:
        self.missed_weights = True
        raise DoubtError

    def _watched_index(self, value: Any) -> Any:
        if type(value) is not int or not self._inside:
            self._note_index()
            return value
        self._handed_out.append(weakref.ref(index := UnreadIndex(value, self._note_index)))
        return index

    def _note_index(self) -> None:
        self._read_index = True

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def wrapped(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            layer = self._layers.get(id(vars(module)))
            plain = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
            if layer is None or self._inside or not plain:
                return forward(module, *args, **kwargs)
            return self._call(layer, (args, kwargs), lambda: forward(module, *args, **kwargs))

        return wrapped

    def _call(self, layer: LayerState, arguments: Any, run: Callable[[], Any]) -> Any:
        description, given = _described(arguments)
        collector = router_scores()
        scores = [] if collector is None else collector  # what a layer adds to them is a result of it too
        number, equals = len(self.calls), self._results[layer.kind, description, id(collector)]
        if len(equals) == 2:
            self.calls.append(ModuleCall(layer, tuple(result.call for result in equals)))
            result, added = _copy(equals[-1], given, number)
            scores += added
            return result
        if layer.path in self._hollow:
            self._miss()
        self.calls.append(ModuleCall(layer))
        if not given:
            return run()
        MARKER(given, [], number)
        self._inside, self._read_index, earlier = True, False, len(scores)
        try:
            result = run()
        finally:
            self._inside = False
        self._read_index |= any(index() is not None for index in self._handed_out)  # it was kept for later
        self._handed_out.clear()
        leaves, structure = pytree.tree_flatten((result, scores[earlier:]))
        tensors = {id(leaf): leaf for leaf in (*given, *leaves) if isinstance(leaf, Tensor)}
        made = list(tensors.values())[len(given) :]
        MARKER([*given, *made], [], number)
        after, still_given = _described(arguments)
        if (
            not self._read_index
            and (after, [*map(id, still_given)]) == (description, [*map(id, given)])
            and not _has_inner_hooks(layer.module)
            and all(isinstance(leaf, Tensor | None) for leaf in leaves)
            and all(isinstance(tensor.storage_offset(), int) for tensor in made)
        ):
            equals.append(_Result(number, leaves, structure, given, made, _described(made)[0]))
        return result


def _has_inner_hooks(layer: nn.Module) -> bool:
    """A hook may count its calls, or act in one layer only."""
    return any(
        forward_pre_hooks(part) or not all(map(only_collects_scores, forward_hooks(part).values()))
        for part in list(layer.modules())[1:]
    )


def _copy(result: _Result, given: list[Tensor], number: int) -> Any:
    if _described(result.made)[0] != result.description:  # reshaped in place since
        raise DoubtError
    made = MARKER(given, result.made, number)
    fresh = {id(old): new for old, new in zip((*result.given, *result.made), (*given, *made), strict=True)}
    return pytree.tree_unflatten([fresh.get(id(leaf)) for leaf in result.leaves], result.structure)


def _described(value: Any) -> tuple[Hashable, list[Tensor]]:
    """All about a value that a trace can see, and the distinct tensors in it."""
    tensors: dict[int, Tensor] = {}

    def tensor(found: Tensor) -> Hashable:
        tensors.setdefault(id(found), found)
        sizes = (*found.shape, *found.stride(), found.storage_offset())
        number = list(tensors).index(id(found))
        return number, found.dtype, found.device, found.requires_grad, describe(sizes, tensor)

    return describe(value, tensor), list(tensors.values())


class _Hidden(dict[str, Any]):
    """An empty table of weights or modules, which tells when one that belongs in it is asked for."""

    def __init__(self, table: Mapping[str, Any], miss: Callable[[], None]) -> None:
        self._table, self._miss = table, miss

    def __contains__(self, name: object) -> bool:
        if name in self._table:
            self._miss()
        return False
