"""The process groups of a mesh, each made once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardplan.cluster import format_shape, group_ranks
from shardplan.errors import InputError
from shardplan.resharding import coordinates


@dataclass(frozen=True, slots=True)
class Collective:
    """One step's communication on this rank. `nbytes` is the buffer as `collective_seconds` counts it."""

    kind: str
    axes: tuple[int, ...]
    nbytes: int
    received_bytes: int


class Groups:
    """This rank's place in a mesh over the default process group.

    A group is made when it is first needed, by all ranks together, so all must run the same steps.
    `native_reduce_scatter` is by default on everywhere but for gloo, whose own moves twice the bytes.
    """

    def __init__(self, mesh_shape: Sequence[int], *, native_reduce_scatter: bool | None = None) -> None:
        self.mesh_shape = tuple(mesh_shape)
        devices = math.prod(self.mesh_shape)
        _require_process_group()
        if dist.get_world_size() != devices:
            raise InputError(
                f"The mesh {format_shape(self.mesh_shape)} has {devices} devices, but the process group has "
                f"{dist.get_world_size()} ranks. Start {devices} ranks, or use another mesh."
            )
        self.rank = dist.get_rank()
        self.coords = coordinates(self.mesh_shape, self.rank)
        self.backend = str(dist.get_backend())
        self.native_reduce_scatter = native_reduce_scatter
        self.logs: list[list[Collective]] = []
        self._made: dict[tuple[int, ...], dist.ProcessGroup] = {}

    @staticmethod
    def of(mesh_shape: Sequence[int]) -> "Groups":
        """The one Groups for this mesh and the current default process group."""
        known = _BY_WORLD.setdefault(_require_process_group(), {})
        shape = tuple(mesh_shape)
        if shape not in known:
            known[shape] = Groups(shape)
        return known[shape]

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)

    def group(self, axes: Iterable[int]) -> dist.ProcessGroup:
        """The ranks that differ from this one only on `axes`, always in rising order."""
        spanned = tuple(sorted(axis for axis in axes if self.mesh_shape[axis] > 1))
        if self.size(spanned) == math.prod(self.mesh_shape):
            return _require_process_group()
        if spanned not in self._made:
            for ranks in group_ranks(self.mesh_shape, spanned).tolist():
                group = dist.new_group(ranks)
                if self.rank in ranks:
                    self._made[spanned] = group
        return self._made[spanned]

    @contextmanager
    def recording(self) -> Iterator[list[Collective]]:
        """A list that gains each collective started inside the block."""
        log: list[Collective] = []
        self.logs.append(log)
        try:
            yield log
        finally:
            self.logs = [other for other in self.logs if other is not log]


# Weak, so that the groups of a destroyed process group go with it and are never handed to the next.
_BY_WORLD: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], Groups]] = WeakKeyDictionary()


def _require_process_group() -> dist.ProcessGroup:
    world = dist.group.WORLD
    if world is None:
        raise InputError(
            "There is no process group. Start the ranks with torchrun, "
            "and call torch.distributed.init_process_group first."
        )
    return world
