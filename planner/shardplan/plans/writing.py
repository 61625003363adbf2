"""Writes a simulated assignment down as a Plan."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardplan.graph.analysis.fanout import FAN_OUT
from shardplan.graph.analysis.structure import layer_of
from shardplan.graph.passes.fusion import without_marks
from shardplan.graph.passes.precision import native_dtype
from shardplan.plans import plan as parts
from shardplan.plans.confidence import step_seconds_range
from shardplan.plans.findings import Baseline, SolverReport
from shardplan.plans.needs import requirements
from shardplan.plans.plan import Plan
from shardplan.plans.plan_warnings import cautions
from shardplan.plans.staging import time_report, with_stages
from shardplan.plans.summary import summary
from shardplan.pricing.routes import Routes
from shardplan.resharding import Layout
from shardplan.simulator.simulation import Simulation
from shardplan.simulator.traffic_counts import HIDDEN, Traffic
from shardplan.step.ir import SEND

MAX_COLLECTIVES = 20
DECISIONS = ("mesh", "micro_batch", "passes", "recompute", "parameters", "stages", "graph")


def write_plan(
    simulation: Simulation,
    identity: str,
    baselines: Sequence[Baseline],
    solver: SolverReport,
    headroom_bytes: int = 0,
) -> Plan:
    routes, config, timing = simulation.routes, simulation.config, simulation.timing
    workload, mesh, options = config.workload, config.mesh, config.workload.options
    graph = replace(workload.graph, symbols=config.sizes)
    requires = requirements(workload)
    peak_flops = config.devices * mesh.cluster.device.peak_flops(
        "float8" if "float8" in requires else native_dtype(graph)
    )
    names = [
        f"{role}{a}" if config.roles.count(role) > 1 else role.value for a, role in enumerate(config.roles)
    ]
    plan = Plan(
        id=identity,
        digest="",
        format=1,
        requires=requires + ["experts"] * bool(workload.expert_counts) + ["pipeline"] * bool(config.pipeline),
        summary=summary(routes),
        fits=simulation.fits,
        step_seconds=timing.step_seconds,
        step_seconds_range=step_seconds_range(simulation),
        tokens_per_second=workload.batch * (workload.tokens_per_sample or 1) / timing.step_seconds,
        mfu=simulation.model_flops / peak_flops / timing.step_seconds,
        time=time_report(timing),
        memory=parts.MemoryReport(
            peak_bytes=simulation.peak.nbytes,
            reserve_bytes=mesh.cluster.device.reserve_bytes,
            limit_bytes=config.limit_bytes,
            headroom_bytes=headroom_bytes,
            breakdown=simulation.peak.breakdown,
        ),
        workload=parts.WorkloadReport(
            model=graph.name,
            parameter_count=graph.parameter_count,
            batch=workload.batch,
            seq=workload.tokens_per_sample,
            precision=options.precision,
            optimizer=options.optimizer,
            assumed=["batch"] * (options.batch is None)
            + ["seq"] * (options.seq is None and "seq" in graph.symbols and bool(workload.tokens_per_sample)),
        ),
        options=options.model_dump(mode="json", exclude_defaults=True),
        cluster=config.cluster.to_dict(),
        mesh=parts.MeshReport(shape=list(mesh.full_shape), names=names, data_axes=list(config.data_axes)),
        micro_batch=config.micro_batch,
        passes=config.passes,
        recompute=config.recompute_text,
        recipe=config.recipe.to_dict() if config.recipe and _pins_keep_the_recipe(routes) else None,
        solver=solver,
        baselines=list(baselines),
        warnings=list(cautions(simulation, baselines, solver)),
        block=_block(routes),
        collectives=_collectives(simulation),
        parameters=_parameters(routes),
        stages=[_stage(routes)],
        graph=without_marks(graph).to_dict(),
    )
    plan = with_stages(plan, simulation) if config.pipeline else plan
    return plan.model_copy(update={"digest": decisions_digest(plan)})


def _pins_keep_the_recipe(routes: Routes) -> bool:
    config = routes.config
    for name in config.workload.pins:
        index = routes.analysis.index[name]
        stored, computed = routes.sharding.storage(index).layout, _parameter(routes, index).compute_layout
        parallel = Layout.parse(computed, len(stored.dims), len(config.roles))
        if stored != config.recipe_layout(parallel):
            return False
    return True


def decisions_digest(plan: Plan) -> str:
    decisions = plan.model_dump(mode="json", include=set(DECISIONS) - {"graph"})
    return digest_of(
        [decisions | {"graph": plan.graph}, plan.workload.precision]
    )  # the graph is JSON already


def digest_of(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _parameters(routes: Routes) -> dict[str, parts.ParameterPlan]:
    analysis, structure = routes.analysis, routes.structure
    by_decision = {
        decision: _parameter(routes, i)
        for decision, i in enumerate(structure.decisions)
        if analysis.is_parameter(i)
    }
    return {
        analysis.nodes[index].name: by_decision[structure.decision_of[index]] for index in analysis.parameters
    }


def _parameter(routes: Routes, index: int) -> parts.ParameterPlan:
    storage, readers = routes.sharding.storage(index), routes.analysis.readers[index]
    computed = routes.sharding.strategy(readers[0][0]).input(readers[0][1]) if readers else storage.layout
    shape = list(routes.prices.call(index).shape)
    return parts.ParameterPlan(
        shape=shape, layout=str(storage.layout), compute_layout=str(computed), zero=storage.zero
    )


def _stage(routes: Routes) -> parts.Stage:
    def texts(layouts: Sequence[Layout | None]) -> list[str | None]:
        return [None if layout is None else str(layout) for layout in layouts]

    numbers: dict[Any, int] = {}
    by_decision: dict[tuple[int, bool], int] = {}
    operators = {}
    for index, node in enumerate(routes.analysis.nodes):
        if node.op == "parameter":
            continue
        chosen = routes.sharding.strategy(index)
        may = chosen.regather or routes.prices.workload.profile.regathers
        key = (
            routes.structure.decision_of[index],
            may and any(route.regathered for route in routes.into(index)),
        )
        if key not in by_decision:
            by_decision[key] = numbers.setdefault(replace(chosen, uses=(), regather=key[1]), len(numbers))
        operators[node.name] = by_decision[key]
    strategies = [
        parts.OperatorPlan(
            inputs=texts(strategy.inputs),
            input_gradients=texts(strategy.input_gradients),
            output=str(strategy.output),
            output_gradient=str(strategy.output_gradient),
            regather=strategy.regather,
        )
        for strategy in numbers
    ]
    return parts.Stage(strategies=strategies, operators=operators)


def _block(routes: Routes) -> parts.BlockReport:
    """The commonest block, or the whole model if it has none: each module with a weight or attention."""
    analysis, structure = routes.analysis, routes.structure
    spans = structure.blocks or [range(analysis.operators[0], len(analysis.nodes))]
    patterns = [tuple(structure.decision_of[index] for index in span) for span in spans]
    pattern, count = Counter(patterns).most_common(1)[0]
    span = spans[patterns.index(pattern)]
    prefix = (layer_of(analysis.nodes[span[0]].module) or "") if structure.blocks else ""
    modules: dict[str, parts.ModuleLayouts] = {}
    for index in span:
        node, strategy = analysis.nodes[index], routes.sharding.strategy(index)
        weights = [
            analysis.roots[s] for _, s in analysis.edges(index) if analysis.is_parameter(analysis.roots[s])
        ]
        if analysis.facts[index].is_weight or not (weights or analysis.rows[index].kernel == "attention"):
            continue
        slot = next(
            (slot for slot, source in analysis.edges(index) if not analysis.facts[source].is_weight), 0
        )
        weight = _parameter(routes, weights[0]) if weights else None
        name = (analysis.nodes[weights[0]].module if weights else node.module).removeprefix(prefix).lstrip(
            "."
        ) or node.name
        modules.setdefault(
            name,
            parts.ModuleLayouts(
                module=name,
                stored=weight.layout if weight else None,
                computed=weight.compute_layout if weight else None,
                input=str(strategy.input(slot)),
                output=str(strategy.output),
            ),
        )
    return parts.BlockReport(name=prefix, count=count, modules=list(modules.values()))


def _collectives(simulation: Simulation) -> list[parts.CollectiveReport]:
    routes = simulation.routes
    merged: dict[tuple[str, str, tuple[int, ...], bool], Traffic] = {}
    for (what, decision, kind, axes), traffic in simulation.traffic.items():
        if kind == SEND:
            what = f"{what} between stages"
        elif decision >= 0:
            node = routes.analysis.nodes[routes.structure.decisions[decision]]
            place = re.sub(r"\b\d+\b", "*", node.module) or node.name.removesuffix(
                ":shared" * (node.op == FAN_OUT)
            )
            what = f"{what} of {place}"
        total = merged.setdefault((what, kind, axes, decision != HIDDEN), Traffic())
        total.calls, total.nbytes, total.seconds = (
            total.calls + traffic.calls,
            total.nbytes + traffic.nbytes,
            total.seconds + traffic.seconds,
        )
    return [
        parts.CollectiveReport(
            what=what,
            kind=kind,
            axes=list(axes),
            calls=t.calls,
            bytes=t.nbytes,
            seconds=t.seconds,
            blocking=blocking,
        )
        for (what, kind, axes, blocking), t in sorted(merged.items(), key=lambda item: -item[1].seconds)[
            :MAX_COLLECTIVES
        ]
    ]
