"""Adds the nodes that keep every cost a matter of one producer and one consumer."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from shardplan.graph.analysis.bag_tables import sparse_tables
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node

FAN_OUT = "shardplan.fan_out"
RESULT = "shardplan.result"


def with_fan_outs(graph: Graph) -> Graph:
    """A tensor with several readers gets one fan-out node, which picks one layout for all of them.

    Q, K and V then gather their input once, and add their gradients before one reduction. The loss and each
    updated buffer get a result node, where they are whole on every device.
    """
    graph = _with_results(graph)
    varying = graph.varying() - sparse_tables(graph)  # whose readers each hand their rows over
    readers = Counter(chain.from_iterable(node.inputs for node in graph.nodes))
    shared = {
        node.name: f"{node.name}:shared"
        for node in graph.nodes
        if readers[node.name] > 1 and node.name in varying and node.op not in ("input", FAN_OUT)
    }
    nodes: list[Node] = []
    placed: set[str] = set()

    def place(source: Node, module: str) -> None:
        name = source.name
        placed.add(name)
        nodes.append(Node(shared[name], FAN_OUT, (name,), source.shape, source.dtype, {}, module))

    for node in graph.nodes:
        for name in node.operands:
            if name in shared and name not in placed:  # a parameter is not needed before its first reader
                place(graph.by_name[name], node.module)
        nodes.append(node.reading(tuple([name and shared.get(name, name) for name in node.inputs])))
        if node.name in shared and not node.is_source:
            place(node, node.module)
    return replace(graph, nodes=tuple(nodes))


def _with_results(graph: Graph) -> Graph:
    ends = [graph.by_name[name] for name in dict.fromkeys([graph.loss, *graph.updates.values()])]
    results = [Node(f"{n.name}:result", RESULT, (n.name,), n.shape, n.dtype) for n in ends if n.op != RESULT]
    return graph.rebuilt((*graph.nodes, *results), {node.operands[0]: node.name for node in results})
