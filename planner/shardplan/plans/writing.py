"""Writes a simulated assignment down as a Plan."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardplan.graph.fusion import without_marks
from shardplan.graph.precision import native_dtype
from shardplan.plans import plan as parts
from shardplan.plans.cautions import cautions
from shardplan.plans.confidence import step_seconds_range
from shardplan.plans.findings import Baseline, SolverReport
from shardplan.plans.needs import requirements
from shardplan.plans.plan import Plan
from shardplan.plans.routes import Routes
from shardplan.plans.simulator import Simulation
from shardplan.plans.staging import time_report, with_stages
from shardplan.plans.timeline import SEND, Traffic
from shardplan.plans.words import axis_names, summary
from shardplan.resharding import Layout
from shardplan.strategies.fanout import FAN_OUT
from shardplan.strategies.structure import layer_of

MAX_COLLECTIVES = 20
DECISIONS = ("mesh", "micro_batch", "passes", "recompute", "parameters", "stages", "graph")


def write_plan(
    simulation: Simulation,
    identity: str,
    baselines: Sequence[Baseline],
    solver: SolverReport,
    headroom_bytes: int = 0,
) -> Plan:
    routes, setting, timing = simulation.routes, simulation.setting, simulation.timing
    workload, mesh, options = setting.workload, setting.mesh, setting.workload.options
    graph = replace(workload.graph, symbols=setting.sizes)
    requires = requirements(workload)
    peak_flops = setting.devices * mesh.cluster.device.peak_flops(
        "float8" if "float8" in requires else native_dtype(graph)
    )
    plan = Plan(
        id=identity,
        digest="",
        format=1,
        requires=requires
        + ["experts"] * bool(workload.expert_counts)
        + ["pipeline"] * bool(setting.pipeline),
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
            limit_bytes=setting.limit_bytes,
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
        cluster=setting.cluster.to_dict(),
        mesh=parts.MeshReport(
            shape=list(mesh.full_shape), names=axis_names(setting.roles), data_axes=list(setting.data_axes)
        ),
        micro_batch=setting.micro_batch,
        passes=setting.passes,
        recompute=setting.recompute_text,
        recipe=setting.recipe.to_dict() if setting.recipe and _pins_keep_the_recipe(routes) else None,
        solver=solver,
        baselines=list(baselines),
        warnings=list(cautions(simulation, baselines, solver)),
        block=_block(routes),
        collectives=_collectives(simulation),
        parameters=_parameters(routes),
        stages=[_stage(routes)],
        graph=without_marks(graph).to_dict(),
    )
    plan = with_stages(plan, simulation) if setting.pipeline else plan
    return plan.model_copy(update={"digest": decisions_digest(plan)})


def _pins_keep_the_recipe(routes: Routes) -> bool:
    setting = routes.setting
    for name in setting.workload.pins:
        index = routes.program.index[name]
        stored, computed = routes.assignment.storage(index).layout, _parameter(routes, index).compute_layout
        parallel = Layout.parse(computed, len(stored.dims), len(setting.roles))
        if stored != setting.recipe_layout(parallel):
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
    program, structure = routes.program, routes.structure
    by_site = {
        site: _parameter(routes, i) for site, i in enumerate(structure.sites) if program.is_parameter(i)
    }
    return {program.nodes[index].name: by_site[structure.site_of[index]] for index in program.parameters}


def _parameter(routes: Routes, index: int) -> parts.ParameterPlan:
    storage, readers = routes.assignment.storage(index), routes.program.readers[index]
    computed = routes.assignment.strategy(readers[0][0]).input(readers[0][1]) if readers else storage.layout
    shape = list(routes.prices.call(index).shape)
    return parts.ParameterPlan(
        shape=shape, layout=str(storage.layout), compute_layout=str(computed), zero=storage.zero
    )


def _stage(routes: Routes) -> parts.Stage:
    def texts(layouts: Sequence[Layout | None]) -> list[str | None]:
        return [None if layout is None else str(layout) for layout in layouts]

    numbers: dict[Any, int] = {}
    by_site: dict[tuple[int, bool], int] = {}
    operators = {}
    for index, node in enumerate(routes.program.nodes):
        if node.op == "parameter":
            continue
        chosen = routes.assignment.strategy(index)
        may = chosen.regather or routes.prices.workload.habits.regathers
        key = routes.structure.site_of[index], may and any(route.regathered for route in routes.into(index))
        if key not in by_site:
            by_site[key] = numbers.setdefault(replace(chosen, uses=(), regather=key[1]), len(numbers))
        operators[node.name] = by_site[key]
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
    program, structure = routes.program, routes.structure
    spans = structure.blocks or [range(program.operators[0], len(program.nodes))]
    patterns = [tuple(structure.site_of[index] for index in span) for span in spans]
    pattern, count = Counter(patterns).most_common(1)[0]
    span = spans[patterns.index(pattern)]
    prefix = (layer_of(program.nodes[span[0]].module) or "") if structure.blocks else ""
    modules: dict[str, parts.ModuleLayouts] = {}
    for index in span:
        node, strategy = program.nodes[index], routes.assignment.strategy(index)
        weights = [
            program.roots[s] for _, s in program.edges(index) if program.is_parameter(program.roots[s])
        ]
        if program.facts[index].is_weight or not (weights or program.rows[index].kernel == "attention"):
            continue
        slot = next((slot for slot, source in program.edges(index) if not program.facts[source].is_weight), 0)
        weight = _parameter(routes, weights[0]) if weights else None
        name = (program.nodes[weights[0]].module if weights else node.module).removeprefix(prefix).lstrip(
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
    for (what, site, kind, axes), traffic in simulation.timing.traffic.items():
        if kind == SEND:
            what = f"{what} between stages"
        elif site >= 0:
            node = routes.program.nodes[routes.structure.sites[site]]
            place = re.sub(r"\b\d+\b", "*", node.module) or node.name.removesuffix(
                ":shared" * (node.op == FAN_OUT)
            )
            what = f"{what} of {place}"
        total = merged.setdefault((what, kind, axes, site != -1), Traffic())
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
