"""Costs between many layouts of one tensor at once, for the planner."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shardplan.cluster import Mesh
from shardplan.errors import InputError
from shardplan.inputs.shapes import format_shape
from shardplan.resharding.layout import Axes, Layout
from shardplan.resharding.pricing import PricedGraph
from shardplan.resharding.shortest import Floats
from shardplan.resharding.steps import Step
from shardplan.resharding.universe import Universe, anchored_universe, narrow_universe, sums, whole_universe


class PathTable:
    """Cheapest paths of named steps between layouts that have at most a sum pending.

    The direct exchange is left out: pricing it takes work for every pair of devices. Axes that are `staying`
    take no part in a path at whose ends they split alike, as the axes that carry a batch do. That leaves
    a graph of tens of layouts where there would be hundreds.
    """

    def __init__(
        self, shape: Sequence[int], itemsize: int, mesh: Mesh, *, latency: float = 1.0, staying: Axes = ()
    ) -> None:
        self._is_stage = mesh.whole is not None and len(mesh.shape) > 1
        if self._is_stage:  # the pipeline's axis would only multiply the layouts
            mesh, staying = Mesh(mesh.shape[1:], mesh.cluster), _moved(staying, -1)
        self.shape, self.itemsize, self.mesh, self.latency = tuple(shape), itemsize, mesh, latency
        self._staying = tuple(axis for axis in staying if mesh.shape[axis] > 1)
        self._pendings = sums(len(mesh.shape))
        self._whole = whole_universe(len(self.shape), len(mesh.shape), self._pendings)
        self._graphs: dict[Universe, PricedGraph] = {}

    def seconds(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> Floats:
        """A matrix with one row for each source and one column for each target. No path is cheaper."""
        if not len(sources) or not len(targets):
            return np.zeros((len(sources), len(targets)))
        sources, targets = self._inward(sources), self._inward(targets)
        if (universe := self._universe([*sources, *targets])) is None:
            rows = [[sum(step.seconds for step in self._steps(s, t)) for t in targets] for s in sources]
            return np.array(rows, float)
        priced = self._priced(universe)
        return priced.paths.distances(_nodes(priced, sources)).take(_nodes(priced, targets), axis=1)

    def later_seconds(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> Floats:
        """The part of `seconds` that comes after a path's first collective; the least, if several paths tie."""
        sources, targets = self._inward(sources), self._inward(targets)
        if (universe := self._universe([*sources, *targets])) is None:
            return np.zeros((len(sources), len(targets)))
        priced = self._priced(universe)
        return priced.paths.after_first_cost(_nodes(priced, targets)).take(_nodes(priced, sources), axis=1).T

    def steps(self, source: Layout, target: Layout) -> tuple[Step, ...]:
        """The path whose cost `seconds` gives; empty if the layouts are equal."""
        steps = self._steps(*self._inward((source, target)))
        if not self._is_stage:
            return steps
        return tuple(
            replace(s, axes=_moved(s.axes, 1), layout=_shifted(s.layout, 1), spread=_moved(s.spread, 1))
            for s in steps
        )

    def _inward(self, layouts: Sequence[Layout]) -> Sequence[Layout]:
        return [_shifted(layout, -1) for layout in layouts] if self._is_stage else layouts

    def _steps(self, source: Layout, target: Layout) -> tuple[Step, ...]:
        if source == target:
            return ()
        ends, axes = (source, target), len(self.mesh.shape)
        priced = self._priced(self._universe(ends) or narrow_universe(self.shape, axes, self._pendings, ends))
        edges = priced.paths.path(*_nodes(priced, ends))
        assert edges is not None  # any layout can be gathered and split again
        return tuple(map(priced.step, edges))

    def _universe(self, ends: Sequence[Layout]) -> Universe | None:
        axes, staying = len(self.mesh.shape), self._staying
        first = anchored_universe(ends[0], staying, axes)
        if first and all(anchored_universe(end, staying, axes) == first for end in ends):
            return first
        return self._whole

    def _priced(self, universe: Universe) -> PricedGraph:
        if universe not in self._graphs:
            self._graphs[universe] = PricedGraph(universe, self.shape, self.itemsize, self.mesh, self.latency)
        return self._graphs[universe]


def _nodes(priced: PricedGraph, layouts: Sequence[Layout]) -> list[int]:
    try:
        return [priced.graph.index[layout] for layout in layouts]
    except KeyError as error:
        raise InputError(
            f"'{error.args[0]}' is not a layout of a {format_shape(priced.shape)} tensor "
            f"on the mesh {format_shape(priced.mesh.shape)} with at most a sum pending."
        ) from None


def _moved(axes: Axes, by: int) -> Axes:
    return tuple(axis + by for axis in axes if axis + by >= 0)


@lru_cache(maxsize=1 << 14)
def _shifted(layout: Layout, by: int) -> Layout:
    pending = tuple((kind, _moved(axes, by)) for kind, axes in layout.pending)
    return Layout(tuple(_moved(axes, by) for axes in layout.dims), pending)
