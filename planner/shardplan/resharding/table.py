"""Costs between many layouts of one tensor at once, for the planner."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shardplan.cluster import Mesh
from shardplan.errors import InputError
from shardplan.inputs.shapes import format_shape
from shardplan.resharding.layout import Axes, Layout
from shardplan.resharding.pricing import TIE_BREAKS, PricedGraph
from shardplan.resharding.shortest import (
    Floats,
    after_first_cost,
    all_distances,
    distances,
    edges_to,
    last_edges,
)
from shardplan.resharding.stepgraph import step_graph
from shardplan.resharding.steps import Step
from shardplan.resharding.universe import (
    Universe,
    anchored_universe,
    narrow_universe,
    pendings_near,
    whole_universe,
)

_SMALL_GRAPH = 80  # layouts; below this all pairs cost less than a few calls for single sources
_SWEEP_COST = 20  # Bellman-Ford's time for one edge and source, in cell updates of Floyd-Warshall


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
        self._pendings = pendings_near(((("sum", (0,)),),), len(mesh.shape))
        self._whole = whole_universe(len(self.shape), len(mesh.shape), self._pendings)
        self._searches: dict[Universe, _Search] = {}

    def seconds(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> Floats:
        """A matrix with one row for each source and one column for each target. No path is cheaper."""
        if not len(sources) or not len(targets):
            return np.zeros((len(sources), len(targets)))
        sources, targets = self._inward(sources), self._inward(targets)
        if (universe := self._universe([*sources, *targets])) is None:
            return np.array(
                [[sum(step.seconds for step in self._steps(s, t)) for t in targets] for s in sources], float
            )
        search = self._search(universe)
        return search.rows(search.nodes(sources)).take(search.nodes(targets), axis=1)

    def later_seconds(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> Floats:
        """The part of `seconds` that comes after a path's first collective; the least, if several paths tie."""
        sources, targets = self._inward(sources), self._inward(targets)
        if (universe := self._universe([*sources, *targets])) is None:
            return np.zeros((len(sources), len(targets)))
        search = self._search(universe)
        return search.later(search.nodes(targets)).take(search.nodes(sources), axis=1).T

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
        ends = (source, target)
        search = self._search(
            self._universe(ends) or narrow_universe(self.shape, len(self.mesh.shape), self._pendings, ends)
        )
        return search.steps(*search.nodes(ends))

    def _universe(self, ends: Sequence[Layout]) -> Universe | None:
        axes, staying = len(self.mesh.shape), self._staying
        first = anchored_universe(ends[0], staying, axes)
        if first and all(anchored_universe(end, staying, axes) == first for end in ends):
            return first
        return self._whole

    def _search(self, universe: Universe) -> "_Search":
        if universe not in self._searches:
            graph = step_graph(universe, self.mesh.shape)
            self._searches[universe] = _Search(
                PricedGraph(graph, self.shape, self.itemsize, self.mesh, self.latency)
            )
        return self._searches[universe]


def _moved(axes: Axes, by: int) -> Axes:
    return tuple(axis + by for axis in axes if axis + by >= 0)


@lru_cache(maxsize=1 << 14)
def _shifted(layout: Layout, by: int) -> Layout:
    return Layout(
        tuple(_moved(axes, by) for axes in layout.dims),
        tuple((kind, _moved(axes, by)) for kind, axes in layout.pending),
    )


class _Search:
    """Distances from the sources asked for so far."""

    def __init__(self, priced: PricedGraph) -> None:
        self.priced, self.graph = priced, priced.graph
        self._rows: dict[int, Floats] = {}
        self._later: dict[int, Floats] = {}
        self._trees: dict[int, list[int]] = {}

    def nodes(self, layouts: Sequence[Layout]) -> list[int]:
        try:
            return [self.graph.index[layout] for layout in layouts]
        except KeyError as error:
            raise InputError(
                f"'{error.args[0]}' is not a layout of a {format_shape(self.priced.shape)} tensor "
                f"on the mesh {format_shape(self.priced.mesh.shape)} with at most a sum pending."
            ) from None

    def rows(self, sources: list[int]) -> Floats:
        graph = self.graph
        if missing := list(set(sources) - self._rows.keys()):
            nodes, edges = len(graph.layouts), (graph.before, graph.after, self.priced.seconds)
            if nodes <= _SMALL_GRAPH or nodes**3 < _SWEEP_COST * len(missing) * len(graph.before):
                self._rows.update(enumerate(all_distances(nodes, *edges)))
            else:
                self._rows.update(zip(missing, distances(nodes, *edges, np.array(missing)), strict=True))
        return np.array([self._rows[source] for source in sources])

    def later(self, targets: list[int]) -> Floats:
        """By target and source."""
        if missing := sorted(set(targets) - self._later.keys()):
            graph = self.graph
            found = after_first_cost(
                len(graph.layouts), graph.before, graph.after, self.priced.seconds, missing
            )
            self._later.update(zip(missing, found, strict=True))
        return np.array([self._later[target] for target in targets])

    def steps(self, source: int, target: int) -> tuple[Step, ...]:
        graph = self.graph
        if source not in self._trees:
            reach = self.rows([source])[0]
            self._trees[source] = last_edges(
                graph.before, graph.after, self.priced.seconds, TIE_BREAKS[graph.kind], source, reach
            )
        edges = edges_to(target, source, self._trees[source], graph.before)
        assert edges is not None  # any layout can be gathered and split again
        return tuple(map(self.priced.step, edges))
