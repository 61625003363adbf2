"""What operators, tensors and parameters cost in one config. The solver and the simulator both read these."""

import math
from collections.abc import Hashable
from dataclasses import replace

from shardplan.costs.dispatch_time import LAUNCHERS_WITH_DISPATCHERS, Dispatcher, open_dispatchers
from shardplan.graph.analysis.fanout import FAN_OUT
from shardplan.graph.analysis.layer_weights import own_weight
from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.bag_op import TABLE, is_sparse_lookup, rows_bytes
from shardplan.graph.ops.expert_loads import Load
from shardplan.graph.ops.experts_op import WIDTH
from shardplan.graph.ops.factors import Factoring
from shardplan.graph.ops.operators import factoring_of
from shardplan.graph.ops.ring_steps import Ring, RingLoad
from shardplan.graph.ops.visibility import SEGMENT_LENGTHS, Reach
from shardplan.graph.quantization import kept_itemsize
from shardplan.pricing.attention_calls import in_ring
from shardplan.pricing.expert_costs import experts_cost, fastest_way
from shardplan.pricing.expert_moves import RowMoves, routing_of
from shardplan.pricing.mesh_tables import Tables
from shardplan.pricing.operator_cost import OperatorCost as OperatorCost
from shardplan.pricing.operator_cost import PricedCollective as PricedCollective
from shardplan.pricing.operator_kernels import NOTHING, Kernels, Run
from shardplan.pricing.ring_costs import ring_cost
from shardplan.resharding import Layout, PathTable
from shardplan.sharding.caching import cached_by
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.launch import profile_for
from shardplan.sharding.strategy import Strategy, Uses


@cached_by(lambda config: (config.workload, *config.sizes.items()))
def _shared_calls(config: ParallelConfig) -> dict[int, tuple[Call, Factoring]]:
    """By signature. All configs with the same sizes fill one table."""
    return {}


def _overlaps_dispatch(config: ParallelConfig) -> bool:
    return bool(config.workload.expert_counts) and profile_for(config).overlaps_dispatch


def _cost_key(config: ParallelConfig, tables: Tables) -> tuple[Tables, Hashable]:
    ways = config.passes > 1, _overlaps_dispatch(config)
    return tables, (config.workload, config.mesh, ways, *config.sizes.items())


@cached_by(_cost_key)
def _shared_costs(config: ParallelConfig, tables: Tables) -> dict[tuple[int, Uses], OperatorCost]:
    """By decision node and strategy. Configs that differ only in roles, recipe or recompute fill one table."""
    return {}


