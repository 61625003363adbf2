"""A plan made small enough for this machine, with its strategies kept."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from shardplan.cluster import load_cluster
from shardplan.errors import InputError
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph
from shardplan.graph.analysis.slot_dims import slot_symbols
from shardplan.graph.analysis.structure import structure
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.experts_op import CHOSEN, UP, expert_nodes
from shardplan.inputs.shapes import format_shape
from shardplan.plans.plan import ChunkPlan, OperatorPlan, Plan, SavedTensorsPlan, Stage
from shardplan.plans.reading import Reading
from shardplan.plans.writing import write_plan
from shardplan.resharding import Layout
from shardplan.sharding.pipeline import Schedule
from shardplan.sharding.recompute import WORDS
from shardplan.simulator.simulation import simulate_routes
from shardplan.validation.rebuilding import SMALL_SEQ, small_model

MOST_PARAMETERS = 40_000_000
MOST_UNSHRINKABLE_PARAMETERS = 150_000_000
MOST_FLOPS = 3e11
MOST_BYTES = 6 << 30
MOST_ROUTED_TOKENS = 8192
"""To settle ties, each token's scores are held against those of all others."""


@dataclass(frozen=True)
class Scaled:
    plan: Plan
    changes: list[str]
    """What was made smaller. It is empty if the plan runs as it is."""
    notes: list[str]


