"""Where a loss pools its samples, and whether micro-batches can add up to the whole batch."""

from dataclasses import dataclass, replace
from itertools import chain

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.garbage import seldom_collected
from shardplan.graph.nodes import Node, reachable
from shardplan.graph.ops.factors import elementwise
from shardplan.graph.ops.opaque_op import OPAQUE
from shardplan.graph.ops.operators import operator_of
from shardplan.graph.passes.routers import find_routers
from shardplan.graph.sizes import Symbolic, mentions

COUNTED_LOSSES = ("cross_entropy_loss", "nll_loss_nd")


@dataclass(frozen=True)
class Pooling:
    shares: frozenset[int]
    """Sums and means over the batch. Each micro-batch adds its share, dividing by the whole step's count."""
    totals: frozenset[int]
    """Reductions of the inputs alone, such as a mask's sum. They are worked out for the whole step first."""
    obstacle: Node | None
    """A node that makes one sample's loss depend on others, so that micro-batches compute something else."""
    counts: frozenset[int] = frozenset()
    """The shares that count each expert's tokens. A counting forward adds them up for the whole step first."""
    only_balances: bool = False
    """The obstacle is a balancing loss, which each micro-batch then computes from its own tokens."""


@seldom_collected()
def pooling(analysis: AnalyzedGraph, *, may_count: bool = False) -> Pooling:
    """A balancing loss is linear in the routers' probabilities once the counts, which have no gradient, are known.

    Without a counting forward it is an obstacle, but the cross-entropy beside it still has its shares.
    """
    found = _pooling(analysis, set(), set())
    if found.obstacle is None:
        return found
    names = find_routers(analysis.graph).statistics
    if found.obstacle.name not in names:
        return found
    statistics = {analysis.index[name] for name in names}
    if may_count and "batch" in analysis.graph.symbols:
        countable = {i for i in statistics if not analysis.facts[i].needs_gradient}
        if (exact := _pooling(analysis, set(), countable)).obstacle is None:
            return exact
    rest = _pooling(analysis, statistics, set())
    nodes = [analysis.nodes[index] for index in rest.shares]
    counted = all(node.kind in COUNTED_LOSSES and node.attrs.get("reduction", 1) == 1 for node in nodes)
    shares = rest.shares if counted and not rest.totals else frozenset()
    return replace(found, shares=shares, only_balances=rest.obstacle is None)


def _pooling(analysis: AnalyzedGraph, left_out: set[int], countable: set[int]) -> Pooling:
    graph = analysis.graph
    ends = {analysis.index[name] for name in (graph.loss, *graph.kept)}
    matters = reachable(ends - left_out, lambda index: set(analysis.sources[index]) - left_out)
    for name, value in analysis.graph.updates.items():  # a micro-batch would read what the last one left
        if analysis.index[name] in matters and analysis.nodes[analysis.index[name]].op == "buffer":
            return Pooling(frozenset(), frozenset(), analysis.nodes[analysis.roots[analysis.index[value]]])
    learned, pooled = set(analysis.parameters), set[int]()
    shares, totals, apart = set[int](), set[int](), set[int]()
    counts, counted = set[int](), set[int]()
    for index in analysis.operators:
        node, facts, row = analysis.nodes[index], analysis.facts[index], analysis.rows[index]
        sources = analysis.sources[index]
        if row.random or learned.intersection(sources):
            learned.add(index)
        if not counted.isdisjoint(sources):
            counted.add(index)
        if index not in matters:
            continue
        from_pool = [source in pooled for source in sources]
        if node.op == OPAQUE and not node.attrs.get("additive"):
            separable = False
        elif node.attrs and _names_batch(node) and not reads_batch_size(node):
            separable = _only_picks_rows(analysis, index)
        elif facts.batch[-1]:
            separable = not any(from_pool) and (id(facts) in apart or _keeps_samples_apart(analysis, index))
            if node.kind != "index":  # for all others the facts decide
                apart.add(id(facts))
        elif any(facts.batch):
            counted_early = node.kind not in COUNTED_LOSSES or not learned.intersection(sources[1:])
            adds = row.is_loss or row.kernel == "matmul" or node.kind in ("sum", "mean")
            separable = index not in learned or (adds and counted_early and not any(from_pool))
            (shares if index in learned else totals).add(index)
        else:
            separable = not any(from_pool) or _is_affine(analysis, index, from_pool)
        if not separable or (index in counted and any(facts.batch)):  # the counting forward has no counts yet
            return Pooling(frozenset(), frozenset(), node)
        if index in shares and index in countable and node.kind in ("sum", "mean"):
            counts.add(index)
            counted.add(index)
        elif index in shares or any(from_pool):
            pooled.add(index)
    for name in graph.updates.values():  # each micro-batch would add the whole step's counts to the buffer
        if analysis.index[name] in counted:
            return Pooling(frozenset(), frozenset(), graph.by_name[name])
    return Pooling(frozenset(shares), frozenset(totals), None, frozenset(counts))


def reads_batch_size(node: Node) -> bool:
    """Whether the batch size is a number that this node computes with. In a micro-batch it is the global batch."""
    return _names_batch(node) and (node.kind == "full" or operator_of(node).factors is elementwise)


def _names_batch(node: Node) -> bool:
    values = chain.from_iterable(each if isinstance(each, tuple) else [each] for each in node.attrs.values())
    return any(isinstance(value, Symbolic) and mentions(value.expression, "batch") for value in values)


def _only_picks_rows(analysis: AnalyzedGraph, index: int) -> bool:
    """`x[arange(batch), ...]` gives each sample its own row, in a micro-batch as in the whole batch."""
    root = analysis.nodes[analysis.roots[index]]
    if root.kind != "arange" or root.attrs.keys() - {"end", "dtype"}:
        return False
    return all(
        _only_picks_rows(analysis, reader)
        if analysis.rows[reader].kernel == "view"
        else (analysis.nodes[reader].kind, slot) == ("index", 1)
        for reader, slot in analysis.readers[index]
    )


def _keeps_samples_apart(analysis: AnalyzedGraph, index: int) -> bool:
    node, facts, factoring = analysis.nodes[index], analysis.facts[index], analysis.factorings[index]
    if node.kind == "batch_norm" and node.attrs.get("training"):
        return False
    factors = facts.batch_factors(factoring)
    operands = zip(factoring.operands, facts.batch, strict=False)
    if any(dims and not dims[dim] for dims, marks in operands for dim in marks):  # it needs a whole batch
        rows = [source for slot, source in analysis.edges(index) if slot == 1]
        return node.kind == "index" and any(_only_picks_rows(analysis, row) for row in rows)
    return len(factors) == 1 and factors[0] not in factoring.whole


def _is_affine(analysis: AnalyzedGraph, index: int, from_pool: list[bool]) -> bool:
    node, row = analysis.nodes[index], analysis.rows[index]
    if row.linear == "either" or row.kernel == "matmul":
        return sum(from_pool) == 1
    if node.kind == "div":
        return not any(from_pool[1:]) and not node.attrs.get("rounding_mode")
    return row.linear is not None or node.kind in ("sum", "mean", "cat", "rsub")
