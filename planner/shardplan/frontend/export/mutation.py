"""Replaces in-place updates by operators that make new tensors."""

from collections.abc import Set
from dataclasses import replace
from functools import reduce

import torch

from shardplan.frontend.refusal import NoGraphError
from shardplan.graph.dtypes import promote
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.passes.rewriting import Editor, counted
from shardplan.graph.passes.spelling import respell

_CHANGE_NO_VALUE = ("detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "requires_grad_")
_RENAMED = {"requires_grad": "alias", "normal": "normal_functional"}


def remove_mutation(graph: Graph, views: Set[str]) -> Graph:
    """`views` are the nodes that share memory with their first operand, and so see each other's updates."""
    memory = _Memory(graph)
    changed = 0
    for node in graph.nodes:
        current = node.reading(tuple([name and memory.read(name).name for name in node.inputs]))
        if in_place := _is_in_place(node):
            changed += 1
            current = replace(current, op=_functional(node))
        if in_place and node.kind not in _CHANGE_NO_VALUE:
            memory.write(node, current)
        else:
            memory.add(node, current, is_view=node.name in views)
    updates = {
        node.name: memory.read(node.name).name
        for node in graph.nodes
        if node.is_source and memory.read(node.name).name != node.name
    }
    for name in updates:
        if graph.by_name[name].op in ("parameter", "constant"):
            raise NoGraphError("", f"it changes the {graph.by_name[name].op} '{name}'")
    loss, outputs = memory.read(graph.loss).name, tuple(memory.read(name).name for name in graph.outputs)
    nodes = tuple(memory.editor.nodes.values())
    passes = counted(graph, "remove in-place updates", changed)
    return replace(graph, nodes=nodes, loss=loss, outputs=outputs, updates=updates, passes=passes)


def _is_in_place(node: Node) -> bool:
    kind = node.kind
    is_marked = kind.startswith("__i") if kind.endswith("__") else kind.endswith("_")
    return node.op.startswith("aten.") and is_marked


def _functional(node: Node) -> str:
    kind = node.kind.replace("__i", "__") if node.kind.endswith("__") else node.kind[:-1]
    kind = _RENAMED.get(kind, kind)
    if not hasattr(torch.ops.aten, kind):
        raise NoGraphError(node.module, f"{node.op} exists only in place")
    overloads = [name for name in node.op.split(".")[2:] if name in getattr(torch.ops.aten, kind).overloads()]
    return ".".join(["aten", kind, *overloads])


class _Memory:
    """The newest value of every tensor. A view is made again from its base when that has changed."""

    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self._newest: dict[str, Node] = {}
        self._views: dict[str, tuple[str, Node]] = {}

    def add(self, node: Node, current: Node, *, is_view: bool) -> None:
        self.editor.nodes[node.name] = self._newest[node.name] = current
        if is_view:
            self._views[node.name] = node.operands[0], current

    def read(self, name: str) -> Node:
        if name in self._views:
            base, view = self._views[name]
            if (newest := self.read(base)).name != self._newest[name].inputs[0]:
                others = [None if other is None else self.editor[other] for other in view.inputs[1:]]
                self._newest[name] = self.editor.add(view, view.op, newest, *others, attrs=view.attrs)
        return self._newest[name]

    def write(self, node: Node, functional: Node) -> None:
        editor = self.editor
        dtype = node.dtype
        if operator_of(functional).promotes is not None:  # computed in the wider type, stored in its own
            given = [editor[name].dtype for name in functional.operands if editor[name].shape]
            dtype = reduce(promote, given, dtype)
        operands = [None if name is None else editor[name] for name in functional.inputs]
        computed = editor.add(node, functional.op, *operands, dtype=dtype, attrs=node.attrs)
        value = editor.cast(node, computed, node.dtype)
        name = node.operands[0]
        while name in self._views:
            name, view = self._views[name]
            value = self._written_through(view, self.read(name), value)
        self._newest[name] = value
        alias = editor.add(node, "aten.alias", self.read(node.operands[0]))
        self._newest[node.name], self._views[node.name] = alias, (node.operands[0], alias)

    def _written_through(self, view: Node, base: Node, value: Node) -> Node:
        """The base, after `value` is written into this view of it."""
        editor = self.editor
        if view.kind in ("slice", "select"):
            attrs = {"dim": 0, **view.attrs}
            return editor.add(view, f"aten.{view.kind}_scatter", base, value, shape=base.shape, attrs=attrs)
        if view.kind == "detach":
            raise NoGraphError(view.module, "it changes a detached tensor in place")
        plain = respell(editor, view) or view
        if plain.kind == "permute":
            dims = [dim % len(base.shape) for dim in plain.attrs["dims"]]
            return editor.permute(view, value, tuple(dims.index(dim) for dim in range(len(dims))))
        if plain.kind in ("view", "alias", "to", "clone", "dropout"):
            return editor.view(view, value, base.shape)
        raise NoGraphError(view.module, f"it writes through {view.op}")
