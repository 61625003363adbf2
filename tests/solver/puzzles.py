"""Random problems, and brute force that shares no code with the solver."""

import math

import numpy as np

from shardplan.solver import Edge, Problem, Timeline


def clocked(seed, nodes=6, options=4, edges=9):
    """Two clocks and two limits; with loops, parallel edges, forbidden pairs and nodes that have no choice."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, options + 1, nodes)
    scale = np.array([1e-3, 1e-3, 1e-4, 1e9, 1e9])
    links = []
    for first, second in rng.integers(nodes, size=(edges, 2)).tolist():
        costs = rng.random((sizes[first], sizes[second], 5)) * scale
        costs[rng.random(costs.shape[:2]) < 0.05] = np.inf
        links.append(Edge(first, second, costs))
    limits = {row: (nodes + edges) * rng.uniform(0.38, 0.6) * 1e9 for row in (3, 4)}
    return Problem([rng.random((size, 5)) * scale for size in sizes], links, [(0, 1), (2,)], limits)


def timed(seed, nodes=8, options=4, edges=14):
    """Whole costs with many ties, some huge, and a timeline. Some edges allow one partner for each option."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, options + 1, nodes)
    links = []
    for first, second in rng.integers(nodes, size=(edges, 2)).tolist():
        costs = rng.integers(0, 20, (sizes[first], sizes[second], 1)).astype(float)
        costs[rng.random(costs.shape) < 0.03] = rng.choice([np.inf, 1e17])
        if sizes[first] == sizes[second] and rng.random() < 0.3:
            costs[rng.permutation(np.eye(sizes[first])) == 0] = np.inf
        links.append(Edge(first, second, costs))
    intervals = np.sort(rng.integers(0, 9, (nodes, 2)))
    timeline = Timeline(intervals, rng.integers(0, 10, sizes.sum()), int(nodes * rng.uniform(1.5, 4)))
    tables = [rng.integers(0, 20, (size, 1)).astype(float) for size in sizes]
    return Problem(tables, links, [(0,)], {}, timeline, whole_costs=True)


def every_cost(problem):
    """The cost of every choice, with an axis for each node."""
    sizes = [len(node) for node in problem.nodes]
    picks = np.indices(sizes)
    rows = sum(node[pick] for node, pick in zip(problem.nodes, picks, strict=True))
    rows = rows + sum(edge.costs[picks[edge.first], picks[edge.second]] for edge in problem.edges)
    costs = np.asarray(sum(rows[..., list(clock)].max(axis=-1) for clock in problem.clocks))
    for row, limit in problem.limits.items():
        costs[rows[..., row] > limit] = math.inf
    if timeline := problem.timeline:
        usages = np.split(timeline.usages, np.cumsum(sizes)[:-1])
        for moment in range(timeline.intervals.max()):
            live = [node for node, (start, end) in enumerate(timeline.intervals) if start <= moment < end]
            costs[sum(usages[node][picks[node]] for node in live) + 0 * picks[0] > timeline.limit] = math.inf
    return costs
