"""The tables that only bag lookups read. They are computed with as they are stored, and the ids travel instead."""

import math
from dataclasses import replace

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.bag_op import BAG_LOOKUP, IDS, LENGTHS, RAGGED, STARTS, TABLE, is_sparse_lookup
from shardplan.graph.sizes import bind_shape

MADE_UP_IDS, MADE_UP_LENGTH = 32, 2
"""A made-up bag lies among the first so many ids, and has at most so many."""


def bag_tables(graph: Graph) -> dict[str, list[Node]]:
    """Each such table's lookups. It is a parameter, or the fan-out that a parameter's readers share."""
    read = dict.fromkeys(node.operands[TABLE] for node in graph.nodes if node.kind == BAG_LOOKUP)
    return {
        name: graph.users[name]
        for name in read
        if _is_stored(graph, graph.by_name[name])
        and name not in graph.results
        and all(user.kind == BAG_LOOKUP and name not in user.inputs[IDS:] for user in graph.users[name])
    }


def _is_stored(graph: Graph, node: Node) -> bool:
    return (graph.by_name[node.operands[0]] if node.kind == "fan_out" else node).op == "parameter"


def sparse_tables(graph: Graph) -> set[str]:
    """As in PyTorch, a table's gradient is sparse only if that of each of its readers is."""
    tables = bag_tables(graph).items()
    return {
        name for name, users in tables if graph.by_name[name].is_trained and all(map(is_sparse_lookup, users))
    }


def settled_lookups(graph: Graph, batch: int | None, *, may_be_sparse: bool) -> Graph:
    """Leaves `sparse` only on the lookups of sparse tables, and notes the example's mean length of ragged bags.

    The example's ids grow in number with the `batch`.
    """
    if not any(node.kind == BAG_LOOKUP for node in graph.nodes):
        return graph
    sparse, ranges = sparse_tables(graph) if may_be_sparse else set(), dict[str, tuple[int, int]]()

    def elements(name: str | None) -> int:
        return math.prod(bind_shape(graph.by_name[name or ""].shape, graph.symbols))

    def settled(node: Node) -> Node:
        if node.kind != BAG_LOOKUP:
            return node
        node = node.with_attrs(sparse=node.inputs[TABLE] in sparse)
        if len(node.inputs) <= STARTS or "length" in node.attrs:
            return node
        ids = elements(node.inputs[IDS])
        longest = min(ids, MADE_UP_LENGTH)
        ranges[node.inputs[STARTS] or ""] = 0, min(ids, MADE_UP_IDS) - longest + 1
        ranges[node.inputs[LENGTHS] or ""] = 0, longest + 1
        return node.with_attrs(length=ids / max(elements(node.inputs[STARTS]), 1))

    graph = graph.mapped(settled)
    graph = graph.mapped(
        lambda n: n.with_attrs(range=ranges[n.name]) if n.op == "input" and n.name in ranges else n
    )
    growth = batch / graph.symbols["batch"] if ranges and batch and "batch" in graph.symbols else 1
    grown = {
        name: max(math.ceil(size * growth), size)
        for name, size in graph.symbols.items()
        if name.startswith(RAGGED)
    }
    return (
        graph
        if graph.broken_guard({**graph.symbols, **grown})
        else replace(graph, symbols={**graph.symbols, **grown})
    )
