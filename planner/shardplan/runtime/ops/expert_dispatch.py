"""Takes each token's rows to the ranks that have its chosen experts, and brings their results back."""

import itertools
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardplan.compat.dispatch import FakeTensor
from shardplan.graph.ops.expert_loads import Load
from shardplan.graph.ops.experts_op import CHOSEN, UP
from shardplan.resharding import Layout, shard_ranges
from shardplan.runtime.comm.collectives import exchange_rows
from shardplan.runtime.ops.local_operator import LocalOperator

Sizes = tuple[int, ...]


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
    """One call's routing. It is made of `tensors` alone, so that a recomputed block hands over all of it."""

    def __init__(self, work: LocalOperator, order: Tensor, counts: Tensor, regrouping: Tensor | None) -> None:
        """`counts` has the rows that leave, and then those that arrive, by member and slot."""
        self.tensors = order, counts, regrouping
        self._work, self._axes, self._regrouping = work, work.routing_axes, regrouping
        self._leaving, self._arriving, self.sizes = _sizes(work, counts)
        """`sizes` has the rows of each of this rank's experts."""
        self._order = order[: sum(self._leaving)]
        self._choices = work.call.operand(CHOSEN)[-1]

    @staticmethod
    def of(work: LocalOperator, chosen: Tensor) -> "Dispatch":
        axes, groups = work.routing_axes, work.groups
        members, slots, slot_of = _slots(
            work.whole.operand(UP), work.strategy.input(UP), groups.mesh_shape, tuple(groups.coords), axes
        )
        wanted = torch.tensor(slot_of, device=chosen.device).index_select(0, chosen.flatten())
        leaving = wanted.new_zeros(members * slots + 1).index_add_(0, wanted, torch.ones_like(wanted))
        leaving = leaving[:-1].view(members, slots)
        arriving = exchange_rows(leaving, [1] * members, [1] * members, axes, groups)
        counts, regrouping = torch.stack([leaving, arriving]).cpu(), None
        if members > 1 and work.call.operand(UP)[0] > 1:
            each = torch.arange(slots, device=chosen.device).repeat(members)
            rows = sum(_sizes(work, counts)[1])
            regrouping = each.repeat_interleave(arriving.flatten(), output_size=rows).argsort(stable=True)
        return Dispatch(work, wanted.argsort(stable=True), counts, regrouping)

    def spread(self, tokens: Tensor) -> Tensor:
        """Sends each token's vector to its experts, and returns the rows that arrive, sorted by expert."""
        return self._send(tokens.flatten(0, -2) if tokens.dim() > 1 else tokens[None], self._choices)

    def spread_choices(self, values: Tensor) -> Tensor:
        """Does the same for one number for each choice, and returns a column."""
        return self._send(values.reshape(values.numel(), 1), 1)

    def combine(self, held: list[Tensor]) -> Tensor:
        """Sends rows back, and returns each token's sum. They are taken out of `held`, to be freed on the way.

        A bag adds in a fixed order and in full precision, which an indexed add on a GPU does not.
        """
        rows, shape = self._return(held), self._work.call.shape
        if not rows.numel():
            return rows.new_zeros(shape)
        places, by_token = self._order.sort()
        firsts = torch.arange(0, len(self.tensors[0]), self._choices, device=rows.device)
        sums = functional.embedding_bag(by_token, rows, torch.searchsorted(places, firsts), mode="sum")
        return sums.view(shape)

    def combine_choices(self, column: Tensor) -> Tensor:
        """Sends one number for each row back to its choice. One whose expert no member has gets zero."""
        values = self._return([column]).flatten()
        chosen = values.new_zeros(len(self.tensors[0])).index_copy_(0, self._order, values)
        return chosen.view(self._work.call.operand(CHOSEN))

    def _send(self, source: Tensor, copies: int) -> Tensor:
        rows = source.index_select(0, self._order // copies)
        rows = exchange_rows(rows, self._leaving, self._arriving, self._axes, self._work.groups)
        return rows if self._regrouping is None else rows.index_select(0, self._regrouping)

    def _return(self, held: list[Tensor]) -> Tensor:
        rows = held.pop()
        if self._regrouping is not None:
            rows = torch.empty_like(rows).index_copy_(0, self._regrouping, rows)
        return exchange_rows(rows, self._arriving, self._leaving, self._axes, self._work.groups)


def _sizes(work: LocalOperator, counts: Tensor) -> tuple[list[int], list[int], list[int]]:
    """Returns the rows for each member, from each member, and of each own expert: on fake tensors, as planned."""
    members, experts = counts.shape[1], work.call.operand(UP)[0]
    if isinstance(counts, FakeTensor):
        load = Load.fullest(work.whole, work.call, members)
        return _shares(load.sent, members), _shares(load.received, members), _shares(load.received, experts)
    leaving, arriving = counts.numpy()
    return leaving.sum(1).tolist(), arriving.sum(1).tolist(), arriving.sum(0)[:experts].tolist()


def _shares(rows: int, parts: int) -> list[int]:
    return [(rows + part) // parts for part in range(parts)]
