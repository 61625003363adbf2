"""Carries a plan's decisions over to another graph of its model, and solves the nodes that are new."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from shardplan.errors import InputError
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.block_parts import in_parts
from shardplan.graph.analysis.chunks import Seams
from shardplan.graph.analysis.denoising import PROMPTING
from shardplan.graph.analysis.fanout import FAN_OUT, RESULT
from shardplan.graph.analysis.structure import Structure, structure
from shardplan.graph.graph import Graph
from shardplan.graph.ops.bag_op import BAG_LOOKUP
from shardplan.graph.ops.opaque_op import OPAQUE, OPAQUE_RESULT
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.plans.writing import write_plan
from shardplan.pricing.chunking import all_chunks
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.prices import Prices
from shardplan.search.objective.amounts import Amounts
from shardplan.search.objective.formulation import formulate, simulated_within, with_limit
from shardplan.search.objective.space import Choices, node_strategies
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import Strategy, Uses, derive, possible_uses
from shardplan.simulator.simulation import simulate
from shardplan.solver import solve

SOLVER_SECONDS = 30
GAP = 0.005


def places(analysis: AnalyzedGraph, *, shaped: bool = True) -> list[Hashable]:
    """Each node by its module, operator and shape, and how many like it came before: alike in similar graphs."""
    seen: Counter[Hashable] = Counter()
    found: list[Hashable] = []
    for node, sources in zip(analysis.nodes, analysis.sources, strict=True):
        if node.op in (FAN_OUT, RESULT):
            found.append((node.op, found[sources[0]]))
            continue
        shape = node.shape if shaped else len(node.shape)
        kind = node.name if node.is_source else (node.module, node.kind, shape)
        seen[kind] += 1
        found.append((kind, seen[kind]))
    return found


def _places(reading: Reading, analysis: AnalyzedGraph) -> list[Hashable]:
    """A diffusion model's plan was made for one latent and one text, and serves any others."""
    return places(analysis, shaped=PROMPTING not in reading.graph.origin)


def refit(reading: Reading, graph: Graph, storages: Mapping[str, Storage]) -> Plan:
    """The plan for `graph` on the same mesh and stages, with the parameters stored as they are."""
    sizes = {name: reading.graph.symbols.get(name, size) for name, size in graph.symbols.items()}
    analysis = AnalyzedGraph(graph if graph.broken_guard(sizes) else replace(graph, symbols=sizes))
    routes = reading.routes()
    planned = {
        place: routes.sharding.strategy(index)
        for index, place in enumerate(_places(reading, reading.analysis))
        if reading.analysis.nodes[index].op not in ("parameter", OPAQUE, OPAQUE_RESULT)
        and reading.analysis.nodes[index].kind
        != BAG_LOOKUP  # it follows its table, which may have become sparse
    }
    carried = [planned.get(place) for place in _places(reading, analysis)]
    folded = structure(analysis, storages)
    by_decision = _by_decision(folded, carried)
    if any(len(found) > 1 for found in by_decision.values()):
        labels: dict[str, Hashable] = dict(zip(analysis.index, carried, strict=True))
        folded = structure(analysis, {**labels, **storages})
        by_decision = _by_decision(folded, carried)
    if reading.plan.cuts_inside_blocks:
        folded = in_parts(analysis, folded)
    config = _config(reading, analysis, folded)
    prices = Prices(config, Tables(config.mesh))
    options: list[Choices] = [
        [storages[analysis.nodes[index].name]]
        if analysis.is_parameter(index)
        else _carried(prices, index, by_decision[decision]) or node_strategies(prices, index)
        for decision, index in enumerate(folded.decisions)
    ]
    formulation, plan = formulate(prices, Amounts(prices, options)), reading.plan
    limit, solved = config.tensor_limit_bytes, partial(solve, time_limit=SOLVER_SECONDS, gap=GAP)
    # The plan's headroom stays free if it can. If nothing fits at all, whoever runs the result says so.
    for nbytes in dict.fromkeys([limit - plan.memory.headroom_bytes, limit, math.inf]):
        problem = with_limit(formulation.problem, nbytes)
        run = simulated_within(problem, nbytes, solved, lambda c: simulate(prices, formulation.sharding(c)))
        if run and run.charged_bytes <= nbytes:
            return write_plan(run, plan.id, [], plan.solver)
    raise AssertionError("without a limit there is always a choice")


