"""The kernels that a plan was priced with and that shardplan's own runtime does not have."""

from dataclasses import replace

from shardplan.costs.launcher_profiles import profile_of
from shardplan.errors import InputError
from shardplan.graph.analysis.fanout import FAN_OUT, RESULT
from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading, options_of
from shardplan.pricing.prices import Prices
from shardplan.pricing.routes import Routes
from shardplan.sharding.options import Options
from shardplan.sharding.recipe import Recipe, parse_recipe
from shardplan.sharding.workload import Workload, with_kernels

FLAGS = {"compile": "--compile", "fused-loss": "--fused-loss", "float8": "--precision fp8"}


def asked_for(options: Options) -> list[str]:
    asked = options.compile, bool(options.fused_loss), options.precision == "fp8"
    return [name for name, wanted in zip(FLAGS, asked, strict=True) if wanted]


def requirements(workload: Workload) -> list[str]:
    """The kernels that were asked for and that the model has a use for."""
    fusions = [row.fusion for row in workload.analysis.rows if row.fusion]
    used = {
        "compile": bool(fusions),
        "fused-loss": any(fusion.chunks > 1 for fusion in fusions),
        "float8": any(node.attrs.get("float8") for node in workload.analysis.nodes),
    }
    return [name for name in asked_for(workload.options) if used[name]]


def spell(names: list[str]) -> str:
    return " and ".join(FLAGS[name] for name in names)


def refuse_unrunnable(plan: Plan) -> None:
    if names := [name for name in plan.requires if name in FLAGS]:
        raise InputError(
            f"This plan counts on {spell(names)}, which shardplan's runtime does not do: it would be slower and "
            "might not fit. Export it for a launcher, or plan again without."
        )


def priced_routes(plan: Plan) -> Routes:
    """The routes that give a plan's own figures. A plain Reading gives those of shardplan's runtime."""
    options = options_of(plan)
    plain = Reading(plan, _marked(Graph.from_dict(plan.graph), options)).routes()
    workload = replace(plain.config.workload, profile=profile_of(options.launcher, options.overlap))
    recipe = Recipe(**parse_recipe(plan.recipe)) if plan.recipe else None
    config = replace(plain.config, workload=workload, priced_recipe=recipe)
    return Routes(Prices(config, plain.prices.tables), replace(plain.sharding, config=config))


def _marked(graph: Graph, options: Options) -> Graph:
    """Planning marks a graph before it adds fan-outs and results, so those are taken out for the marking."""
    sources: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        if node.op in (FAN_OUT, RESULT):
            sources[node.name] = sources[node.operands[0]]
        else:
            sources[node.name] = node.name
            nodes.append(replace(node, inputs=tuple(name and sources[name] for name in node.inputs)))
    outputs = tuple(sources[name] for name in graph.results)
    bare = replace(graph, nodes=tuple(nodes), loss=sources[graph.loss], outputs=outputs, updates={})
    marked = with_kernels(bare, options).by_name
    return replace(graph, nodes=tuple(replace(n, attrs=marked.get(n.name, n).attrs) for n in graph.nodes))
