"""A training graph with some of its modules in eval mode. Nodes keep their names, so a plan still applies."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from shardplan.graph.dtypes import FLOATING
from shardplan.graph.graph import Graph, Node
from shardplan.graph.passes import DROPOUTS, simplify
from shardplan.graph.rewriting import Editor, rewrite

_PLANNING = ("trainable", "unfused", "imbalance", "range", "rule", "dtype")
"""Attributes that say how a graph is planned, not what it computes."""


def in_eval(graph: Graph, evaluating: Callable[[str], bool]) -> Graph:
    """Dropout stops, and batch norm reads its running statistics and leaves them alone."""
    changed = {
        node.name: _evaluating(node) for node in graph.nodes if not node.is_source and evaluating(node.module)
    }
    frozen = {node.module for node in changed.values() if node.kind == "batch_norm"}
    return replace(
        graph,
        nodes=tuple(changed.get(node.name, node) for node in graph.nodes),
        updates={
            name: value for name, value in graph.updates.items() if graph.by_name[name].module not in frozen
        },
    )


def for_inference(graph: Graph) -> Graph:
    """Every module in eval mode, and every parameter frozen."""
    graph = in_eval(graph, lambda module: True)
    nodes = tuple(replace(n, attrs={"trainable": False}) if n.op == "parameter" else n for n in graph.nodes)
    return replace(graph, nodes=nodes)


def _evaluating(node: Node) -> Node:
    if node.kind == "batch_norm" and len(node.inputs) == 5:
        return replace(node, attrs={**node.attrs, "training": False})
    return without_dropout(node)


def without_dropout(node: Node) -> Node:
    if node.kind in DROPOUTS:
        return replace(node, op="aten.alias", attrs={})
    if node.attrs.get("dropout_p"):
        return replace(node, attrs={**node.attrs, "dropout_p": 0.0})
    return node


def first_difference(first: Graph, second: Graph) -> Node | None:
    """A node of either graph that the other lacks, whatever their names and floating-point types."""
    known: dict[Hashable, int] = {}

    def meanings(graph: Graph) -> dict[int, Node]:
        nodes = tuple(
            replace(node, dtype="float32") if node.dtype in FLOATING else node for node in graph.nodes
        )
        graph = simplify(rewrite(replace(graph, nodes=nodes), "", _bare))
        numbers: dict[str | None, int] = {None: -1}
        for node in graph.nodes:
            call = graph.call(node, graph.symbols)
            attrs = repr(
                sorted((key, value) for key, value in call.attrs.items() if value and key not in _PLANNING)
            )
            named = node.name if node.is_source and node.op != "constant" else None
            key = (node.kind, named, attrs, call.shape, tuple(numbers[name] for name in node.inputs))
            numbers[node.name] = known.setdefault(key, len(known))
        return {numbers[node.name]: node for node in graph.nodes}

    ours, theirs = meanings(first), meanings(second)
    return next(((ours | theirs)[number] for number in sorted(ours.keys() ^ theirs.keys())), None)


def _bare(editor: Editor, node: Node) -> Node | None:
    """Without the nodes that planning adds."""
    return editor[node.inputs[0]] if node.kind in ("fan_out", "result") else None
