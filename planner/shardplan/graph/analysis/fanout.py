"""Adds the nodes that keep every cost a matter of one producer and one consumer."""

from collections import Counter
from dataclasses import replace
from itertools import chain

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
    varying = graph.varying()
    readers = Counter(chain.from_iterable(node.inputs for node in graph.nodes))
    shared = {
        node.name: f"{node.name}:shared"
        for node in graph.nodes
        if readers[node.name] > 1 and node.name in varying and node.op not in ("input", FAN_OUT)
    }
    nodes: list[Node] = []
    placed: set[str] = set()

    def place(source: Node, module: str) -> None:
        placed.add(source.name)
        nodes.append(
            Node(shared[source.name], FAN_OUT, (source.name,), source.shape, source.dtype, {}, module)
        )

    for node in graph.nodes:
        for name in node.operands:
            if name in shared and name not in placed:  # a parameter is not needed before its first reader
                place(graph.by_name[name], node.module)
        nodes.append(node.reading(tuple([name and shared.get(name, name) for name in node.inputs])))
        if node.name in shared and not node.is_source:
            place(node, node.module)
    return replace(graph, nodes=tuple(nodes))


def _with_results(graph: Graph) -> Graph:
    results = {}
    for name in (graph.loss, *graph.updates.values()):
        node = graph.by_name[name]
        if node.op != RESULT:
            results[name] = Node(f"{name}:result", RESULT, (name,), node.shape, node.dtype)
    renamed = {name: node.name for name, node in results.items()}
    return replace(
        graph,
        nodes=(*graph.nodes, *results.values()),
        loss=renamed.get(graph.loss, graph.loss),
        outputs=tuple(renamed.get(name, name) for name in graph.outputs),
        updates={target: renamed.get(name, name) for target, name in graph.updates.items()},
    )
