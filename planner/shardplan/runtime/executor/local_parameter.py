"""One parameter of a chunk on this rank: all that its buckets and its layer ask in every micro-batch."""

from dataclasses import dataclass
from typing import Self

import torch

from shardplan.pricing.parameter_moves import Movement, has_own_gradient
from shardplan.pricing.routes import Routes
from shardplan.resharding import Layout
from shardplan.runtime.ops.interpreter import torch_dtype


@dataclass(frozen=True, slots=True)
class LocalParameter:
    name: str
    shape: tuple[int, ...]
    """The whole parameter's."""
    dtype: torch.dtype
    """In which it computes."""
    stored: Layout
    arising: Layout
    """Its gradient's, as its reader makes that."""
    move: Movement
    copy_key: tuple[str, Layout]
    """Into `StepState.kept`."""
    sum_key: tuple[str, Layout]
    """Into `StepState.sums`."""
    has_own_gradient: bool

    @classmethod
    def of(cls, routes: Routes, index: int) -> Self:
        node, storage = routes.analysis.nodes[index], routes.sharding.storage(index)
        reader, slot = routes.analysis.readers[index][0]
        strategy = routes.sharding.strategy(reader)
        arising = strategy.input_gradient(slot)
        return cls(
            node.name,
            routes.prices.call(index).shape,
            torch_dtype(node.dtype),
            storage.layout,
            arising,
            routes.movement(index),
            (node.name, strategy.input(slot)),
            (node.name, storage.accumulator(arising)),
            has_own_gradient(routes.prices, index),
        )
