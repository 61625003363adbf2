"""Marks the nodes that share a kernel, or multiply in float8. Marks change what a graph costs, and nothing else."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

from shardplan.graph.dtypes import DIFFERENTIABLE, HALF
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import UP
from shardplan.graph.ops.operators import Fusion, operator_of
from shardplan.graph.ops.work import OUTPUT

LOSS_CHUNKS = 8
FLOAT8_MULTIPLE = 16
MARKS = ("fusion", "float8")

Loss = Literal["plain", "in place", "chunked"]


def plain_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key not in MARKS}


def without_marks(graph: Graph) -> Graph:
    def plain(node: Node) -> Node:
        if node.attrs.keys().isdisjoint(MARKS):
            return node
        attrs = plain_attrs(node.attrs)
        return Node(node.name, node.op, node.inputs, node.shape, node.dtype, attrs, node.module)

    return graph.mapped(plain)


def with_float8(graph: Graph) -> Graph:
    """As torchao and Transformer Engine do: products with sizes that the kernels take, but not the head."""
    heads = {chain[0].name for chain in _heads(graph)}

    def narrows(node: Node) -> bool:
        if node.kind not in ("linear", "experts") or node.dtype not in HALF or node.name in heads:
            return False
        weight = graph.by_name[node.operands[1 if node.kind == "linear" else UP]].shape[-2:]
        return all(isinstance(size, int) and size % FLOAT8_MULTIPLE == 0 for size in weight)

    return graph.mapped(lambda node: node.with_attrs(float8=True) if narrows(node) else node)


def with_fusion(graph: Graph, *, chains: bool, loss: Loss, block_of: Callable[[str], Hashable]) -> Graph:
    """Fuses the `chains` of cheap operators between a block's products.

    A `chunked` loss runs together with the last product, on a part of the tokens at a time. One that is `in place`
    is one kernel on all the logits, in their own type, and turns them into their gradient.
    """
    marks = {} if loss == "plain" else _losses(graph, in_place=loss == "in place")
    if chains:
        marks |= _fused(graph, _kernels(graph, block_of, set(marks)))
        marks |= {node.name: Fusion(True, (), ()) for node in graph.nodes if operator_of(node).is_routed}
    if not marks:
        return graph
    return graph.mapped(lambda node: node.with_attrs(fusion=marks[node.name]) if node.name in marks else node)


def _heads(graph: Graph) -> list[list[Node]]:
    """Each way from a linear layer to a cross-entropy that nothing else reads from."""
    found = []
    for node in graph.nodes:
        if node.kind != "cross_entropy_loss":
            continue
        chain = [node]
        while chain[0].operands and len(graph.users[chain[0].operands[0]]) == 1:
            chain.insert(0, graph.by_name[chain[0].operands[0]])
            row = operator_of(chain[0])
            if chain[0].kind == "linear":
                found.append(chain)
            if not (row.fuses or row.kernel == "view"):
                break
    return found


def _losses(graph: Graph, *, in_place: bool) -> dict[str, Fusion]:
    marks, chunks = {}, 1 if in_place else LOSS_CHUNKS
    for product, *rest in _heads(graph):
        marks[product.name] = Fusion(True, (), (OUTPUT,) if in_place else (), chunks)
        first = next(node for node in rest if operator_of(node).kernel != "view")
        for node in rest:
            marks[node.name] = Fusion(node is rest[-1], () if node is first else (0,), (), chunks, in_place)
    return marks


def _kernels(graph: Graph, block_of: Callable[[str], Hashable], taken: set[str]) -> dict[str, Hashable]:
    """Operators can share a kernel if they are in one block, and come after equally many that cannot."""
    depth: dict[str, int] = {}
    kernels: dict[str, Hashable] = {}
    for node in graph.nodes:
        row = operator_of(node)
        fuses = (row.fuses or row.kernel == "view") and node.name not in taken
        depth[node.name] = max((depth[name] + (not fuses) for name in node.operands), default=0)
        if fuses:
            kernels[node.name] = depth[node.name], block_of(node.module)
    return kernels


def _fused(graph: Graph, kernels: dict[str, Hashable]) -> dict[str, Fusion]:
    roots: dict[str, str] = {}
    for node in graph.nodes:
        roots[node.name] = roots[node.operands[0]] if operator_of(node).kernel == "view" else node.name
    trained = graph.downstream(lambda node: node.is_trained, lambda node: node.dtype in DIFFERENTIABLE)
    members = [graph.by_name[name] for name in kernels]
    written = {roots[name] for name in graph.results} | {name for name in roots if name not in kernels}
    for node in graph.nodes:
        read = [roots[name] for name in node.operands]
        written.update(root for root in read if kernels.get(root) != kernels.get(node.name))

    # Backward keeps only what is in memory anyway, and computes the values inside a kernel again.
    saved: dict[str, tuple[int, ...]] = {}
    again: set[str] = set()
    for node in reversed(members):
        row, needs = operator_of(node), [name in trained for name in node.inputs]
        slots = set(row.saves(needs) if node.name in trained else ())
        if node.name not in written and (node.name in again or OUTPUT in slots):
            slots = set(range(len(node.inputs)))
        names = (*node.inputs, node.name)  # OUTPUT is the last
        read_again = {slot: roots[name] for slot in sorted(slots) if (name := names[slot])}
        again.update(root for root in read_again.values() if root not in written)
        in_memory = tuple(slot for slot, root in read_again.items() if root in written)
        saved[node.name] = () if row.kernel == "view" else in_memory

    marks = {}
    held: dict[Hashable, set[str]] = defaultdict(set)
    for node in members:
        at_hand = held[kernels[node.name]]
        ready = tuple(slot for slot, name in enumerate(node.inputs) if name and roots[name] in at_hand)
        marks[node.name] = Fusion(node.name in written, ready, saved[node.name])
        if operator_of(node).kernel != "view":
            at_hand.update([node.name, *(roots[name] for name in node.operands)])
    return marks
