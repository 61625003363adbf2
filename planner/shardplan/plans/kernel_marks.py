"""A plan stores its graph without marks. This puts back those of the kernels that it requires."""

from collections.abc import Collection
from dataclasses import replace

from shardplan.costs.launcher_profiles import OWN, LauncherProfile
from shardplan.graph.analysis.fanout import FAN_OUT, RESULT
from shardplan.graph.graph import Graph
from shardplan.graph.passes.fusion import MARKS
from shardplan.sharding.workload import KernelName, with_kernels


def marked(graph: Graph, requires: Collection[str], profile: LauncherProfile = OWN) -> Graph:
    """A graph that has marks keeps them."""
    has_kernels = profile.fused_kernels or profile.in_place_loss or any(n in requires for n in KernelName)
    if not has_kernels or any(mark in node.attrs for node in graph.nodes for mark in MARKS):
        return graph
    # Planning marks a graph before it adds fan-outs and results, so those are taken out for the marking.
    sources: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        if node.op in (FAN_OUT, RESULT):
            sources[node.name] = sources[node.operands[0]]
        else:
            sources[node.name] = node.name
            nodes.append(node.reading(tuple(name and sources[name] for name in node.inputs)))
    outputs = tuple(sources[name] for name in graph.results)
    bare = replace(graph, nodes=tuple(nodes), loss=sources[graph.loss], outputs=outputs, updates={})
    found = with_kernels(bare, requires, profile).by_name
    return graph.mapped(lambda node: replace(node, attrs=found.get(node.name, node).attrs))
