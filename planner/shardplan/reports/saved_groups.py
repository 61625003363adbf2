"""The tensors that a plan recomputes or offloads one by one, grouped for those who show them."""

import re
from collections import Counter
from enum import StrEnum

from pydantic import Field

from shardplan.graph.graph import Graph
from shardplan.plans.part import Part
from shardplan.plans.plan import Plan


class Fate(StrEnum):
    RECOMPUTED = "recomputed"
    OFFLOADED = "offloaded"


class SavedGroup(Part):
    """The results of one operator in modules whose names differ only in their numbers."""

    fate: Fate
    op: str
    module: str = Field(description="With * for each number")
    count: int


def saved_groups(plan: Plan) -> list[SavedGroup]:
    """The recomputed first, and the commonest first among those of a fate."""
    if plan.saved_tensors is None:
        return []
    nodes, groups = Graph.from_dict(plan.graph).nodes, list[SavedGroup]()
    for fate in Fate:
        names = set(getattr(plan.saved_tensors, fate))
        counts = Counter((n.kind, re.sub(r"\b\d+\b", "*", n.module)) for n in nodes if n.name in names)
        groups += (SavedGroup(fate=fate, op=op, module=at, count=n) for (op, at), n in counts.most_common())
    return groups
