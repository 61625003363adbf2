"""A model's forward pass, ending in its loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from shardplan.errors import InputError
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.sizes import Dim, Shape, bind_shape, bind_value, evaluate

SOURCES = ("input", "parameter", "buffer", "constant")


@dataclass(frozen=True, slots=True)
class Node:
    """One tensor and the operator that makes it.

    `inputs` are the tensor operands in the order of the operator's ATen schema, and `attrs` are its other
    arguments by name. Inputs, parameters, buffers and constants are nodes whose `op` says so.
    """

    name: str
    op: str
    inputs: tuple[str | None, ...]
    shape: tuple[Dim, ...]
    dtype: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    module: str = ""

    @property
    def kind(self) -> str:
        """`add` for `aten.add.Tensor`; other libraries' operators keep their namespace."""
        return _kind(self.op)

    @property
    def is_source(self) -> bool:
        return self.op in SOURCES

    @property
    def operands(self) -> list[str]:
        return [name for name in self.inputs if name is not None]

    def reading(self, inputs: tuple[str | None, ...]) -> "Node":
        """The same node with other operands, in a fraction of the time that `dataclasses.replace` takes."""
        if inputs == self.inputs:
            return self
        return Node(self.name, self.op, inputs, self.shape, self.dtype, self.attrs, self.module)


@lru_cache(maxsize=4096)
def _kind(op: str) -> str:
    parts = op.split(".")
    if len(parts) == 1:
        return op
    return parts[1] if parts[0] in ("aten", "shardplan") else f"{parts[0]}.{parts[1]}"


@dataclass(frozen=True, slots=True)
class Call:
    """A node with numbers for its sizes: what the operator table reads."""

    shapes: tuple[Shape | None, ...]
    dtypes: tuple[str | None, ...]
    shape: Shape
    dtype: str
    attrs: Mapping[str, Any]

    def operand(self, index: int) -> Shape:
        shape = self.shapes[index] if index < len(self.shapes) else None
        if shape is None:
            raise ValueError(f"it needs at least {index + 1} inputs")
        return shape


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run, sources first."""

    nodes: tuple[Node, ...]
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
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """The readers of each tensor, once for each operand that names it."""
        users: dict[str, list[Node]] = {node.name: [] for node in self.nodes}
        for node in self.nodes:
            for name in node.operands:
                users[name].append(node)
        return users

    @cached_property
    def results(self) -> frozenset[str]:
        """Tensors that are seen from outside."""
        return frozenset({self.loss, *self.outputs, *self.updates.values()})

    @property
    def kept(self) -> tuple[str, ...]:
        """The outputs that the model's Python holds on to after a step."""
        return self.outputs[1 : 1 + self.origin.get("kept", 0)]

    def sources(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(bind_shape(node.shape, {})) for node in self.sources("parameter"))

    def call(self, node: Node, sizes: Mapping[str, int]) -> Call:
        operands = [None if name is None else self.by_name[name] for name in node.inputs]
        return Call(
            tuple(None if operand is None else bind_shape(operand.shape, sizes) for operand in operands),
            tuple(None if operand is None else operand.dtype for operand in operands),
            bind_shape(node.shape, sizes),
            node.dtype,
            {key: bind_value(value, sizes) for key, value in node.attrs.items()},
        )

    def broken_guard(self, sizes: Mapping[str, int]) -> str | None:
        return next((guard for guard in self.guards if not evaluate(guard, sizes)), None)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        if guard := self.broken_guard(sizes):
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise InputError(
                f"The graph of {self.name} holds only while {guard}, but here {given}. "
                "Choose other sizes or, if the model takes these, capture it again with them."
            )

    # The file format builds on this module, so these import it when called.

    def to_dict(self) -> dict[str, Any]:
        from shardplan.graph.format import graph_to_dict

        return graph_to_dict(self)

    def save(self, file: str | Path) -> None:
        from shardplan.graph.format import save_document

        save_document(file, self.to_dict())

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Graph":
        from shardplan.graph.format import graph_from_dict

        return graph_from_dict(document)

    @staticmethod
    @seldom_collected()
    def load(file: str | Path) -> "Graph":
        from shardplan.inputs.documents import read_json

        return Graph.from_dict(read_json(Path(file), "graph"))
