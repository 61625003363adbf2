"""A picture, in text, of which device holds what."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from shardplan.resharding.geometry import Box, coordinates, shard_ranges
from shardplan.resharding.layout import Layout

MAX_DRAWN_DEVICES = 16
_MAX_COLUMNS = 8
_SIGNS = {"sum": "+", "prod": "*"}


def draw(shape: Sequence[int], layout: Layout, mesh_shape: Sequence[int]) -> str:
    """The tensor as a grid of its shards, each with the ranks that hold it. `0+1` are terms of a pending sum.

    A layout that splits more than two dimensions, or one into many columns, is listed instead.
    """
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank in range(math.prod(mesh_shape)):
        holders[shard_ranges(shape, layout, mesh_shape, rank)].append(rank)
    idle = sorted(rank for box, ranks in holders.items() if any(a == b for a, b in box) for rank in ranks)
    labels = {
        box: _label(ranks, layout, mesh_shape) for box, ranks in holders.items() if ranks[0] not in idle
    }
    split = [dim for dim, axes in enumerate(layout.dims) if axes]
    shown = sorted((split + [dim for dim in range(len(shape)) if dim not in split])[:2])
    if len(shown) < 2 or len(split) > 2 or not 0 < len({box[shown[1]] for box in labels}) <= _MAX_COLUMNS:
        names = {box: f"[{', '.join(map(_span, box))}]" for box in sorted(labels)}
        width = max(map(len, names.values()), default=0)
        lines = [f"{name:<{width}}  {labels[box]}" for box, name in names.items()]
    else:
        lines = _grid({(box[shown[0]], box[shown[1]]): label for box, label in labels.items()})
        if len(shape) > 2:
            lines.append(f"dimension {shown[0]} down, {shown[1]} across")
    if idle:
        lines.append(f"empty: {' '.join(map(str, idle))}")
    return "\n".join(lines)


def _grid(labels: dict[tuple[tuple[int, int], tuple[int, int]], str]) -> list[str]:
    rows, columns = (sorted({cell[side] for cell in labels}) for side in (0, 1))
    margin = max(len(_span(row)) for row in rows)
    width = max(map(len, itertools.chain(labels.values(), map(_span, columns)))) + 2

    def rule(left: str, middle: str, right: str) -> str:
        return f"{'':{margin}} {left}{middle.join('─' * width for _ in columns)}{right}"

    lines = [f"{'':{margin}}  {' '.join(_span(column).center(width) for column in columns)}".rstrip()]
    for n, row in enumerate(rows):
        lines.append(rule("├", "┼", "┤") if n else rule("┌", "┬", "┐"))
        cells = "│".join(labels[row, column].center(width) for column in columns)
        lines.append(f"{_span(row):>{margin}} │{cells}│")
    return [*lines, rule("└", "┴", "┘")]


def _span(indices: tuple[int, int]) -> str:
    return f"{indices[0]}:{indices[1]}"


def _label(ranks: list[int], layout: Layout, mesh_shape: Sequence[int]) -> str:
    terms = {coordinates(mesh_shape, rank): str(rank) for rank in ranks}
    for n, (kind, axes) in enumerate(layout.pending):
        groups = defaultdict(list)
        for coords, term in terms.items():
            groups[tuple(0 if axis in axes else c for axis, c in enumerate(coords))].append(term)
        terms = {}
        for at, group in groups.items():
            if kind in _SIGNS:
                terms[at] = _SIGNS[kind].join(f"({term})" if n else term for term in group)
            else:
                terms[at] = f"{kind}({','.join(group)})"
    return " ".join(terms.values())
