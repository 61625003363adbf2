"""The one loop that every pass runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import SOURCES, Node
from shardplan.graph.sizes import Dim


class Editor:
    """The graph as rewritten so far. A rewrite looks nodes up in it and adds new ones."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: dict[str, Node] = {}

    def __getitem__(self, name: str | None) -> Node:
        assert name is not None
        return self.nodes[name]

    def add(
        self,
        like: Node,
        op: str,
        *operands: Node | None,
        shape: tuple[Dim, ...] | None = None,
        dtype: str | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Node:
        """A new node in the module of `like`, by default with its shape and type."""
        name = stem = f"{like.name}:{op.split('.')[1]}"
        count = 1
        while name in self.nodes or name in self.graph.by_name:
            count += 1
            name = f"{stem}{count}"
        inputs = tuple(None if operand is None else operand.name for operand in operands)
        shape = like.shape if shape is None else shape
        self.nodes[name] = Node(name, op, inputs, shape, dtype or like.dtype, attrs or {}, like.module)
        return self.nodes[name]

    def cast(self, like: Node, operand: Node, dtype: str) -> Node:
        if operand.dtype == dtype:
            return operand
        return self.add(like, "aten.to.dtype", operand, shape=operand.shape, dtype=dtype)

    def cast_operands(self, node: Node, slots: Iterable[int], dtype: str) -> Node:
        inputs = list(node.inputs)
        for slot in slots:
            inputs[slot] = self.cast(node, self[inputs[slot]], dtype).name
        return node.reading(tuple(inputs))

    def view(self, like: Node, operand: Node, shape: tuple[Dim, ...]) -> Node:
        if operand.shape == shape:
            return operand
        return self.add(like, "aten.view", operand, shape=shape, dtype=operand.dtype)

    def permute(self, like: Node, operand: Node, dims: tuple[int, ...]) -> Node:
        shape = tuple(operand.shape[dim] for dim in dims)
        return self.add(like, "aten.permute", operand, shape=shape, dtype=operand.dtype, attrs={"dims": dims})


Rewrite = Callable[[Editor, Node], Node | None]
"""Gives the node to use instead (an earlier one, a new one, or a changed copy), or None to keep it."""


def rewrite(graph: Graph, name: str, change: Rewrite) -> Graph:
    """Runs a rewrite over the operators in order, and records under `name` how many it changed."""
    editor = Editor(graph)
    renamed: dict[str, str] = {}
    stale, changed = renamed.keys(), 0
    for node in graph.nodes:
        if not stale.isdisjoint(node.inputs):
            node = node.reading(tuple([each and renamed.get(each, each) for each in node.inputs]))
        result = None if node.op in SOURCES else change(editor, node)
        changed += result is not None
        if result is None or result.name == node.name:
            editor.nodes[node.name] = result or node
        else:
            renamed[node.name] = result.name
    return replace(graph.rebuilt(editor.nodes.values(), renamed), passes=counted(graph, name, changed))


def counted(graph: Graph, name: str, changed: int) -> dict[str, int]:
    return {**graph.passes, name: graph.passes.get(name, 0) + changed}