def scaled(plan: Plan, reading: Reading, ranks: int, *, may_shrink_model: bool) -> Scaled:
    graph, shape = reading.graph, tuple(plan.mesh.shape)
    too_heavy = graph.parameter_count > MOST_PARAMETERS and may_shrink_model and "config" in graph.origin
    if not too_heavy and graph.parameter_count > MOST_UNSHRINKABLE_PARAMETERS:
        raise InputError(
            f"{graph.name} has {graph.parameter_count:,} parameters, and only a Hugging Face model can be "
            "made smaller. Use --dry-run, run `validate` under torchrun on the real cluster, or plan a smaller version."
        )
    flops = simulate_routes(reading.routes()).model_flops
    if (
        math.prod(shape) <= ranks
        and not too_heavy
        and flops <= MOST_FLOPS
        and plan.memory.peak_bytes * math.prod(shape) <= MOST_BYTES
        and _routed_tokens(plan, reading) <= MOST_ROUTED_TOKENS
    ):
        return Scaled(plan, [], [])
    small = _small_mesh(plan, reading, ranks)
    stages = small[0] if plan.pipeline else 1
    changes = [f"mesh {format_shape(shape)} to {format_shape(small)}"] if small != shape else []
    if too_heavy:
        graph = small_model(plan, graph, _chunk_count(plan, stages), math.prod(small) // stages)
        changes.append(f"{reading.graph.parameter_count:,} parameters to {graph.parameter_count:,}")
    data_ranks = math.prod(small[axis] for axis in plan.mesh.data_axes)
    micro_batch = min(plan.micro_batch, 2 * (math.prod(small) if _splits_samples_alone(reading) else 1))
    sizes, micro_batches = dict(graph.symbols), _micro_batch_count(plan, stages)
    for symbol in sizes.keys() & {"batch"} if slot_symbols(graph) else sizes:  # the text must hold the images
        length = min(reading.graph.symbols.get(symbol, SMALL_SEQ), SMALL_SEQ)
        wanted = micro_batch * data_ranks if symbol == "batch" else length
        sizes[symbol] = sizes[symbol] if graph.broken_guard({**sizes, symbol: wanted}) else wanted
    samples = sizes.get("batch", reading.analysis.example_batch)
    result, lost = _transferred(
        plan, reading.graph, replace(graph, symbols=sizes), small, samples, micro_batches
    )
    before, after = _sizes(plan, reading.graph), _sizes(result, graph)
    changes += [f"{name} {old:,} to {after[name]:,}" for name, old in before.items() if old != after[name]]
    unsplit = (axis for axis, size in enumerate(small) if size == 1 < shape[axis])
    notes = [f"Mesh axis {axis} was not split, for want of ranks." for axis in unsplit]
    if lost:
        notes.append(f"{lost} operators could not keep their strategy at the smaller size.")
    return Scaled(result, changes, notes)


def _splits_samples_alone(reading: Reading) -> bool:
    """Whether a lone model axis splits the samples in some layer. Its ranks then need as many as a data axis's."""
    routes = reading.routes()
    return routes.config.has_lone_model_axis and any(
        routes.splits_samples(index, axis)
        for index in routes.analysis.operators
        for axis, size in enumerate(routes.config.mesh.shape)
        if size > 1
    )


def _sizes(plan: Plan, graph: Graph) -> dict[str, int | None]:
    """Returns the sizes that a report names if they have changed."""
    sizes = {"batch": plan.workload.batch, "sequence": plan.workload.seq}
    if plan.pipeline:
        blocks = max(chunk.blocks[1] for stage in plan.stages for chunk in stage.chunks)
        sizes |= {"blocks": blocks, "stages": len(plan.stages), "chunks a stage": plan.pipeline.interleave}
        sizes["passes"] = plan.passes
    if node := next(iter(expert_nodes(graph)), None):
        sizes["experts"] = int(graph.by_name[node.operands[UP]].shape[0])
        sizes["experts a token"] = int(graph.by_name[node.operands[CHOSEN]].shape[-1])
    return sizes


def _routed_tokens(plan: Plan, reading: Reading) -> int:
    """Counts the tokens that a step routes to experts, once in each layer."""
    routes, nodes = reading.routes(), reading.analysis.nodes
    calls = (routes.prices.call(index) for index, node in enumerate(nodes) if node.kind == "experts")
    return plan.passes * sum(math.prod(call.shape[:-1]) for call in calls)


def _small_mesh(plan: Plan, reading: Reading, ranks: int) -> tuple[int, ...]:
    """Gives each axis two devices, or a lone one four. Stages come first, then the experts' axes, the batch's last."""
    shape, routes = plan.mesh.shape, reading.routes()
    if math.prod(shape) <= min(ranks, 4):
        return tuple(shape)
    if plan.pipeline and ranks < 2:
        raise InputError(f"A pipeline needs at least 2 ranks, not {ranks}. Allow more, or use --dry-run.")
    routed = (i for i in reading.structure.decisions if reading.analysis.nodes[i].kind == "experts")
    dispatching = {axis for index in routed for axis in routes.sharding.strategy(index).routing_axes}

    def priority(axis: int) -> tuple[bool, ...]:
        return not plan.pipeline or axis > 0, axis not in dispatching, axis in plan.mesh.data_axes

    small = [1] * len(shape)
    for axis in sorted(range(len(shape)), key=priority):
        if shape[axis] > 1 and 2 * math.prod(small) <= ranks:
            small[axis] = 4 if shape[axis] == math.prod(shape) >= 4 and ranks >= 4 else 2
    return tuple(small)


def _small_stages(plan: Plan, stages: int, blocks: int) -> list[list[ChunkPlan]]:
    """Returns each stage's chunks. A last one with only the head stays so, as does a mix of recomputed blocks."""
    if not plan.pipeline:
        return [[]]
    large = sorted((chunk for stage in plan.stages for chunk in stage.chunks), key=lambda chunk: chunk.blocks)
    schedule = Schedule(plan.schedule)
    count, (head_start, end) = _chunk_count(plan, stages), large[-1].blocks
    if (count, blocks) == (len(large), end):
        return [stage.chunks for stage in plan.stages]
    sharing = count - 1 if head_start == end or blocks < count else count
    edges = [min(math.ceil(number * blocks / sharing), blocks) for number in range(count + 1)]
    kinds = {chunk.recompute for chunk in large if chunk.blocks[0] < chunk.blocks[1]}
    some = "selective" if "selective" in kinds else "1 block"
    alike = kinds.pop() if len(kinds) == 1 and kinds <= set(WORDS) else None
    chunks = [
        ChunkPlan(blocks=span, recompute=alike or (some if number % 2 == 0 and span[0] < span[1] else "none"))
        for number, span in enumerate(pairwise(edges))
    ]
    return [[chunks[n] for n in schedule.chunks_of(stages, len(chunks) // stages, s)] for s in range(stages)]


def _chunk_count(plan: Plan, stages: int) -> int:
    return stages * min(plan.pipeline.interleave, 2) if plan.pipeline else 1


def _micro_batch_count(plan: Plan, stages: int) -> int:
    """Returns enough for forward and backward to alternate on every stage, if they do in the plan."""
    if not plan.pipeline:
        return min(plan.passes, 2)
    if plan.pipeline.interleave == 1:
        return min(plan.passes, stages + 1)
    return stages * min(plan.passes // stages, 2)


def _places(graph: Graph) -> dict[str, Hashable]:
    """Identifies each node by its module, operator and count of earlier like ones, as in a shallower model too."""
    seen: Counter[Hashable] = Counter()
    places: dict[str, Hashable] = {}
    for node in graph.nodes:
        ranks = tuple(name and len(graph.by_name[name].shape) for name in (*node.inputs, node.name))
        kind = node.module, node.kind, ranks, node.name if node.is_source else None
        seen[kind] += 1
        places[node.name] = kind, seen[kind]
    return places


def _saved_alike(
    saved: SavedTensorsPlan, large: Mapping[str, Hashable], small: Mapping[str, Hashable]
) -> SavedTensorsPlan:
    names = {place: name for name, place in small.items()}

    def carried(given: list[str]) -> list[str]:
        return [names[large[name]] for name in given if large.get(name) in names]

    return SavedTensorsPlan(recomputed=carried(saved.recomputed), offloaded=carried(saved.offloaded))


def _operators(plan: Plan) -> dict[str, OperatorPlan]:
    return {name: stage.strategies[at] for stage in plan.stages for name, at in stage.operators.items()}


def _transferred(
    plan: Plan, large: Graph, graph: Graph, mesh: tuple[int, ...], samples: int, micro_batches: int
) -> tuple[Plan, int]:
    """Returns the plan's decisions on another graph and mesh, and how many of them did not carry over."""
    written = _operators(plan)
    decided = {place: written[name] for name, place in _places(large).items() if name in written}
    places = _places(graph)
    nodes = [node for node in graph.nodes if node.op != "parameter"]

    def replicated(node: Node) -> OperatorPlan:
        inputs = [name and str(Layout.replicated(len(graph.by_name[name].shape))) for name in node.inputs]
        output = str(Layout.replicated(len(node.shape)))
        return OperatorPlan(inputs=inputs, input_gradients=inputs, output=output, output_gradient=output)

    wanted = [decided.get(places[node.name]) or replicated(node) for node in nodes]
    data_ranks = math.prod(mesh[axis] for axis in plan.mesh.data_axes)
    operators = {node.name: number for number, node in enumerate(nodes)}
    blocks = len(structure(AnalyzedGraph(graph)).blocks) if plan.pipeline else 0
    stages = _small_stages(plan, mesh[0], blocks)
    sizes = {"batch": samples * micro_batches, "seq": graph.symbols.get("seq")}
    draft = plan.model_copy(
        update={
            "saved_tensors": plan.saved_tensors and _saved_alike(plan.saved_tensors, _places(large), places),
            "cluster": load_cluster(f"cpu:{math.prod(mesh)}").to_dict(),
            "mesh": plan.mesh.model_copy(update={"shape": list(mesh)}),
            "micro_batch": math.ceil(samples / data_ranks),
            "passes": micro_batches,
            "recompute": plan.recompute if plan.recompute in WORDS else "1 block",  # still both kinds
            "workload": plan.workload.model_copy(update=sizes),
            "stages": [Stage(strategies=wanted, operators=operators, chunks=chunks) for chunks in stages],
        }
    )
    result = write_plan(simulate_routes(Reading(draft, graph).routes()), plan.id, [], plan.solver)
    got = _operators(result)
    ignored = {"regather"}
    lost = sum(
        (places[node.name] not in decided and node.op != "constant")
        or got[node.name].model_dump(exclude=ignored) != want.model_dump(exclude=ignored)
        for node, want in zip(nodes, wanted, strict=True)
    )
    return result, lost
