"""A linear layer and the collective beside it, cut into pieces of tokens: one travels while another computes."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardplan.pricing.products import Pieces
from shardplan.resharding import shard_shape
from shardplan.runtime.comm.collectives import Move, Transfer, start_step
from shardplan.runtime.comm.edges import Reshard


class PiecewiseReshard:
    """One run of it. Piece `n` is the n-th part of each rank's finest shard, before the collective or after."""

    def __init__(self, edge: Reshard, pieces: Pieces) -> None:
        self._edge, self._dim, self._count = edge, pieces.dim, pieces.number
        self._transfers: list[Transfer] = []
        place = edge.groups.mesh_shape, edge.groups.rank
        self._before = shard_shape(edge.shape, edge.source, *place)
        self._after = shard_shape(edge.shape, edge.forward[0].layout, *place)
        self._length = min(self._before[self._dim], self._after[self._dim]) // self._count

    def multiply_and_start(
        self, given: Tensor, multiply: Callable[[Tensor], Tensor], *, fill: bool
    ) -> Tensor:
        """Reduces each piece of a product as soon as it is there. The result has values only with `fill`."""
        result = given.new_empty(self._before) if fill else given.new_empty(()).expand(self._before)
        for number in range(self._count):
            self._start(product := multiply(self._piece(given, number)))
            if fill:
                self._put(result, number, product)
        return result

    def join(self, like: Tensor) -> Tensor:
        joined = like.new_empty(self._after)
        for number in range(self._count):
            self._arrive(joined, number)
        return joined

    def start_gather(self, local: Tensor) -> Tensor:
        """The tensor that `wait_and_multiply` will fill."""
        for number in range(self._count):
            self._start(self._piece(local, number))
        return local.new_empty(self._after)

    def wait_and_multiply(self, gathered: Tensor, multiply: Callable[[Tensor], Tensor], width: int) -> Tensor:
        result = gathered.new_empty((*gathered.shape[:-1], width))
        for number in range(self._count):
            self._put(result, number, multiply(self._arrive(gathered.data, number)))
        return result

    def _start(self, piece: Tensor) -> None:
        edge, shape = self._edge, list(self._edge.shape)
        shape[self._dim] //= self._count
        move = Move(piece.contiguous(), tuple(shape), edge.source, edge.forward[0])
        self._transfers.append(start_step([move], edge.groups))

    def _arrive(self, whole: Tensor, number: int) -> Tensor:
        (piece,) = self._transfers.pop(0).wait()
        self._put(whole, number, piece)
        return piece

    def _view(self, whole: Tensor, number: int) -> Tensor:
        return torch.unflatten(whole, self._dim, (-1, self._count, self._length)).select(
            self._dim + 1, number
        )

    def _piece(self, whole: Tensor, number: int) -> Tensor:
        return self._view(whole, number).flatten(self._dim, self._dim + 1)

    def _put(self, whole: Tensor, number: int, piece: Tensor) -> None:
        self._view(whole, number).copy_(piece.unflatten(self._dim, (-1, self._length)))
