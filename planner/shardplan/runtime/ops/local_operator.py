"""One operator on this rank: its shapes, its strategy and its operands' reshards."""

from dataclasses import dataclass

import torch

from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops.factors import Factoring
from shardplan.pricing.routes import Route
from shardplan.resharding import shard_ranges
from shardplan.runtime.comm.edges import Reshard
from shardplan.runtime.comm.groups import Groups
from shardplan.sharding.strategy import Strategy

ROW_PIECES = 16
"""Half-precision rows are widened in so many pieces, so that they are never all in float32."""


@dataclass(frozen=True, slots=True)
class LocalOperator:
    index: int
    node: Node
    whole: Call
    call: Call
    """With this rank's shapes."""
    factoring: Factoring
    strategy: Strategy
    operands: tuple[tuple[Route, Reshard | None], ...]
    finished: tuple[int, ...]
    """The nodes whose last reader this is."""
    groups: Groups
    device: torch.device
    pieces: int = 1
    """As `OperatorCost.pieces`: priced for the fullest device, and so the same on every rank."""

    def axes_of(self, *factors: str) -> tuple[int, ...]:
        return tuple(axis for axis in self.strategy.axes_of(*factors) if self.groups.mesh_shape[axis] > 1)

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """The axes over which this operator leaves its own sum pending."""
        summed = self.strategy.output.summed
        return tuple(axis for axis in self.axes_of(*self.factoring.sizes) if axis in summed)

    def start(self, slot: int, dim: int) -> int:
        """Where this rank's shard of an operand begins in the whole."""
        shape, layout = self.whole.operand(slot), self.strategy.input(slot)
        return shard_ranges(shape, layout, self.groups.mesh_shape, self.groups.rank)[dim][0]

    @property
    def routing_axes(self) -> tuple[int, ...]:
        """Those over which rows really travel to their experts, or keys and values round a ring."""
        return tuple(axis for axis in self.strategy.routing_axes if self.groups.mesh_shape[axis] > 1)
