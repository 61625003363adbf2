"""The tensors from which an experts operator takes its matrices: parameters, and slices or copies of them."""

from typing import NamedTuple

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.ops.experts_op import EXPERT, MATRICES, WIDTH


class ExpertDims(NamedTuple):
    experts: int
    width: int | None
    """None where it cannot be split yet, as in a fused weight that is still to be cut apart."""


def expert_dims(analysis: AnalyzedGraph) -> dict[int, ExpertDims]:
    """By node. Its factors are followed back from the operator, for as long as one counts the experts."""
    found: dict[int, ExpertDims] = {}
    for index in reversed(analysis.operators):
        factoring = analysis.factorings[index]
        if analysis.rows[index].is_routed:
            edges = [(slot, source) for slot, source in analysis.edges(index) if slot in MATRICES]
            experts, width = [EXPERT], [WIDTH]
        elif index in found:
            edges, (first, second) = analysis.edges(index), found[index]
            experts = list(factoring.result[first][:1])
            width = [] if second is None else list(factoring.result[second][:1])
        else:
            continue
        for slot, source in edges:
            leading = [list(dim[:1]) for dim in factoring.operands[slot] or ()]
            if analysis.facts[source].is_weight and experts and experts in leading:
                across = leading.index(width) if width and width in leading else None
                found.setdefault(source, ExpertDims(leading.index(experts), across))
    return found
