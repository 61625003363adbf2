"""Counts and sums over a whole step, worked out from its inputs before the first micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.analysis.pooling import COUNTED_LOSSES, Pooling
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.passes.simplify import remove_dead_nodes
from shardplan.plans.reading import Reading
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.executor.batch_parts import InputPart, read_sizes, whole_part
from shardplan.runtime.executor.local_chunk import Totals
from shardplan.runtime.executor.state import State
from shardplan.runtime.ops.interpreter import run_graph
from shardplan.runtime.ops.local_code import MEAN, label_count, loss_count, mean_count

Parts = Mapping[str, InputPart]


def step_totals(
    reading: Reading, pooling: Pooling, groups: Groups, state: State, whole: Parts, split: Sequence[Parts]
) -> Totals:
    """`whole` is the step's batch, and `split` its micro-batches."""
    if (parts := len(split)) == 1 or (pooling.obstacle and not pooling.shares):
        return Totals()
    analysis, graph = reading.analysis, reading.analysis.graph
    is_fixed = "batch" not in graph.symbols
    if is_fixed and pooling.totals:
        name = analysis.nodes[min(pooling.totals)].name
        raise InputError(
            f"The loss reduces its inputs in '{name}', which a graph of fixed batch cannot do over several passes."
        )
    # A graph of fixed size cannot take the whole step at once, so its counts are added up over micro-batches.
    pieces = split if is_fixed else [whole]
    sizes = read_sizes(replace(graph, guards=()), pieces[0])
    nodes = {index: _current(analysis.nodes[index], state) for index in sorted(pooling.shares)}
    means = {
        i: n
        for i, n in nodes.items()
        if n.kind == "mean" or (analysis.rows[i].is_loss and n.attrs.get("reduction", MEAN) == MEAN)
    }
    labels = [name for node in means.values() if node.kind in COUNTED_LOSSES for name in node.operands[1:]]
    needed = [*(analysis.nodes[index].name for index in pooling.totals), *labels]
    counting = _subgraph(graph, state, needed) if needed else None
    found: dict[int, Tensor] = {}
    for piece in pieces:
        values = {}
        if counting:  # it reads only labels and masks, which are small enough to gather
            names = (node.name for node in counting.sources("input"))
            inputs = {name: whole_part(piece[name], reading, groups).local for name in names}
            values = run_graph(counting, {**inputs, **state.buffers}, sizes)
        found |= {index: values[analysis.nodes[index].name] for index in pooling.totals}
        for index, node in means.items():
            call = graph.call(node, sizes)
            if node.kind in COUNTED_LOSSES:
                count = label_count(call, *(values[name] for name in node.operands[1:]))
            else:
                count = torch.tensor(mean_count(call)) if node.kind == "mean" else loss_count(call)
            found[index] = found.get(index, 0) + count
    if pooling.obstacle:  # each micro-batch keeps its own sizes, and divides by an even part of the count
        return Totals(parts, None, {index: count / parts for index, count in found.items()})
    return Totals(parts, sizes, found)


def _current(node: Node, state: State) -> Node:
    """Returns the node with this call's numbers as its attributes."""
    return replace(node, attrs={**node.attrs, **state.numbers.get(node.name, {})})


def _subgraph(graph: Graph, state: State, needed: list[str]) -> Graph:
    """Returns the part of the graph that computes these nodes."""
    graph = remove_dead_nodes(replace(graph, loss=needed[0], outputs=tuple(needed), updates={}))
    nodes = (_current(node, state) for node in graph.nodes if graph.users[node.name] or node.name in needed)
    return replace(graph, nodes=tuple(nodes))
