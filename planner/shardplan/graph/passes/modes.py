"""A training graph in eval mode. Nodes keep their names, so a plan still applies."""

from dataclasses import replace

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.simplify import DROPOUTS


def for_inference(graph: Graph) -> Graph:
    """Parameters are frozen, dropout stops, and batch norm reads its running statistics and leaves them alone."""
    norms = {node.module for node in graph.nodes if node.kind == "batch_norm"}
    updates = {name: new for name, new in graph.updates.items() if graph.by_name[name].module not in norms}
    return replace(graph.mapped(_evaluating), updates=updates)


def _evaluating(node: Node) -> Node:
    if node.op == "parameter":
        return replace(node, attrs={"trainable": False})
    if node.kind == "batch_norm" and len(node.inputs) == 5:
        return node.with_attrs(training=False)
    return without_dropout(node)


def without_dropout(node: Node) -> Node:
    if node.kind in DROPOUTS:
        return replace(node, op="aten.alias", attrs={})
    if node.attrs.get("dropout_p"):
        return node.with_attrs(dropout_p=0.0)
    return node
