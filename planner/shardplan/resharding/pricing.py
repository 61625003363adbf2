"""The cost of every edge of the step graph, for one tensor on one mesh."""

from functools import cached_property, lru_cache

import numpy as np

from shardplan.cluster import MAX_AXES, Mesh
from shardplan.cluster.hardware import COLLECTIVES
from shardplan.costs.collective_time import linear_costs
from shardplan.resharding.exchange import spread_axes
from shardplan.resharding.shortest import Floats, ShortestPaths
from shardplan.resharding.stepgraph import StepGraph, axes_of, mask_of, step_graph
from shardplan.resharding.steps import STEP_KINDS, Step
from shardplan.resharding.universe import Universe


@lru_cache(maxsize=256)
def _cost_table(mesh: Mesh) -> tuple[Floats, Floats]:
    """By algorithm, kind and axes, latency and seconds a byte; and the buffer, in shards before and after.

    A collective with fewer algorithms than another repeats its last, which is the fastest at streaming.
    """
    masks = range(1 << len(mesh.shape))
    offers = {(kind, mask): linear_costs(mesh, kind, axes_of(mask)) for kind in COLLECTIVES for mask in masks}
    most = max(map(len, offers.values()))
    prices = np.zeros((2, most, len(STEP_KINDS), len(masks)))
    shards = np.zeros((2, len(STEP_KINDS), len(masks)))
    for (kind, mask), found in offers.items():
        k, members = STEP_KINDS.index(kind), mesh.size(axes_of(mask))
        prices[:, :, k, mask] = np.transpose(found + found[-1:] * (most - len(found)))
        shards[:, k, mask] = {"all_gather": (members, 0), "reduce_scatter": (0, members)}.get(kind, (1, 1))
    return prices, shards


@lru_cache(maxsize=64)
def _edge_costs(graph: StepGraph, mesh: Mesh) -> tuple[Floats, Floats, Floats, Floats]:
    prices, shards = _cost_table(mesh)
    latency, per_byte = np.ascontiguousarray(prices[:, :, graph.kind, graph.axes])
    of_before, of_after = np.ascontiguousarray(shards[:, graph.kind, graph.axes])
    return latency, per_byte, of_before, of_after


class PricedGraph:
    """Seconds and bytes of every edge, from the fullest shard at each of its ends.

    `latency` is the tensor's share of each collective's latency: below 1 if it is bucketed with others.
    """

    def __init__(
        self, universe: Universe, shape: tuple[int, ...], itemsize: int, mesh: Mesh, latency: float
    ) -> None:
        graph = step_graph(universe, mesh.shape)
        self.graph, self.shape, self.itemsize, self.mesh = graph, shape, itemsize, mesh
        fullest = -(-np.array(shape, np.int64) // graph.parts)
        self.shard_bytes: Floats = fullest.prod(axis=1, dtype=np.float64) * itemsize
        start, per_byte, of_before, of_after = _edge_costs(graph, mesh)
        before, after = self.shard_bytes[graph.before], self.shard_bytes[graph.after]
        self.nbytes = np.maximum(before * of_before, after * of_after)
        self.seconds: Floats = (latency * start + self.nbytes * per_byte).min(axis=0)
        # Ten over 2×3 and over 3×2 are different pieces, so no permute joins them.
        uneven = (np.array(shape, np.int64) % graph.parts[graph.before[graph.recut]] != 0) & graph.recut_dims
        self.seconds[graph.recut[uneven.any(axis=1)]] = np.inf
        self.paths = ShortestPaths(len(graph.layouts), graph.before, graph.after, self.seconds, graph.ties)

    @cached_property
    def temporary_bytes(self) -> Floats:
        """Send and receive buffers. Pieces along dimension 0, in rank order, need none: they lie in place."""
        graph = self.graph
        before, after = self.shard_bytes[graph.before], self.shard_bytes[graph.after]
        in_place = _in_place(graph)
        packed = np.where(in_place[graph.after, graph.axes], 0.0, before)
        unpacked = np.where(in_place[graph.before, graph.axes], 0.0, after)
        members = np.array([self.mesh.size(axes_of(m)) for m in range(1 << len(self.mesh.shape))])[graph.axes]
        by_kind = {
            # Gloo stages the output; an uneven gather repeats its input.
            "all_gather": self.nbytes + unpacked,
            "all_to_all": packed + unpacked,
            "reduce_scatter": packed + self.nbytes,
            "all_reduce": (members + 1) * np.ceil(before / self.itemsize / members) * self.itemsize,
        }
        kinds = [graph.kind == STEP_KINDS.index(kind) for kind in by_kind]
        return np.where(members > 1, np.select(kinds, list(by_kind.values()), 0.0), 0.0)

    def step(self, edge: int) -> Step:
        graph = self.graph
        kind, after = STEP_KINDS[graph.kind[edge]], graph.after[edge]
        layout = graph.layouts[after]
        return Step(
            kind,
            axes_of(int(graph.axes[edge])),
            layout,
            float(self.seconds[edge]),
            int(self.nbytes[edge]),
            int(self.shard_bytes[after]),
            int(self.temporary_bytes[edge]),
            spread_axes(graph.layouts[graph.before[edge]], layout) if kind == "permute" else (),
        )


@lru_cache(maxsize=256)
def _in_place(graph: StepGraph) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
    """[layout, mask]: whether these axes, in rising order, are the innermost on dimension 0."""
    found = np.zeros((len(graph.layouts), 1 << MAX_AXES), bool)
    for n, layout in enumerate(graph.layouts):
        leading = layout.dims[0] if layout.dims else ()
        for suffix in (leading[first:] for first in range(len(leading))):
            found[n, mask_of(suffix)] = list(suffix) == sorted(suffix)
    return found
