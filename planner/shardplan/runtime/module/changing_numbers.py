"""Lets one graph serve a model whose Python gives its operators other numbers from call to call, as a schedule does.

The script is traced with two sets of numbers. If the graphs differ only where those numbers stand, each is filled in
when its node runs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.factors import elementwise
from shardplan.graph.ops.operators import operator_of

_KEEP_THEIR_SHAPE = ("full", "scaled_dot_product_attention", "batch_norm", "layer_norm", "rms_norm")


@dataclass(frozen=True)
class Numbers:
    """Where a script's numbers go in a graph. Each is known by its position among the script's."""

    traced: tuple[float, ...]
    attrs: Mapping[str, Mapping[str, tuple[int, ...]]]
    """By node and attribute, the positions that it may have come from, whose numbers must stay equal."""
    sizing: frozenset[int] = frozenset()
    """Those that may change only while their operator's result keeps its shape."""

    @property
    def changing(self) -> set[int]:
        return {position for attrs in self.attrs.values() for group in attrs.values() for position in group}

    def filled(self, numbers: Sequence[float]) -> dict[str, dict[str, float]] | None:
        """Returns the nodes' attributes for these numbers, or None if they need another graph."""
        if not set(differing(self.traced, numbers)) <= self.changing:
            return None
        groups = [group for attrs in self.attrs.values() for group in attrs.values()]
        if any(numbers[position] != numbers[group[0]] for group in groups for position in group):
            return None
        return {
            name: {key: numbers[group[0]] for key, group in its.items()} for name, its in self.attrs.items()
        }


def differing(first: Sequence[float], second: Sequence[float]) -> list[int]:
    pairs = enumerate(zip(first, second, strict=True))
    return [position for position, (one, other) in pairs if one != other and (one == one or other == other)]


def traced_for_any(
    trace: Callable[[Sequence[float]], Graph], numbers: Sequence[float], earlier: Numbers
) -> tuple[Graph, Numbers] | None:
    """Returns a graph that takes any values of the numbers that have changed so far, if there is one."""
    changing = sorted({*differing(earlier.traced, numbers), *earlier.changing})
    first, second = list(numbers), list(numbers)
    for count, position in enumerate(changing, len(changing)):
        number, before = numbers[position], earlier.traced[position]
        if isinstance(number, int):
            second[position] = before if before != number else number + 1
        elif math.isfinite(number):  # nudged, so that each is known by its value and none is 0 or 1
            nudge = 1e-4 * count / len(changing) * max(abs(number), 1e-3) * (1 if number < 0.75 else -1)
            first[position], second[position] = number + nudge, number + 3 * nudge
    ours, theirs = trace(first), trace(second)
    if len(ours.nodes) != len(theirs.nodes) or (ours.guards, ours.outputs) != (theirs.guards, theirs.outputs):
        return None
    nodes, attrs, sizing = list[Node](), dict[str, dict[str, tuple[int, ...]]](), set[int]()
    for node, other in zip(ours.nodes, theirs.nodes, strict=True):
        if replace(node, attrs={}) != replace(other, attrs={}) or node.attrs.keys() != other.attrs.keys():
            return None
        shown: dict[str, Any] = {}
        for key in (key for key in node.attrs if repr(node.attrs[key]) != repr(other.attrs[key])):
            pair = node.attrs[key], other.attrs[key]
            if not (group := tuple(p for p in changing if (first[p], second[p]) == pair)) or key == "dim":
                return None
            attrs.setdefault(node.name, {})[key] = group
            # Rounded, so that layers with nudged numbers still fold into one.
            shown[key] = float(f"{pair[0]:.2g}") if isinstance(pair[0], float) else pair[0]
            row = operator_of(node)
            if not (row.factors is elementwise or row.is_loss or node.kind in _KEEP_THEIR_SHAPE):
                sizing.update(group)
        nodes.append(replace(node, attrs={**node.attrs, **shown}))
    found = Numbers(tuple(numbers), attrs, frozenset(sizing))
    return (replace(ours, nodes=tuple(nodes)), found) if found.changing == set(changing) else None
