"""Takes each token's rows to the ranks that have its chosen experts, and brings their results back.

Whatever sends rows is a generator, which yields while they travel. `in_turns` runs another piece of tokens meanwhile.
"""

import itertools
from collections.abc import Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardplan.compat.dispatch import FakeTensor
from shardplan.graph.ops.expert_loads import Load
from shardplan.graph.ops.experts_op import CHOSEN, UP
from shardplan.resharding import Layout, shard_ranges
from shardplan.runtime.comm.row_exchange import RowExchange
from shardplan.runtime.ops.local_operator import LocalOperator

Sizes = tuple[int, ...]
T = TypeVar("T")
Turns: TypeAlias = Generator[None, None, T]


def in_turns(runs: Iterable[Turns[T]]) -> list[T]:
    """Advances each run in turn until all have ended, and returns their results."""
    pending, results = dict(enumerate(runs)), {}
    while pending:
        for number, run in list(pending.items()):
            try:
                next(run)
            except StopIteration as end:
                results[number] = end.value
                del pending[number]
    return [results[number] for number in sorted(results)]


def token_pieces(tensor: Tensor, pieces: int) -> tuple[Tensor, ...]:
    """Cuts a tensor with a vector for each token into matrices. On a rank with few tokens, one may be empty."""
    return (tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]).tensor_split(pieces)


def exchange_rows(
    rows: Tensor, leaving: list[int], arriving: list[int], work: LocalOperator
) -> Turns[Tensor]:
    if not work.routing_axes:
        return rows
    exchange = RowExchange(rows, leaving, arriving, work.routing_axes, work.groups)
    yield
    return exchange.wait()


@lru_cache(maxsize=256)
def _slots(shape: Sizes, layout: Layout, mesh: Sizes, coords: Sizes, axes: Sizes) -> tuple[int, int, Sizes]:
    """Returns the members of a dispatch group, the slots for experts that each has, and each expert's slot.

    A member fills its slots from the first. An expert that no member has gets the number after the last slot.
    """
    places = itertools.product(*(range(n) if axis in axes else [coords[axis]] for axis, n in enumerate(mesh)))
    ranks = (int(np.ravel_multi_index(place, mesh)) for place in places)
    held = [range(*shard_ranges(shape, layout, mesh, rank)[0]) for rank in ranks]
    each = max(*map(len, held), 1)
    taken = {expert: rank * each + slot for rank, own in enumerate(held) for slot, expert in enumerate(own)}
    return len(held), each, tuple(taken.get(e, len(held) * each) for e in range(shape[0]))


class Dispatch:
    """One piece's routing. It is made of `tensors` alone, so that a recomputed block hands over all of it."""

    def __init__(self, work: LocalOperator, order: Tensor, counts: Tensor, regrouping: Tensor | None) -> None:
        """`counts` has the rows that leave, and then those that arrive, by member and slot."""
        self.tensors = order, counts, regrouping
        self._work, self._regrouping = work, regrouping
        self._leaving, self._arriving, self.sizes = _sizes(work, counts, len(order))
        """`sizes` has the rows of each of this rank's experts."""
        self._order = order[: sum(self._leaving)]
        self._choices = work.call.operand(CHOSEN)[-1]

    @staticmethod
    def of_pieces(work: LocalOperator, chosen: Tensor) -> "list[Dispatch]":
        """The pieces share one exchange of counts, so the host waits for the device only once."""
        groups, device = work.groups, chosen.device
        members, slots, slot_of = _slots(
            work.whole.operand(UP),
            work.strategy.input(UP),
            groups.mesh_shape,
            tuple(groups.coords),
            work.routing_axes,
        )
        table = torch.tensor(slot_of, device=device)
        wanted = [table.index_select(0, piece.flatten()) for piece in token_pieces(chosen, work.pieces)]
        tallies = [
            each.new_zeros(members * slots + 1).index_add_(0, each, torch.ones_like(each)) for each in wanted
        ]
        leaving = torch.cat([each[:-1].view(members, slots) for each in tallies], 1)
        (arriving,) = in_turns([exchange_rows(leaving, [1] * members, [1] * members, work)])
        by_piece = wanted, torch.stack([leaving, arriving]).cpu().split(slots, 2), arriving.split(slots, 1)
        found = []
        for own, counts, arrived in zip(*by_piece, strict=True):
            regrouping = None
            if members > 1 and work.call.operand(UP)[0] > 1:
                each, rows = (
                    torch.arange(slots, device=device).repeat(members),
                    sum(_sizes(work, counts, len(own))[1]),
                )
                regrouping = each.repeat_interleave(arrived.flatten(), output_size=rows).argsort(stable=True)
            found.append(Dispatch(work, own.argsort(stable=True), counts, regrouping))
        return found

    def spread(self, tokens: Tensor) -> Turns[Tensor]:
        """Sends each token's vector to its experts, and returns the rows that arrive, sorted by expert."""
        return self._send(tokens, self._choices)

    def spread_choices(self, values: Tensor) -> Turns[Tensor]:
        """Does the same for one number for each choice, and returns a column."""
        return self._send(values.reshape(values.numel(), 1), 1)

    def combine(self, held: list[Tensor]) -> Turns[Tensor]:
        """Sends rows back, and returns each token's sum. They are taken out of `held`, to be freed on the way.

        A bag adds in a fixed order and in full precision, which an indexed add on a GPU does not.
        """
        rows = yield from self._return(held)
        if not rows.numel():
            return rows.new_zeros(len(self.tensors[0]) // self._choices, rows.shape[1])
        places, by_token = self._order.sort()
        firsts = torch.arange(0, len(self.tensors[0]), self._choices, device=rows.device)
        return functional.embedding_bag(by_token, rows, torch.searchsorted(places, firsts), mode="sum")

    def combine_choices(self, column: Tensor) -> Turns[Tensor]:
        """Sends one number for each row back to its choice. One whose expert no member has gets zero."""
        values = (yield from self._return([column])).flatten()
        return values.new_zeros(len(self.tensors[0])).index_copy_(0, self._order, values)

    def _send(self, source: Tensor, copies: int) -> Turns[Tensor]:
        rows = source.index_select(0, self._order // copies)
        rows = yield from exchange_rows(rows, self._leaving, self._arriving, self._work)
        return rows if self._regrouping is None else rows.index_select(0, self._regrouping)

    def _return(self, held: list[Tensor]) -> Turns[Tensor]:
        rows = held.pop()
        if self._regrouping is not None:
            rows = torch.empty_like(rows).index_copy_(0, self._regrouping, rows)
        return (yield from exchange_rows(rows, self._arriving, self._leaving, self._work))


def _sizes(work: LocalOperator, counts: Tensor, choices: int) -> tuple[list[int], list[int], list[int]]:
    """Returns the rows for each member, from each member, and of each own expert: on fake tensors, as planned."""
    members, experts = counts.shape[1], work.call.operand(UP)[0]
    if isinstance(counts, FakeTensor):
        load = Load.fullest(work.whole, work.call, members, work.pieces)
        sent = min(load.sent, choices)  # of an odd number of tokens, the second half is the smaller
        return _shares(sent, members), _shares(load.received, members), _shares(load.received, experts)
    leaving, arriving = counts.numpy()
    return leaving.sum(1).tolist(), arriving.sum(1).tolist(), arriving.sum(0)[:experts].tolist()


def _shares(rows: int, parts: int) -> list[int]:
    return [(rows + part) // parts for part in range(parts)]
