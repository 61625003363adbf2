"""Tells a graph's attention over packed sequences how long to take their documents to be. Only its price changes."""

from dataclasses import replace

from shardplan.graph.graph import Graph
from shardplan.graph.ops.visibility import DOCUMENT_LENGTH


def is_packed(graph: Graph) -> bool:
    return any(node.attrs.get(DOCUMENT_LENGTH) is not None for node in graph.nodes)


def document_length_of(graph: Graph) -> int | None:
    """The length that the graph's price counts on, if it counts on packing."""
    length: int | None = (graph.origin.get("sample") or {}).get(DOCUMENT_LENGTH)
    return length


def with_document_length(graph: Graph, length: int | None) -> Graph:
    """With no length, each sequence is priced as one document. A graph that is not packed stays as it is."""
    if not is_packed(graph):
        return graph
    attrs = {DOCUMENT_LENGTH: length or 0}
    graph = graph.mapped(
        lambda node: node if node.attrs.get(DOCUMENT_LENGTH) is None else node.with_attrs(**attrs)
    )
    sample = {**graph.origin.get("sample", {}), DOCUMENT_LENGTH: length}
    return replace(graph, origin={**graph.origin, "sample": sample})
