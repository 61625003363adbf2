"""Which dimensions carry the batch and the sequence. Recipes speak of these roles, never of module names."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from shardplan.graph.nodes import Node
from shardplan.graph.ops.factors import Factoring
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
    if any(mentions(dim, "batch") for node in nodes if node.op == "input" for dim in node.shape):
        shapes = {node.shape for node in nodes}
        by_shape = {shape: _marks(tuple(mentions(size, "batch") for size in shape)) for shape in shapes}
        return [by_shape[node.shape] for node in nodes]
    marks: list[Marks] = []
    for node, sources, factoring in zip(nodes, operands, factorings, strict=True):
        if node.op == "input":
            found = [0] if node.shape[:1] == (batch,) else []
        else:
            given = [frozenset() if source is None else marks[source] for source in sources]
            leading = set(marked_factors(factoring, given, frozenset()))
            found = [dim for dim, factors in enumerate(factoring.result) if leading.intersection(factors)]
        marks.append(frozenset(found))
    return marks


def sequence_dims(
    nodes: Sequence[Node], operands: Operands, factorings: Sequence[Factoring], batch: Sequence[Marks]
) -> list[Marks]:
    """Dimensions that run together with attention's queries, or with the rows of a linear layer."""
    starts = list(accumulate((len(node.shape) for node in nodes), initial=0))
    # Union-find over each dimension of each node. Every plan runs this, and importing networkx takes 0.12 s.
    parents = list(range(starts[-1]))

    def find(place: int) -> int:
        while parents[place] != place:
            parents[place] = place = parents[parents[place]]
        return place

    links: dict[int, list[tuple[int, int, int, int]]] = {}
    seeds = []
    for index, (node, sources, factoring) in enumerate(zip(nodes, operands, factorings, strict=True)):
        if id(factoring) not in links:  # equal nodes share one
            links[id(factoring)] = _links(factoring)
        firsts = [0 if tensor is None else starts[tensor] for tensor in (*sources, index)]
        for slot, dim, other_slot, other_dim in links[id(factoring)]:
            parents[find(firsts[slot] + dim)] = find(firsts[other_slot] + other_dim)
        if node.kind == "scaled_dot_product_attention":
            seeds.append(starts[index + 1] - 2)
        elif node.kind == "linear" and batch[index]:
            seeds += [starts[index] + dim for dim in range(len(node.shape) - 1) if dim not in batch[index]]
    sequences = {find(seed) for seed in seeds}
    marked = [find(place) in sequences for place in range(len(parents))]
    found = [_marks(tuple(marked[start:end])) for start, end in pairwise(starts)]
    return [dims - batch_marks for dims, batch_marks in zip(found, batch, strict=True)]


def _links(factoring: Factoring) -> list[tuple[int, int, int, int]]:
    """The slot and the dimension of two places that one factor fills. The result has the last slot."""
    places: dict[str, list[tuple[int, int]]] = {}
    for slot, dims in enumerate([*factoring.operands, factoring.result]):
        for dim, factors in enumerate(dims or ()):
            if len(factors) == 1:
                places.setdefault(factors[0], []).append((slot, dim))
    return [(*place, *first) for first, *others in places.values() for place in others]


@cache
def _marks(flags: tuple[bool, ...]) -> Marks:
    return frozenset(dim for dim, flag in enumerate(flags) if flag)
