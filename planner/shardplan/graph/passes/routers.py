"""Finds each router, and the statistics of its scores from which an auxiliary loss is made."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node, reachable
from shardplan.graph.ops.experts_op import CHOSEN, WEIGHTS
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.passes.rewriting import Editor, counted, rewrite


@dataclass(frozen=True)
class Routers:
    products: dict[str, Node]
    """The products that score the tokens, each with the experts operator that it serves."""
    choices: dict[str, Node]
    """What lies between those and their operator, and with which."""
    statistics: dict[str, Node | None]
    """What else is made from the scores alone, with its operator while it still holds one layer's tokens."""
    learned: set[str]
    """All that depends on a weight or a floating-point input."""


def has_experts(graph: Graph) -> bool:
    return any(operator_of(node).is_routed for node in graph.nodes)


def find_routers(graph: Graph) -> Routers:
    blocks = [node for node in graph.nodes if operator_of(node).is_routed]
    found = Routers({}, {}, {}, graph.varying() if blocks else set())
    for block in blocks:
        waiting = [block.operands[CHOSEN], block.operands[WEIGHTS]]
        while waiting:
            node = graph.by_name[waiting.pop()]
            outside = node.is_source or node.shape == block.shape or node.name not in found.learned
            if outside or node.name in found.choices:
                continue
            if operator_of(node).kernel == "matmul":
                found.products.setdefault(node.name, block)
            else:
                found.choices[node.name] = block
                waiting += node.operands
    owners: dict[str, Node | None] = {**found.products, **found.choices}
    for node in graph.nodes if blocks else ():
        read = [name for name in node.operands if name in found.learned]
        if read and node.name not in owners and all(name in owners for name in read):
            owner, *others = [_holding_tokens(graph.by_name[name], owners[name]) for name in read]
            alone = all(other is owner for other in others)
            owners[node.name] = found.statistics[node.name] = owner if alone else None
    return found


def _holding_tokens(node: Node, block: Node | None) -> Node | None:
    return block if block and node.shape[: len(block.shape) - 1] == block.shape[:-1] else None


def beside_routers(graph: Graph) -> Graph:
    """Models sum every layer's scores over the tokens after the last layer. Here each layer sums its own.

    The sums then fold with the layers, and only they, not the scores, live on and cross a pipeline's cuts.
    """
    routers, place = find_routers(graph), {node.name: index for index, node in enumerate(graph.nodes)}
    late: dict[str, Node] = {}
    for name, block in routers.statistics.items():
        read = [operand for operand in graph.by_name[name].operands if operand in routers.learned]
        last = max((place[operand] for operand in read if operand not in late), default=-1)
        if block and last < place[block.name] < place[name]:
            late[name] = block
    if not late:
        return graph
    # The operators, such as those of a padding mask, that these need and that depend on no weight.
    fixed = {node.name for node in graph.nodes if not node.is_source} - routers.learned
    tables = reachable(late, lambda name: fixed.intersection(graph.by_name[name].operands)) - late.keys()
    if any(operator_of(graph.by_name[name]).random for name in (*tables, *late)):
        return graph
    graph = _sharing(graph, tables)
    first = next(node for node in graph.nodes if not node.is_source and node.name not in tables)
    before = dict.fromkeys(tables, first) | late
    nodes = [replace(n, module=late[n.name].module) if n.name in late else n for n in graph.nodes]
    nodes.sort(key=lambda n: (not n.is_source, place[before.get(n.name, n).name], n.name not in before))
    return replace(graph, nodes=tuple(nodes), passes=counted(graph, "sum scores in their layers", len(late)))


def _sharing(graph: Graph, tables: set[str]) -> Graph:
    known: dict[Hashable, Node] = {}

    def share(editor: Editor, node: Node) -> Node | None:
        if node.name not in tables:
            return None
        first = known.setdefault((node.op, node.inputs, node.shape, node.dtype, *node.attrs.items()), node)
        return None if first is node else first

    return rewrite(graph, "share the routers' tables", share)
