"""Where a loss pools its samples, and whether several passes can add up to one pass over the whole batch."""

from dataclasses import dataclass

from shardplan.graph.graph import Node
from shardplan.strategies.program import Program

COUNTED_LOSSES = ("cross_entropy_loss", "nll_loss_nd")


@dataclass(frozen=True)
class Pooling:
    shares: frozenset[int]
    """Sums and means over the batch. Each pass adds its share, dividing by the whole step's count."""
    totals: frozenset[int]
    """Reductions of the inputs alone, such as a mask's sum. They are worked out for the whole step first."""
    obstacle: Node | None
    """A node that makes one sample's loss depend on others, so that passes compute something else."""


def pooling(program: Program) -> Pooling:
    matters = {program.index[program.graph.loss]}
    for index in reversed(program.operators):
        if index in matters:
            matters.update(source for _, source in program.edges(index))
    learned, pooled = set(program.parameters), set[int]()
    shares, totals = set[int](), set[int]()
    for index in program.operators:
        facts, row = program.facts[index], program.rows[index]
        sources = [source for _, source in program.edges(index)]
        if row.random or learned.intersection(sources):
            learned.add(index)
        if index not in matters:
            continue
        from_pool = [source in pooled for source in sources]
        if facts.batch[-1]:
            separable = not any(from_pool) and (facts.is_table or _keeps_samples_apart(program, index))
        elif any(facts.batch):
            counted_early = program.nodes[index].kind not in COUNTED_LOSSES or not learned.intersection(
                sources[1:]
            )
            adds = row.is_loss or row.kernel == "matmul" or program.nodes[index].kind in ("sum", "mean")
            separable = index not in learned or (adds and counted_early and not any(from_pool))
            (shares if index in learned else totals).add(index)
        else:
            separable = not any(from_pool) or _is_affine(program, index, from_pool)
        if not separable:
            return Pooling(frozenset(), frozenset(), program.nodes[index])
        if index in shares or any(from_pool):
            pooled.add(index)
    return Pooling(frozenset(shares), frozenset(totals), None)


def _keeps_samples_apart(program: Program, index: int) -> bool:
    node, facts, factoring = program.nodes[index], program.facts[index], program.factorings[index]
    if node.kind == "batch_norm" and node.attrs.get("training"):
        return False
    factors = facts.batch_factors(factoring)
    return len(factors) == 1 and factors[0] not in factoring.whole


def _is_affine(program: Program, index: int, from_pool: list[bool]) -> bool:
    node, row = program.nodes[index], program.rows[index]
    if row.linear == "either" or row.kernel == "matmul":
        return sum(from_pool) == 1
    if node.kind == "div":
        return not any(from_pool[1:]) and not node.attrs.get("rounding_mode")
    return row.linear is not None or node.kind in ("sum", "mean", "cat", "rsub")
