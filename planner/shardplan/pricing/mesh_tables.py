"""Path tables and shard sizes of one mesh, shared by all configs on it."""

import math
from collections.abc import Hashable, Sequence

from shardplan.cluster import Mesh
from shardplan.graph.sizes import Shape
from shardplan.resharding import Layout, PathTable, fullest_shape
from shardplan.sharding.caching import CacheOwner


class Tables(CacheOwner):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._paths: dict[Hashable, PathTable] = {}
        self._shapes: dict[tuple[Shape, Layout], Shape] = {}

    def paths(
        self, shape: Shape, itemsize: int, *, latency: float = 1.0, staying: tuple[int, ...] = ()
    ) -> PathTable:
        key = shape, itemsize, latency, staying
        if key not in self._paths:
            self._paths[key] = PathTable(shape, itemsize, self.mesh, latency=latency, staying=staying)
        return self._paths[key]

    def shard(self, shape: Shape, layout: Layout) -> Shape:
        if (found := self._shapes.get((shape, layout))) is None:
            found = self._shapes[shape, layout] = fullest_shape(shape, layout, self.mesh.shape)
        return found

    def elements(self, shape: Shape, layouts: Sequence[Layout]) -> list[int]:
        return [math.prod(self.shard(shape, layout)) for layout in layouts]
