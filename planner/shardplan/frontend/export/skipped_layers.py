"""Writes out the nodes of each skipped layer, from two traced layers that must agree node for node."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardplan.frontend.export.repeats import DoubtError, ModuleCall
from shardplan.graph.nodes import Node

Reference = int | str | None
"""A place in the list of a call's arguments, weights and own nodes; or the name of a node outside it."""


@dataclass(frozen=True)
class _Step:
    node: Node
    """Without its name and inputs."""
    inputs: tuple[Reference, ...]
    in_layer: bool
    """Whether the node's `module` continues the layer's path."""
    is_view: bool


@dataclass(frozen=True)
class _Block:
    steps: tuple[_Step, ...]
    results: tuple[Reference, ...]
    """What the arguments are afterwards, then the new tensors. An operator that returns its operand renames it."""
    passes: Counter[str]


class LayerReplay:
    """Adds to a lowering's nodes, views and counts."""

    def __init__(
        self, calls: Sequence[ModuleCall], nodes: list[Node], views: set[str], passes: Counter[str]
    ) -> None:
        self._calls, self._nodes, self._views, self._passes = calls, nodes, views, passes
        self._copied = {number for call in calls for number in call.copies}
        self._entered: dict[int, tuple[int, list[str], Counter[str]]] = {}
        self._blocks: dict[int, _Block] = {}
        self._agreed: set[tuple[int, ...]] = set()
        self._private: list[tuple[int, set[str]]] = []

    def marker(self, number: int, names: list[str]) -> list[str]:
        """The names of a skipped call's arguments and results after it; none for the marker of a traced call."""
        call = self._calls[number]
        if call.copies:
            return self._copy(call, names)
        if number in self._entered:
            self._leave(number, names)
        elif number in self._copied:
            self._entered[number] = len(self._nodes), names, self._passes.copy()
        return []

    def check_nothing_escapes(self, outputs: Sequence[str]) -> None:
        """A tensor that leaves a layer by an attribute or a global would be missing from the copies."""
        ends = {name: end for end, names in self._private for name in names}
        if any(name in ends for name in outputs) or any(
            name in ends and index >= ends[name]
            for index, node in enumerate(self._nodes)
            for name in node.inputs
        ):
            raise DoubtError

    def _leave(self, number: int, results: list[str]) -> None:
        (start, given, passes), layer = self._entered[number], self._calls[number].layer
        own = self._nodes[start:]
        names = [*given, *layer.weights, *(node.name for node in own)]
        places: dict[str | None, Reference] = {name: place for place, name in enumerate(names)}
        if len(places) < len(names):
            raise DoubtError
        steps = []
        for node in own:
            in_layer = f"{node.module}.".startswith(f"{layer.path}.")
            module = node.module.removeprefix(layer.path) if in_layer else node.module
            inputs = tuple(places.get(name, name) for name in node.inputs)
            bare = replace(node, name="", inputs=(), module=module)
            steps.append(_Step(bare, inputs, in_layer, is_view=node.name in self._views))
        references = tuple(places.get(name, name) for name in results)
        self._blocks[number] = _Block(tuple(steps), references, self._passes - passes)
        self._private.append((len(self._nodes), {node.name for node in own} - set(results)))

    def _copy(self, call: ModuleCall, given: list[str]) -> list[str]:
        first, block = (self._blocks[number] for number in call.copies)
        if call.copies not in self._agreed and first != block:
            raise DoubtError
        self._agreed.add(call.copies)
        nodes, path, names = self._nodes, call.layer.path, [*given, *call.layer.weights]
        for step in block.steps:
            names.append(name := f"%{len(nodes)}")
            inputs = tuple([names[at] if isinstance(at, int) else at for at in step.inputs])
            node = step.node
            module = path + node.module if step.in_layer else node.module
            nodes.append(Node(name, node.op, inputs, node.shape, node.dtype, node.attrs, module))
            if step.is_view:
                self._views.add(name)
        self._passes.update(block.passes)
        return [names[at] if isinstance(at, int) else str(at) for at in block.results]
