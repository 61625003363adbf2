"""Marks the products that multiply in 8 or 4 bits, and the tensors that a launcher keeps in that format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardplan.costs.number_formats import NumberFormat
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.dtypes import HALF, ITEMSIZE
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import TOKENS, UP
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.ops.work import OUTPUT
from shardplan.graph.passes.fusion import KEPT_AS, QUANTIZED, head_chains
from shardplan.graph.sizes import Dim


@dataclass(frozen=True, slots=True)
class Quantized:
    """The mark of a product."""

    format: NumberFormat
    features: int
    """Of its input, were that not split."""
    converts_input: bool = True
    """Not if the input is kept in the format, nor if the launcher joins this layer with an earlier reader of it."""


def suits(number_format: NumberFormat, weight: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) and size > 0 and size % number_format.multiple == 0 for size in weight)


def kept_itemsize(analysis: AnalyzedGraph, index: int) -> float:
    """Of an activation's value, which is less than its gradient's if the launcher keeps it quantized."""
    kept_as: NumberFormat | None = analysis.nodes[analysis.roots[index]].attrs.get(KEPT_AS)
    if kept_as is None or analysis.facts[index].is_weight:
        return ITEMSIZE[analysis.nodes[index].dtype]
    return kept_as.itemsize


def sent_itemsize(analysis: AnalyzedGraph, index: int) -> int:
    """A quantized activation is also gathered so. Float4 counts as a byte."""
    return max(int(kept_itemsize(analysis, index)), 1)


def with_quantization(graph: Graph, number_format: NumberFormat, *, by_engine: bool, joins: bool) -> Graph:
    """The products with sizes that the kernels take, but not the head.

    torchao converts linear layers. Transformer Engine also converts experts, though neither routers nor adapters, and
    keeps what only such products read in their format.
    If a launcher `joins` the readers of an input, only the first converts it.
    """
    skipped = {chain[0].name for chain in head_chains(graph)} | (set(_routers(graph)) if by_engine else set())
    features: dict[str, int] = {}
    for node in graph.nodes:
        if node.kind not in ("linear", "experts")[: 1 + by_engine] or node.dtype not in HALF:
            continue
        weight = graph.by_name[node.operands[1 if node.kind == "linear" else UP]]
        if node.name in skipped or "rule" in node.attrs or (by_engine and _is_adapter(weight)):
            continue
        if len(weight.shape) >= 2 and suits(number_format, weight.shape[-2:]):
            features[node.name] = int(weight.shape[-1])
    kept = _kept(graph, features) if by_engine else set()
    converted = set(kept)

    def mark(node: Node) -> Node:
        if node.name not in features:
            return node.with_attrs(**{KEPT_AS: number_format}) if node.name in kept else node
        source = _root(graph, node.operands[0])
        converts = not joins or node.kind == "experts" or source not in converted
        converted.update([source] * (node.kind == "linear"))
        return node.with_attrs(**{QUANTIZED: Quantized(number_format, features[node.name], converts)})

    return graph.mapped(mark)


def _is_adapter(weight: Node) -> bool:
    return ".lora_" in weight.name


def _root(graph: Graph, name: str) -> str:
    while operator_of(node := graph.by_name[name]).kernel == "view":
        name = node.operands[0]
    return name


def _readers(graph: Graph, name: str, views: list[str]) -> Iterator[tuple[Node, int]]:
    """With their slots, and through any views, which are added to `views`."""
    for user in graph.users[name]:
        if operator_of(user).kernel == "view":
            views.append(user.name)
            yield from _readers(graph, user.name, views)
        else:
            yield from ((user, slot) for slot, each in enumerate(user.inputs) if each == name)


def _routers(graph: Graph) -> Iterator[str]:
    """The linear layers that give each of the experts' tokens one number for each expert."""
    for node in graph.nodes:
        if node.kind == "experts":
            experts = graph.by_name[node.operands[UP]].shape[0]
            for reader, _ in _readers(graph, _root(graph, node.operands[TOKENS]), []):
                if reader.kind == "linear" and reader.shape[-1] == experts:
                    yield reader.name


def _kept(graph: Graph, products: dict[str, int]) -> set[str]:
    """Matrices, and results of cheap kernels, that nothing else needs in half precision; and their views."""

    def is_factor(node: Node, reader: Node, slot: int) -> bool:
        if reader.name not in products:
            return False
        if reader.kind == "linear":
            return slot == (node.op == "parameter")
        return node.op == "parameter" and len(node.shape) == 3 and not _is_adapter(node)

    kept: set[str] = set()
    for node in graph.nodes:
        row, views = operator_of(node), list[str]()
        is_made = row.fuses and row.kernel != "view" and OUTPUT not in row.saves([True] * len(node.inputs))
        readers = list(_readers(graph, node.name, views)) if is_made or node.op == "parameter" else []
        if readers and all(is_factor(node, *each) for each in readers):
            kept.update([node.name, *views])
    return kept