def _by_decision(folded: Structure, carried: list[Strategy | None]) -> dict[int, set[tuple[Uses, bool]]]:
    found = defaultdict(set)
    for decision, strategy in zip(folded.decision_of, carried, strict=True):
        if strategy:
            found[decision].add((strategy.uses, strategy.regather))
    return found


def _carried(prices: Prices, index: int, found: set[tuple[Uses, bool]]) -> list[Strategy]:
    """The planned strategy, if it is one that this node can take."""
    for uses, regather in found:
        factoring = prices.factoring(index)
        if set(uses) <= set(possible_uses(factoring, prices.analysis.rows[index], prices.call(index))):
            strategy = derive(factoring, uses, prices.config.mesh.shape)
            return [replace(strategy, regather=regather)] if strategy else []
    return []


def _config(reading: Reading, analysis: AnalyzedGraph, folded: Structure) -> ParallelConfig:
    planned = reading.routes().config
    seq = None if PROMPTING in reading.graph.origin else planned.workload.seq
    workload = replace(planned.workload, analysis=analysis, structure=folded, seq=seq)
    blocks = len(planned.workload.structure.blocks)
    names = (
        dict(zip(_places(reading, reading.analysis), reading.analysis.index, strict=True))
        if planned.saved
        else {}
    )
    pairs = zip(_places(reading, analysis), analysis.index, strict=True) if names else ()
    return replace(
        planned,
        saved=planned.saved.renamed((names[place], name) for place, name in pairs if place in names),
        workload=workload,
        symbols=tuple(analysis.graph.symbols.items()),
        recompute=_resized(planned.recompute, blocks, len(folded.blocks)),
        pipeline=planned.pipeline and _pipeline(planned, workload.seams),
    )


def _resized(recompute: Recompute, before: int, now: int) -> Recompute:
    return replace(recompute, blocks=now if recompute.blocks == before > 0 else min(recompute.blocks, now))


def _pipeline(planned: ParallelConfig, seams: Seams) -> Pipeline:
    """Cut so that each block is with its weights."""
    assert planned.pipeline is not None
    analysis, folded = seams.analysis, seams.structure
    first_chunk: dict[str, int] = {}
    for number, chunk in enumerate(all_chunks(planned)):
        for index in chunk.parameters:
            first_chunk.setdefault(chunk.nodes[index].name, number)
    chunk_of = [0]
    for block in folded.blocks:
        weights = (analysis.nodes[analysis.roots[s]].name for index in block for s in analysis.sources[index])
        chunk_of.append(max([chunk_of[-1], *(first_chunk.get(name, 0) for name in weights)]))
    cuts = tuple(bisect_left(chunk_of[1:], number) for number in range(1, planned.pipeline.chunk_count))
    pipeline = replace(planned.pipeline, cuts=cuts, blocks=len(folded.blocks))
    if seams.obstacle or not (cuts[0] or seams.has_embedding):
        raise InputError(
            f"it cannot be cut into the plan's stages: {seams.obstacle or 'one would have no layer'}"
        )
    each = zip(pipeline.recomputes, planned.pipeline.spans, pipeline.spans, strict=True)
    return replace(
        pipeline,
        recompute=_resized(pipeline.recompute, planned.pipeline.longest, pipeline.longest),
        recomputes=tuple(_resized(recompute, len(before), len(now)) for recompute, before, now in each),
    )
