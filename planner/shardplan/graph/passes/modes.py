"""A training graph with some of its modules in eval mode. Nodes keep their names, so a plan still applies."""

from collections.abc import Callable
from dataclasses import replace

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.simplify import DROPOUTS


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
    return graph.mapped(lambda n: replace(n, attrs={"trainable": False}) if n.op == "parameter" else n)


def _evaluating(node: Node) -> Node:
    if node.kind == "batch_norm" and len(node.inputs) == 5:
        return node.with_attrs(training=False)
    return without_dropout(node)


def without_dropout(node: Node) -> Node:
    if node.kind in DROPOUTS:
        return replace(node, op="aten.alias", attrs={})
    if node.attrs.get("dropout_p"):
        return node.with_attrs(dropout_p=0.0)
    return node
