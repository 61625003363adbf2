"""A model's forward pass, ending in its loss."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shardplan.errors import InputError
from shardplan.graph.checks import checked_nodes
from shardplan.graph.format import nodes_of, nodes_to_dict, read_graph_file, save_document
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.nodes import Dataflow, Node
from shardplan.graph.schema import FORMAT
from shardplan.graph.sizes import evaluate
from shardplan.inputs.documents import read_json


@dataclass(frozen=True, eq=False)
class Graph(Dataflow):
    """A model's nodes, with its loss, its outputs and the sizes at which it was traced."""

    loss: str
    name: str = "model"
    symbols: Mapping[str, int] = field(default_factory=dict)
    """Each symbol's value in the example inputs."""
    guards: tuple[str, ...] = ()
    """Conditions on the symbols under which the trace holds, such as `seq <= 512`."""
    outputs: tuple[str, ...] = ()
    """Every tensor that the model returns; none means the loss alone."""
    updates: Mapping[str, str] = field(default_factory=dict)
    """For each buffer or input that the model changes in place, the node with its new value."""
    origin: Mapping[str, Any] = field(default_factory=dict)
    """How the model was called and, for a Hugging Face model, its config."""
    passes: Mapping[str, int] = field(default_factory=dict)
    """How many nodes each pass changed."""
    warnings: tuple[str, ...] = ()

    @cached_property
    def results(self) -> frozenset[str]:
        """Tensors that are seen from outside."""
        return frozenset({self.loss, *self.outputs, *self.updates.values()})

    @cached_property
    def shortest_reach(self) -> float:
        """The narrowest window or chunk of its attention, in tokens. Infinite if it has none."""
        reaches = (node.attrs.get(key) for node in self.nodes for key in ("window", "segment_length"))
        return min(filter(None, reaches), default=math.inf)

    @property
    def kept(self) -> tuple[str, ...]:
        """The outputs that the model's Python holds on to after a step."""
        return self.outputs[1 : 1 + self.origin.get("kept", 0)]

    def rebuilt(self, nodes: Iterable[Node], renamed: Mapping[str, str]) -> "Graph":
        """A copy with other nodes, among which some of the results have new names."""
        loss, *outputs = (renamed.get(name, name) for name in (self.loss, *self.outputs))
        updates = {target: renamed.get(name, name) for target, name in self.updates.items()}
        return replace(self, nodes=tuple(nodes), loss=loss, outputs=tuple(outputs), updates=updates)

    def broken_guard(self, sizes: Mapping[str, int]) -> str | None:
        return next((guard for guard in self.guards if not evaluate(guard, sizes)), None)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        if guard := self.broken_guard(sizes):
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise InputError(
                f"The graph of {self.name} holds only while {guard}, but here {given}. "
                "Choose other sizes or, if the model takes these, capture it again with them."
            )

    @seldom_collected()
    def to_dict(self) -> dict[str, Any]:
        document = {
            "format": FORMAT,
            "name": self.name,
            "symbols": dict(self.symbols),
            "guards": list(self.guards),
            **nodes_to_dict(self),
            "loss": self.loss,
            "outputs": list(self.outputs),
            "updates": dict(self.updates),
            "origin": dict(self.origin),
            "passes": dict(self.passes),
            "warnings": list(self.warnings),
        }
        return {key: value for key, value in document.items() if value or key in ("inputs", "parameters")}

    def save(self, file: str | Path) -> None:
        save_document(file, self.to_dict())

    @staticmethod
    @seldom_collected()
    def from_dict(document: Mapping[str, Any]) -> "Graph":
        file = read_graph_file(document)
        graph = Graph(
            checked_nodes(nodes_of(file), file),
            file.loss,
            file.name,
            file.symbols,
            tuple(file.guards),
            tuple(file.outputs),
            file.updates,
            file.origin,
            file.passes,
            tuple(file.warnings),
        )
        graph.check_sizes(graph.symbols)
        return graph

    @staticmethod
    @seldom_collected()
    def load(file: str | Path) -> "Graph":
        return Graph.from_dict(read_json(Path(file), "graph"))
