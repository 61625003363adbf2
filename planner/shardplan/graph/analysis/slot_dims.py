"""The dimensions of a tower: each sample has `slots` for its images or audio, so a tower's rows are `batch*slots*k`."""

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.sizes import Dim, Symbolic, evaluate, mentions

SLOTS = "slots"
_PRIMES = 1009, 1013


def slot_symbol(tower: int) -> str:
    return f"{SLOTS}{tower + 1}" if tower else SLOTS


def slot_symbols(graph: Graph) -> list[str]:
    return [name for name in graph.symbols if name.startswith(SLOTS)]


def has_slots(node: Node, graph: Graph) -> bool:
    """Whether the node is one of a tower's inputs or activations."""
    return any(mentions(dim, symbol) for symbol in slot_symbols(graph) for dim in node.shape)


def slot_mixer(graph: Graph) -> Node | None:
    """Returns a node in which a slot depends on the others or on their number, so that they cannot be rearranged."""
    analysis, symbols = AnalyzedGraph(graph), slot_symbols(graph)

    def names_slots(dim: Dim) -> bool:
        return any(mentions(dim, symbol) for symbol in symbols)

    rows = [
        [place for place, dim in enumerate(node.shape) if names_slots(dim) and mentions(dim, "batch")]
        for node in analysis.nodes
    ]
    for index in analysis.operators:
        node = analysis.nodes[index]
        values = (
            each for value in node.attrs.values() for each in (value if type(value) is tuple else [value])
        )
        if any(isinstance(value, Symbolic) and names_slots(value.expression) for value in values):
            return node
        if rows[index] or any(rows[source] for source in analysis.sources[index]):
            is_even = all(_is_multiple(node.shape[place], graph) for place in rows[index])
            is_first = node.name not in graph.outputs or rows[index] == [0]
            if not (is_even and is_first and _keeps_rows_apart(analysis, index)):
                return node
    return None


def _is_multiple(dim: Dim, graph: Graph) -> bool:
    """Whether it is `batch*slots` times a number."""

    def at(batch: int, slots: int) -> int:
        return int(
            evaluate(dim, {**graph.symbols, "batch": batch, **dict.fromkeys(slot_symbols(graph), slots)})
        )

    return at(*_PRIMES) == at(1, 1) * _PRIMES[0] * _PRIMES[1]


def _keeps_rows_apart(analysis: AnalyzedGraph, index: int) -> bool:
    node, facts, factoring = analysis.nodes[index], analysis.facts[index], analysis.factorings[index]
    tensors = zip([*factoring.operands, factoring.result], facts.batch, strict=True)
    factors = facts.batch_factors(factoring)
    return (
        len(facts.batch[-1]) == len(factors) == 1
        and factors[0] not in factoring.whole
        and all(dims[dim] for dims, marks in tensors if dims for dim in marks)
        and not (node.kind == "batch_norm" and node.attrs.get("training"))
    )