class Prices:
    def __init__(self, config: ParallelConfig, tables: Tables) -> None:
        self.config, self.tables = config, tables
        self.workload, self.analysis = config.workload, config.workload.analysis
        self.device = config.mesh.device
        self.kernels = Kernels(self.device, self.workload.profile)
        self._calls, self._costs = _shared_calls(config), _shared_costs(config, tables)

    def _factored(self, index: int) -> tuple[Call, Factoring]:
        signature = self.analysis.facts[index].signature
        if signature not in self._calls:
            node = self.analysis.nodes[index]
            call = self.analysis.graph.call(node, self.config.sizes)
            self._calls[signature] = call, factoring_of(node, call)
        return self._calls[signature]

    def call(self, index: int) -> Call:
        return self._factored(index)[0]

    def factoring(self, index: int) -> Factoring:
        return self._factored(index)[1]

    def itemsize(self, index: int) -> int:
        return ITEMSIZE[self.analysis.nodes[index].dtype]

    def paths(self, index: int) -> PathTable:
        staying = () if self.analysis.is_parameter(index) else self.config.data_axes
        return self.tables.paths(self.call(index).shape, self.itemsize(index), staying=staying)

    def elements(self, index: int, layout: Layout) -> int:
        return math.prod(self.tables.shard(self.call(index).shape, layout))

    def streaming_seconds(self, nbytes: float) -> float:
        """Moving bytes within a kernel that handles many tensors at once, so that launches do not count."""
        return nbytes * self.kernels.streaming.seconds_per_byte

    def update_bytes(self, index: int) -> float:
        """What a fused optimizer moves for each element: it reads the gradient, and rewrites the rest."""
        if not self.analysis.facts[index].needs_gradient:
            return 0
        rewritten = self.workload.master_itemsize(index) + self.workload.state_itemsize(index)
        each = self.workload.gradient_itemsize(index) + 2 * rewritten
        return each * self.workload.sparse_shares.get(index, 1)

    def cast_bytes(self, index: int) -> int:
        """What converting one element between the master's type and the computing type moves."""
        master = self.workload.master_itemsize(index)
        return 0 if master == self.itemsize(index) else master + self.itemsize(index)

    def reduce_itemsizes(self, index: int) -> tuple[int, int]:
        """Of a gradient on its way to the accumulator, and from there to the master."""
        master, half = self.workload.gradient_itemsize(index), self.workload.profile.half_reductions
        return (
            master if half == "none" else self.itemsize(index),
            self.itemsize(index) if half == "all" else master,
        )

    def operator(self, index: int, strategy: Strategy) -> OperatorCost:
        key = self.workload.structure.decision_of[index], strategy.uses
        if key not in self._costs:
            self._costs[key] = self._operator(self.workload.structure.decisions[key[0]], strategy)
        return self._costs[key]

    def _operator(self, index: int, strategy: Strategy) -> OperatorCost:
        node, row, facts = self.analysis.nodes[index], self.analysis.rows[index], self.analysis.facts[index]
        if row.is_routed:
            return fastest_way(
                self.ways_of_experts(index, strategy, in_halves=_overlaps_dispatch(self.config))
            )
        call, whole = self.local_call(index, strategy), self.call(index)
        output = work.result_bytes(call)
        if node.is_source:
            return OperatorCost(0, 0, (), (), output, 0, 0, ())
        if axes := self.routing_axes(strategy):
            return self._ring(index, call, axes)

        stash, extra = row.stash_bytes(call), self.kernels.extra_bytes(row, call, facts)
        workspace = row.workspace_bytes(call, facts.operand_gradients) if facts.needs_gradient else 0
        if strategy.axes_of(*self.factoring(index).inner):
            workspace = 0  # the code for split classes makes the gradient in one go
        gradients = tuple(self._gradient_bytes(index, call, slot) for slot in range(len(call.shapes)))
        if node.op == FAN_OUT:
            forward, backward = NOTHING, self._summing(index, output)
        elif self._is_wide_router(index):  # bfloat16 factors forward, and backward TF32 at half that speed
            forward, backward = self.kernels.of(row, replace(call, dtype="bfloat16"), facts, gradients, whole)
            backward = backward._replace(seconds=2 * backward.seconds)
        elif is_sparse_lookup(node):  # its rows of the gradient are the parameter's cost
            forward, backward = self.kernels.of(row, call, facts, (rows_bytes(call), *gradients[1:]), whole)
        else:
            # An embedding adds only the rows that it read. What else a table's gradient takes is the parameter's cost.
            adds_rows = node.kind == "embedding" and self.workload.profile.adds_in_place
            made = (2 * output,) if adds_rows and own_weight(self.analysis, index) is not None else gradients
            forward, backward = self.kernels.of(row, call, facts, made, whole)
        counted_early = self.config.passes > 1 and index in self.workload.pooling.shares
        there, back = [], []
        for exchange in list(row.exchanges(call)) or self._inner_reduction(index, output):
            if axes := self._live_axes(index, strategy, exchange):
                if not (exchange.single_pass and counted_early):
                    there.append(
                        PricedCollective.on(self.config.mesh, exchange.kind, axes, exchange.forward_bytes)
                    )
                if exchange.backward_bytes and facts.needs_gradient:
                    back.append(
                        PricedCollective.on(self.config.mesh, exchange.kind, axes, exchange.backward_bytes)
                    )
        output = int(output * kept_itemsize(self.analysis, index) / self.itemsize(index))
        return OperatorCost(
            forward.seconds,
            backward.seconds,
            tuple(there),
            tuple(back),
            output if row.fusion is None else output * row.fusion.written // row.fusion.chunks,
            stash + extra.stash,
            workspace + extra.backward_workspace,
            gradients,
            forward.calls * self.kernels.host_seconds,
            backward.calls * self.kernels.host_seconds,
            extra.forward_workspace,
        )

    def ways_of_experts(self, index: int, strategy: Strategy, *, in_halves: bool) -> list[OperatorCost]:
        """By each dispatcher that is open: with all tokens together and, if allowed and rows travel, in halves."""
        mesh, axes, call = self.config.mesh, self.routing_axes(strategy), self.local_call(index, strategy)
        needs, fused = self.analysis.facts[index].operand_gradients, bool(self.analysis.rows[index].fusion)
        profile, whole = self.workload.profile, self.call(index)
        counts = (1, 2) if in_halves and axes and not profile.paired_hiding else (1,)
        loads = [Load.fullest(whole, call, mesh.size(axes), pieces) for pieces in counts]
        asked, routing = self.workload.options.asked_dispatcher, routing_of(self.analysis.graph, whole)
        dispatchers = [Dispatcher.ALL_TO_ALL]
        if axes and profile.name in LAUNCHERS_WITH_DISPATCHERS:
            ranks = mesh.size({*axes, *strategy.axes_of(WIDTH)})
            dispatchers = open_dispatchers(asked, mesh.full_cluster, ranks)
        ways = (
            RowMoves(profile.name, each, mesh, axes, routing, load) for each in dispatchers for load in loads
        )
        costs = [experts_cost(self.kernels, profile, moves, needs, fused=fused) for moves in ways]
        return (
            [cost.paired(profile.paired_hiding) for cost in costs] if in_halves and counts == (1,) else costs
        )

    def _ring(self, index: int, call: Call, axes: tuple[int, ...]) -> OperatorCost:
        mesh, row, facts = self.config.mesh, self.analysis.rows[index], self.analysis.facts[index]
        keys = (*call.operand(1)[:2], *self.call(index).operand(1)[2:])
        attrs = {name: item for name, item in call.attrs.items() if name not in SEGMENT_LENGTHS}
        gathered = in_ring(replace(call, shapes=(call.shapes[0], keys, keys), attrs=attrs))
        load = RingLoad(call, Ring(mesh.size(axes), bool(call.attrs.get("is_causal"))))
        runs = self.kernels.of(row, gathered, facts, (), self.call(index))
        return ring_cost(
            self.kernels, mesh, axes, load, Reach.of(self.call(index)), runs, facts.operand_gradients
        )

    def local_call(self, index: int, strategy: Strategy) -> Call:
        """With the fullest device's shapes."""
        whole = self.call(index)
        shapes = tuple(
            None if shape is None or layout is None else self.tables.shard(shape, layout)
            for shape, layout in zip(whole.shapes, strategy.inputs, strict=True)
        )
        return replace(whole, shapes=shapes, shape=self.tables.shard(whole.shape, strategy.output))

    def routing_axes(self, strategy: Strategy) -> tuple[int, ...]:
        """Those over which rows really travel to their experts, or keys and values round a ring."""
        return tuple(axis for axis in strategy.routing_axes if self.config.mesh.shape[axis] > 1)

    def _is_wide_router(self, index: int) -> bool:
        """Megatron multiplies on tensor cores where a router asks for float32."""
        node, workload = self.analysis.nodes[index], self.workload
        is_wide = node.kind == "linear" and node.dtype == "float32" and workload.options.precision != "fp32"
        return is_wide and workload.profile.name == "megatron" and bool(workload.expert_counts)

    def _summing(self, index: int, nbytes: int) -> Run:
        """Adding up the gradients of a tensor's readers. A fused kernel reads them all, and adds as it goes."""
        analysis, apart = self.analysis, 0
        for reader, slot in analysis.readers[index]:
            row = analysis.rows[reader]
            is_fused = row.fusion and (slot in row.fusion.at_hand or row.kernel == "view")
            if analysis.facts[reader].needs_gradient and not is_fused:
                apart += 1
        if (sums := apart - 1) < 1 or not analysis.facts[index].needs_gradient:
            return NOTHING
        if analysis.rows[analysis.roots[index]].fusion:
            return self.kernels.moving(sums * nbytes, 0)
        return self.kernels.moving(3 * sums * nbytes, sums)

    def _gradient_bytes(self, index: int, call: Call, slot: int) -> int | None:
        if not self.analysis.facts[index].operand_gradients[slot]:
            return None
        if slot == TABLE and is_sparse_lookup(self.analysis.nodes[index]):
            return None
        nbytes, row = work.operand_bytes(call, slot), self.analysis.rows[index]
        if (
            self.workload.profile.flat_buffers
            and self.analysis.facts[index].is_weight
            and row.kernel == "view"
        ):
            return 0  # a piece of a fused weight has its gradient in the whole one's
        if row.fusion and row.kernel != "matmul":
            if slot in row.fusion.at_hand or row.fusion.in_place:
                return 0
            if row.kernel != "view" and (row.fusion.chunks > 1 or not row.fusion.written):
                return nbytes // row.fusion.chunks
        same = nbytes == work.result_bytes(call) and call.dtypes[slot] == call.dtype
        return 0 if row.hands_back and (same or self.analysis.nodes[index].kind == "cat") else nbytes

    def _live_axes(self, index: int, strategy: Strategy, exchange: work.InnerCollective) -> tuple[int, ...]:
        axes = tuple(axis for axis in strategy.axes_of(*exchange.factors) if self.config.mesh.shape[axis] > 1)
        uneven = exchange.kind == "permute" and self.call(index).shape[2] % self.config.mesh.size(axes)
        return () if uneven else axes

    def _inner_reduction(self, index: int, nbytes: int) -> list[work.InnerCollective]:
        """A max, min or product finishes by itself: once for the value, and once to count ties or zeros."""
        inner, elements = tuple(self.factoring(index).inner), nbytes // self.itemsize(index)
        return [work.InnerCollective(inner, "all_reduce", size) for size in (nbytes, 8 * elements)]
