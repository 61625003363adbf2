"""The graph of all named steps between layouts. It depends on no tensor's sizes, so it is built once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.resharding.layout import Axes, Dims, Layout, normal_pending
from shardplan.resharding.shortest import Floats, Indices
from shardplan.resharding.steps import LOCAL_KINDS, STEP_KINDS, StepKind
from shardplan.resharding.universe import Universe

# Among equally fast paths: the fewest collectives, then named ones, then the fewest local copies.
TIE_BREAKS = np.array(
    [{"exchange": 15.0, "permute": 11.0}.get(k, 1.0 if k in LOCAL_KINDS else 10.0) for k in STEP_KINDS]
)


@dataclass(frozen=True, slots=True, eq=False)
class StepGraph:
    """Edges as parallel arrays, sorted by `after`. Axes are bit masks."""

    layouts: tuple[Layout, ...]
    index: dict[Layout, int]
    parts: NDArray[np.int64]  # [layout, dimension]: how many pieces the dimension is cut into
    before: Indices
    after: Indices
    kind: Indices
    axes: Indices
    ties: Floats
    recut: Indices  # the permutes whose sides cut a dimension by different sizes, such as 2×3 and 3×2
    recut_dims: NDArray[np.bool_]  # [permute in `recut`, dimension]


def mask_of(axes: Axes) -> int:
    return sum(1 << axis for axis in axes)


@lru_cache(maxsize=16)
def axes_of(mask: int) -> Axes:
    return tuple(axis for axis in range(mask.bit_length()) if mask >> axis & 1)


@lru_cache(maxsize=256)
def step_graph(universe: Universe, mesh_shape: tuple[int, ...]) -> StepGraph:
    layouts, index, fixed = _fixed_edges(universe)
    # Axes of size 1 cut nothing.
    sizes = [
        tuple(tuple(mesh_shape[a] for a in axes if mesh_shape[a] > 1) for axes in layout.dims)
        for layout in layouts
    ]
    parts = [tuple(map(math.prod, row)) for row in sizes]
    edges = np.concatenate([fixed, *_permutes(layouts, parts, mesh_shape)], axis=1)
    before, after, kind, axes = edges.take(np.argsort(edges[1], kind="stable"), axis=1)

    cuts: dict[tuple[int, Axes], int] = {}
    cut_of = np.array([[cuts.setdefault(cut, len(cuts)) for cut in enumerate(row)] for row in sizes], np.intp)
    permutes = np.flatnonzero(kind == STEP_KINDS.index("permute"))
    differs = cut_of[before[permutes]] != cut_of[after[permutes]]
    recut = differs.any(axis=1)
    counts, ties = np.array(parts, np.int64), TIE_BREAKS[kind]
    return StepGraph(layouts, index, counts, before, after, kind, axes, ties, permutes[recut], differs[recut])


@lru_cache(maxsize=128)
def _fixed_edges(universe: Universe) -> tuple[tuple[Layout, ...], dict[Layout, int], Indices]:
    """Every step but the permute relates a coarse layout to the finer ones that add some axes to it."""
    layouts = universe.layouts()
    index = {layout: n for n, layout in enumerate(layouts)}
    kinds = sorted({kind for pending in universe.pendings for kind, _ in pending})
    finer: dict[tuple[int, Axes], list[tuple[int, int]]] = defaultdict(list)
    for n, layout in enumerate(layouts):
        for dims, axes, touched in _suffix_cuts(layout.dims):
            if (coarser := index.get(Layout(dims, layout.pending))) is not None:
                finer[coarser, axes].append((n, touched))

    edges: list[tuple[int, int, int, int]] = []
    blocks: list[Indices] = []

    def add(before: int, after: int, kind: StepKind, axes: Axes) -> None:
        edges.append((before, after, STEP_KINDS.index(kind), mask_of(axes)))

    for coarse, layout in enumerate(layouts):
        free = [axis for axis in range(len(universe.homes)) if axis not in layout.sharded + layout.partial]
        for axes in (c for count in range(1, len(free) + 1) for c in itertools.combinations(free, count)):
            fine = finer.get((coarse, axes), [])
            for n, _ in fine:
                add(coarse, n, "slice", axes)
                add(n, coarse, "all_gather", axes)
            for kind in kinds:
                partial = index.get(Layout(layout.dims, normal_pending(((kind, axes), *layout.pending))))
                if partial is None:
                    continue
                add(partial, coarse, "all_reduce", axes)
                add(coarse, partial, "make_partial", axes)
                for n, _ in fine:
                    add(partial, n, "reduce_scatter", axes)
                    add(n, partial, "make_partial", axes)
            if len(fine) > 1:
                nodes, dim_masks = np.array(fine, np.intp).T
                i, j = np.nonzero(dim_masks[:, None] & dim_masks == 0)
                blocks.append(_block(nodes[i], nodes[j], "all_to_all", np.full(len(i), mask_of(axes))))
    return layouts, index, np.concatenate([np.array(edges, np.intp).reshape(-1, 4).T, *blocks], axis=1)


def _suffix_cuts(dims: Dims) -> Iterator[tuple[Dims, Axes, int]]:
    """Each way to drop innermost axes: what is left, the axes dropped, and a mask of their dimensions."""
    for kept in itertools.product(*(range(len(axes) + 1) for axes in dims)):
        dropped = [axes[count:] for axes, count in zip(dims, kept, strict=True)]
        if any(dropped):
            left = tuple(axes[:count] for axes, count in zip(dims, kept, strict=True))
            touched = sum(1 << dim for dim, axes in enumerate(dropped) if axes)
            yield left, tuple(sorted(itertools.chain(*dropped))), touched


def _permutes(
    layouts: tuple[Layout, ...], parts: list[Axes], mesh_shape: tuple[int, ...]
) -> Iterator[Indices]:
    """Layouts with the same pieces differ only in who holds which, along the axes whose role changes."""
    alike = defaultdict(list)
    for n, layout in enumerate(layouts):
        alike[parts[n], layout.pending].append(n)
    for members in alike.values():
        if len(members) > 1:
            nodes = np.array(members, np.intp)
            roles = np.array([_roles(layouts[n], mesh_shape) for n in members])
            i, j = np.nonzero(nodes[:, None] != nodes)
            moved = (roles[i] != roles[j]).any(axis=2) @ (1 << np.arange(len(mesh_shape)))
            yield _block(nodes[i], nodes[j], "permute", moved)


def _roles(layout: Layout, mesh_shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """For each axis: its dimension, its stride among the pieces, and its place if it has size 1."""
    roles = [(-1, 0, 0)] * len(mesh_shape)
    for dim, axes in enumerate(layout.dims):
        for place, axis in enumerate(axes):
            stride = math.prod(mesh_shape[inner] for inner in axes[place + 1 :])
            roles[axis] = (dim, stride, place * (mesh_shape[axis] == 1))
    return roles


def _block(before: Indices, after: Indices, kind: StepKind, axes: Indices) -> Indices:
    return np.stack([before, after, np.full(len(before), STEP_KINDS.index(kind)), axes])
