"""The part of a graph that a backward from some of its outputs goes through."""

from collections.abc import Iterable, Mapping

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph


def differentiated(analysis: AnalyzedGraph, names: Iterable[str]) -> set[str]:
    """The nodes that get a gradient from these."""
    found = {analysis.index[name] for name in names}
    for index in reversed(analysis.operators):
        if index in found and analysis.facts[index].needs_gradient:
            found.update(analysis.sources[index])
    return {analysis.nodes[index].name for index in found if analysis.facts[index].needs_gradient}


def read_in_backward(analysis: AnalyzedGraph, recomputed: Mapping[int, range], name: str) -> set[str]:
    """The operands and weights of those nodes, and of the rest of their recomputed blocks."""
    running = {analysis.index[each] for each in differentiated(analysis, [name])}
    running |= {index for block in {recomputed[i] for i in running if i in recomputed} for index in block}
    found: set[int] = set()
    for index in reversed(analysis.operators):
        if index in running or (index in found and analysis.facts[index].is_weight):
            only_looks_up = analysis.nodes[index].kind == "embedding" and index not in recomputed
            found.update(() if only_looks_up else analysis.sources[index])
    return {analysis.nodes[index].name for index in found}
