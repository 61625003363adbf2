"""Whether a search takes the fused loss unasked. The priced head decides, and for a pipeline a second search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardplan.cluster import Cluster
from shardplan.costs.kernel_time import page_fault_seconds
from shardplan.costs.launcher_profiles import OWN
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph, with_sizes
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops import work
from shardplan.graph.passes.loss_heads import FusedLossPart, loss_heads
from shardplan.graph.sizes import bind_shape
from shardplan.plans.plan import Plan
from shardplan.pricing.operator_kernels import Kernels
from shardplan.sharding.options import Options
from shardplan.sharding.workload import KernelName, Workload, with_kernels

USUAL_TOKENS = 8192
"""A micro-batch that the search chooses seldom has more on a device, unless one sample does."""
NOTABLE_TIME = 0.005
"""Of the model's products."""
NOTABLE_MEMORY = 0.02
"""Of the limit."""
PLAIN_MARGIN = 0.01
"""Where the fused loss is leaner, a pipeline gives it up only to be faster by this."""


def fused_loss_helps(options: Options, cluster: Cluster, graph: Graph) -> bool:
    """Whether it makes a likely micro-batch notably faster or leaner."""
    if (
        options.launcher
        or options.inference
        or "eager" in graph.origin
        or not (ways := list(loss_heads(graph)))
    ):
        return False
    kernels, way = Kernels(cluster.device, OWN), ways[0]
    likely = with_sizes(
        graph, batch=options.micro_batch or _samples(options, cluster, graph), seq=options.seq
    )
    plain = _head_alone(graph, way)
    both = AnalyzedGraph(plain), AnalyzedGraph(with_kernels(plain, [KernelName.FUSED_LOSS], OWN))
    before, after = (_seconds(kernels, each, likely) for each in both)
    calls = (graph.call(node, likely) for node in graph.nodes if node.kind == "linear")
    products = kernels.arithmetic_seconds(3 * sum(map(work.matmul_flops, calls)), way[0].dtype)
    logits = work.first_operand_bytes(graph.call(way[-1], likely))
    # The logits, the log-probabilities and their gradients, were the device's whole share one micro-batch.
    before += page_fault_seconds(cluster.device, [logits * (1 if options.micro_batch else 2)] * 4)
    if before - after > NOTABLE_TIME * products:
        return True
    head = both[1].index[way[0].name]
    extra = kernels.extra_bytes(both[1].rows[head], graph.call(way[0], likely), both[1].facts[head])
    limit = options.memory_limit or cluster.device.memory_bytes
    # The plain loss peaks with the log-probabilities, their gradient and that of the logits.
    return 3 * logits - extra.stash - extra.forward_workspace > NOTABLE_MEMORY * limit


def may_hinder_pipeline(plan: Plan, options: Options) -> bool:
    """Whether a search without the loss that was fused unasked is worth its time.

    The kernel does the head's backward in forward. The other stages wait for that, and it fills no bubble.
    """
    is_unasked = KernelName.FUSED_LOSS in plan.requires and not options.fused_loss
    return is_unasked and plan.pipeline is not None and not (plan.solver.interrupted or plan.solver.timed_out)


def is_faster(plan: Plan, than: Plan) -> bool:
    margin = PLAIN_MARGIN if plan.memory.peak_bytes > than.memory.peak_bytes else 0
    return plan.fits and plan.step_seconds < than.step_seconds * (1 - margin)


def parts_head_from_loss(workload: Workload, plan: Plan) -> bool:
    """Whether a reshard or a layer's edge lies inside a fused loss, which then could not run as it was priced."""
    analysis, structure = workload.analysis, workload.structure
    for index, row in enumerate(analysis.rows):
        if isinstance(row.fusion, FusedLossPart) and row.kernel != "matmul":
            pair = analysis.sources[index][0], index
            if len({(structure.group_of[each], structure.block_of.get(each)) for each in pair}) > 1:
                return True
            names = [analysis.nodes[each].name for each in pair]
            maker, reader = (
                next(s.strategies[s.operators[name]] for s in plan.stages if name in s.operators)
                for name in names
            )
            if maker.output != reader.inputs[0] or (
                analysis.facts[index].needs_gradient and maker.output_gradient != reader.input_gradients[0]
            ):
                return True
    return False


def _samples(options: Options, cluster: Cluster, graph: Graph) -> int:
    """Half of a device's share of the batch, since a step often has several micro-batches."""
    seq = with_sizes(graph, seq=options.seq).get("seq", 1)
    batch = options.batch or (options.batch_tokens or 0) // seq or graph.symbols.get("batch", 1)
    return max(min(batch // (2 * cluster.devices), USUAL_TOKENS // seq), 1)


def _head_alone(graph: Graph, way: Sequence[Node]) -> Graph:
    """A graph of just these nodes. The head's input comes from a weight, so that it has a gradient."""
    head, loss = way[0], way[-1]
    sources = [
        node if node.op == "parameter" else Node(node.name, op, (), node.shape, node.dtype)
        for op, names in (("parameter", head.operands), ("input", loss.operands[1:]))
        for node in map(graph.by_name.__getitem__, names)
    ]
    return replace(graph, nodes=(*sources, *way), loss=loss.name, outputs=(), updates={}, origin={})


def _seconds(kernels: Kernels, analysis: AnalyzedGraph, sizes: Mapping[str, int]) -> float:
    seconds = 0.0
    for index in analysis.operators:
        row, facts, node = analysis.rows[index], analysis.facts[index], analysis.nodes[index]
        call = analysis.graph.call(node, sizes)
        gradients = [
            work.operand_bytes(call, slot) * need for slot, need in enumerate(facts.operand_gradients)
        ]
        if row.hands_back and gradients[0] == work.result_bytes(call):
            gradients = [0]
        seconds += sum(run.seconds for run in kernels.of(row, call, facts, gradients, call))
        if (
            node.kind == "linear" and row.fusion and gradients[1]
        ):  # a plain layer adds to its gradient in place
            weight = bind_shape(analysis.graph.by_name[node.operands[1]].shape, sizes)
            seconds += kernels.moving(2 * 4 * math.prod(weight)).seconds
    return seconds
