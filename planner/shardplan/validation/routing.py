"""Counts the rows that a step's routers gave each rank's experts, from their choices and not from the dispatch."""

from dataclasses import dataclass

from torch import Tensor

from shardplan.graph.graph import Graph
from shardplan.graph.ops.experts_op import CHOSEN, UP, expert_nodes
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.ops.local_operator import LocalOperator


@dataclass(frozen=True)
class Rows:
    """The rows of one micro-batch in one experts operator, on this rank."""

    work: LocalOperator
    sent: int
    received: int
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
    counts = chosen.flatten().bincount(minlength=experts).tolist()
    own = slice(first := work.start(UP, 0), first + work.call.operand(UP)[0])
    axes = work.routing_axes
    members = gathered((counts, own), groups.group(axes)) if axes else [(counts, own)]
    received = sum(sum(theirs[own]) for theirs, _ in members)
    even = sum(sum(theirs) for theirs, _ in members) * (own.stop - own.start) / experts
    return Rows(work, sum(sum(counts[held]) for _, held in members), received, received / (even or 1))
