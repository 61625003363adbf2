"""A plan for a model, renamed for a wrapper that holds the model as a submodule and computes its loss."""

from collections.abc import Collection
from dataclasses import replace

from shardplan.graph.analysis.denoising import PROMPTING
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.plans.plan import Plan, SavedTensorsPlan


def fitted_to(plan: Plan, trained: Collection[str]) -> Plan:
    """A diffusers model has no loss, so its plan also serves a module that has it among these trained parameters."""
    if PROMPTING not in plan.graph.get("origin", {}):
        return plan
    names, wanted = set(trained), plan.parameters
    for name in sorted(wanted, key=len, reverse=True):  # a short name may also end the names of others
        prefixes = [each.removesuffix(name) for each in names if each == name or each.endswith(f".{name}")]
        if counts := {
            prefix: sum(prefix + other in names for other in wanted) for prefix in sorted(prefixes)
        }:
            best = max(counts, key=counts.__getitem__)
            return nested(plan, best) if best else plan
    return plan


def nested(plan: Plan, prefix: str) -> Plan:
    """The same decisions, with `prefix` before the name of every module, parameter and buffer."""
    graph = Graph.from_dict(plan.graph)
    state = {node.name for node in graph.nodes if node.op in ("parameter", "buffer")}

    def renamed(name: str) -> str:
        """A fan-out or a result is named after its tensor."""
        return prefix + name if name.partition(":")[0] in state else name

    def module(path: str) -> str:
        return (prefix + path).rstrip(".")

    def moved(node: Node) -> Node:
        inputs = tuple(name and renamed(name) for name in node.inputs)
        return replace(node, name=renamed(node.name), inputs=inputs, module=module(node.module))

    origin = dict(graph.origin)
    origin["tied"] = {prefix + alias: prefix + name for alias, name in origin.get("tied", {}).items()}
    origin["opaque"] = {module(path): cause for path, cause in origin.get("opaque", {}).items()}
    updates = {renamed(target): renamed(value) for target, value in graph.updates.items()}
    graph = replace(graph.mapped(moved), loss=renamed(graph.loss), updates=updates, origin=origin)
    stages = [
        stage.model_copy(update={"operators": {renamed(name): at for name, at in stage.operators.items()}})
        for stage in plan.stages
    ]
    saved = plan.saved_tensors and SavedTensorsPlan(
        recomputed=list(map(renamed, plan.saved_tensors.recomputed)),
        offloaded=list(map(renamed, plan.saved_tensors.offloaded)),
    )
    parameters = {prefix + name: each for name, each in plan.parameters.items()}
    return plan.model_copy(
        update={"graph": graph.to_dict(), "stages": stages, "saved_tensors": saved, "parameters": parameters}
    )
