"""The part of a graph that a backward from some of its outputs goes through."""

from collections.abc import Iterable, Mapping

from shardplan.strategies.program import Program


def differentiated(program: Program, names: Iterable[str]) -> set[str]:
    """The nodes that get a gradient from these."""
    found = {program.index[name] for name in names}
    for index in reversed(program.operators):
        if index in found and program.facts[index].needs_gradient:
            found.update(program.sources[index])
    return {program.nodes[index].name for index in found if program.facts[index].needs_gradient}


def read_in_backward(program: Program, recomputed: Mapping[int, range], name: str) -> set[str]:
    """The operands and weights of those nodes, and of the rest of their recomputed blocks."""
    running = {program.index[each] for each in differentiated(program, [name])}
    running |= {index for block in {recomputed[i] for i in running if i in recomputed} for index in block}
    found: set[int] = set()
    for index in reversed(program.operators):
        if index in running or (index in found and program.facts[index].is_weight):
            only_looks_up = program.nodes[index].kind == "embedding" and index not in recomputed
            found.update(() if only_looks_up else program.sources[index])
    return {program.nodes[index].name for index in found}
