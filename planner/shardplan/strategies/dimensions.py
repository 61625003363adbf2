"""Which dimensions carry the batch and the sequence. Recipes speak of these roles, never of module names."""

from collections.abc import Sequence

from shardplan.graph.factors import Factoring
from shardplan.graph.graph import Node
from shardplan.graph.sizes import mentions

Marks = frozenset[int]
Operands = Sequence[Sequence[int | None]]


def marked_factors(factoring: Factoring, operands: Sequence[Marks], result: Marks) -> list[str]:
    """The factors that lead a marked dimension."""
    tensors = zip([*factoring.operands, factoring.result], [*operands, result], strict=True)
    return list({dims[dim][0]: None for dims, marks in tensors if dims for dim in sorted(marks) if dims[dim]})


def batch_dims(
    nodes: Sequence[Node], operands: Operands, factorings: Sequence[Factoring], batch: int
) -> list[Marks]:
    """From the symbol `batch`, or, in a graph of plain numbers, by following the inputs' first dimension."""
    symbolic = any(mentions(dim, "batch") for node in nodes if node.op == "input" for dim in node.shape)
    marks: list[Marks] = []
    for node, sources, factoring in zip(nodes, operands, factorings, strict=True):
        if symbolic:
            found = [dim for dim, size in enumerate(node.shape) if mentions(size, "batch")]
        elif node.op == "input":
            found = [0] if node.shape[:1] == (batch,) else []
        else:
            leading = {
                dims[dim][0]
                for source, dims in zip(sources, factoring.operands, strict=True)
                if source is not None and dims is not None
                for dim in marks[source]
                if dims[dim]
            }
            found = [dim for dim, factors in enumerate(factoring.result) if leading.intersection(factors)]
        marks.append(frozenset(found))
    return marks


def sequence_dims(
    nodes: Sequence[Node], operands: Operands, factorings: Sequence[Factoring], batch: Sequence[Marks]
) -> list[Marks]:
    """Dimensions that run together with attention's queries, or with the rows of a linear layer."""
    parents: dict[tuple[int, int], tuple[int, int]] = {}

    def find(place: tuple[int, int]) -> tuple[int, int]:
        while (parent := parents.get(place, place)) != place:
            parents[place] = parents.get(parent, parent)
            place = parent
        return place

    seeds = []
    for index, (node, sources, factoring) in enumerate(zip(nodes, operands, factorings, strict=True)):
        first: dict[str, tuple[int, int]] = {}
        for source, dims in zip([*sources, index], [*factoring.operands, factoring.result], strict=True):
            for dim, factors in enumerate(dims or ()):
                if source is not None and len(factors) == 1:
                    _join(parents, find((source, dim)), find(first.setdefault(factors[0], (source, dim))))
        if node.kind == "scaled_dot_product_attention":
            seeds.append((index, len(node.shape) - 2))
        elif node.kind == "linear" and batch[index]:
            seeds += [(index, dim) for dim in range(len(node.shape) - 1) if dim not in batch[index]]
    sequences = {find(seed) for seed in seeds}
    return [
        frozenset(
            dim
            for dim in range(len(node.shape))
            if dim not in batch[index] and find((index, dim)) in sequences
        )
        for index, node in enumerate(nodes)
    ]


def _join(
    parents: dict[tuple[int, int], tuple[int, int]], first: tuple[int, int], second: tuple[int, int]
) -> None:
    if first != second:
        parents[max(first, second)] = min(first, second)
