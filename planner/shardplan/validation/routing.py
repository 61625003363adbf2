"""Counts the rows that a step's routers gave each rank's experts, from their choices and not from the dispatch."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardplan.graph.graph import Graph
from shardplan.graph.ops.experts_op import CHOSEN, UP, expert_nodes
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.ops.local_operator import LocalOperator


@dataclass(frozen=True)
class Rows:
    """The rows of one micro-batch in one experts operator, on this rank."""

    work: LocalOperator
    pieces: list[tuple[int, int]]
    """For each piece of the tokens that is dispatched apart, the rows sent and the rows received."""
    imbalance: float
    """The received rows, as a multiple of the even share."""


class RouterObserver:
    """An engine's observer that keeps the routers' choices."""

    def __init__(self, graph: Graph) -> None:
        self._names = {node.inputs[CHOSEN] for node in expert_nodes(graph)}
        self._latest: dict[str | None, Tensor] = {}
        self._calls: list[tuple[LocalOperator, Tensor]] = []

    def __call__(self, work: LocalOperator, value: Tensor) -> None:
        if work.node.name in self._names:
            self._latest[work.node.name] = value.to("cpu", copy=True)
        elif work.node.kind == "experts":
            self._calls.append((work, self._latest[work.node.inputs[CHOSEN]]))

    def rows(self) -> list[Rows]:
        """A collective, after the step: counts the rows of each experts operator that ran."""
        return [_rows(work, chosen) for work, chosen in self._calls]


def _rows(work: LocalOperator, chosen: Tensor) -> Rows:
    groups, experts = work.groups, work.whole.operand(UP)[0]
    if edge := next(edge for route, edge in work.operands if route.slot == CHOSEN):
        chosen = edge.move(chosen.to(work.device))
    pieces = chosen.reshape(-1, chosen.shape[-1]).tensor_split(work.pieces)
    counts = np.array([piece.flatten().bincount(minlength=experts).tolist() for piece in pieces])
    own = slice(first := work.start(UP, 0), first + work.call.operand(UP)[0])
    axes = work.routing_axes
    members = gathered((counts, own), groups.group(axes)) if axes else [(counts, own)]
    pooled = np.sum([theirs for theirs, _ in members], axis=0)
    sent = np.sum([counts[:, held].sum(1) for _, held in members], axis=0)
    received, even = pooled[:, own].sum(1), pooled.sum() * (own.stop - own.start) / experts
    return Rows(
        work, list(zip(sent.tolist(), received.tolist(), strict=True)), float(received.sum() / (even or 1))
    )
