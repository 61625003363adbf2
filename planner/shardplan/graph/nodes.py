"""The nodes of a graph, and the edges that their operands make."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar

from shardplan.graph.dtypes import DIFFERENTIABLE
from shardplan.graph.sizes import Dim, Shape, bind_shape, bind_value

SOURCES = ("input", "parameter", "buffer", "constant")
T = TypeVar("T")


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
    def is_trained(self) -> bool:
        return self.op == "parameter" and bool(self.attrs.get("trainable", True))

    @property
    def operands(self) -> list[str]:
        return [name for name in self.inputs if name is not None]

    def reading(self, inputs: tuple[str | None, ...]) -> "Node":
        """The same node with other operands, in a fraction of the time that `dataclasses.replace` takes."""
        if inputs == self.inputs:
            return self
        return Node(self.name, self.op, inputs, self.shape, self.dtype, self.attrs, self.module)

    def with_attrs(self, **attrs: Any) -> "Node":
        """A copy with these attributes added or changed."""
        return replace(self, attrs={**self.attrs, **attrs})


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
class Dataflow:
    """Nodes in the order in which they run, sources first. This is all of a graph that `ops/` and the checks need."""

    nodes: tuple[Node, ...]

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

    def downstream(self, is_start: Callable[[Node], bool], via: Callable[[Node], bool] = bool) -> set[str]:
        """The names of the starting nodes and of all computed from them. Each must pass `via`, if that is given."""
        found: set[str] = set()
        for node in self.nodes:
            if (is_start(node) or not found.isdisjoint(node.inputs)) and via(node):
                found.add(node.name)
        return found

    def varying(self) -> set[str]:
        """The names of all nodes that depend on a weight or a floating-point input."""
        return self.downstream(
            lambda node: node.op == "parameter" or (node.op == "input" and node.dtype in DIFFERENTIABLE)
        )

    def mapped(self, change: Callable[[Node], Node]) -> Self:
        """A copy in which each node is replaced by `change(node)`."""
        return replace(self, nodes=tuple(map(change, self.nodes)))


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that follows from them in any number of steps."""
    found = newest = set(starts)
    while newest := {item for known in newest for item in following(known)} - found:
        found |= newest
    return found
