"""The process groups of a mesh, each made once."""

import atexit
import functools
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from shardplan.cluster import group_ranks
from shardplan.compat.distributed import keep_gloo_from_preempting
from shardplan.errors import InputError
from shardplan.inputs.shapes import format_shape
from shardplan.resharding import coordinates

GLOO_EXIT_SECONDS = 0.25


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
    With `stages`, the mesh is one stage's, each stage is a run of the world's ranks, and `rank` counts within it.
    Stages run different steps, so all their groups are made at the start.
    `native_reduce_scatter` is by default on everywhere but for gloo, whose own moves twice the bytes. With it,
    an uneven bucket is padded, so that it keeps the native reduce-scatter and all-gather.
    """

    def __init__(
        self, mesh_shape: Sequence[int], stages: int = 1, *, native_reduce_scatter: bool | None = None
    ) -> None:
        self.mesh_shape, self.stages = tuple(mesh_shape), stages
        devices = math.prod(self.mesh_shape) * stages
        _require_process_group()
        if dist.get_world_size() != devices:
            whole = (self.mesh_shape[0] * stages, *self.mesh_shape[1:])
            raise InputError(
                f"The mesh {format_shape(whole)} has {devices} devices, but the process group has "
                f"{dist.get_world_size()} ranks. Start {devices} ranks, or use another mesh."
            )
        self.stage, self.rank = divmod(dist.get_rank(), devices // stages)
        self.coords = coordinates(self.mesh_shape, self.rank)
        self.backend = str(dist.get_backend())
        if "gloo" in dist.get_backend_config():
            _let_gloo_finish_at_exit()
            keep_gloo_from_preempting()
        self.native_reduce_scatter = native_reduce_scatter
        self.logs: list[list[Collective]] = []
        self._made: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self._across: dict[tuple[tuple[int, ...], Hashable], dist.ProcessGroup | None] = {}
        if stages > 1:
            axes = [axis for axis, size in enumerate(self.mesh_shape) if size > 1]
            for count in range(len(axes) + 1):
                for spanned in combinations(axes, count):
                    self.group(spanned)
            self.connect(range(stages))

    @staticmethod
    def of(mesh_shape: Sequence[int], stages: int = 1) -> "Groups":
        """The one Groups for this mesh and the current default process group."""
        known = _BY_WORLD.setdefault(_require_process_group(), {})
        key = tuple(mesh_shape), stages
        if key not in known:
            known[key] = Groups(*key)
        return known[key]

    def __deepcopy__(self, memo: object) -> "Groups":
        """A copy of a model runs on the same ranks."""
        return self

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)

    def group(self, axes: Iterable[int]) -> dist.ProcessGroup:
        """The ranks that differ from this one only on `axes`, always in rising order."""
        spanned = tuple(sorted(axis for axis in axes if self.mesh_shape[axis] > 1))
        if self.size(spanned) == dist.get_world_size():
            return _require_process_group()
        if spanned not in self._made:
            rows = group_ranks((self.stages, *self.mesh_shape), [axis + 1 for axis in spanned])
            made = self._own_of(rows.tolist())
            assert made is not None
            self._made[spanned] = made
        return self._made[spanned]

    def world_rank(self, stage: int, rank: int | None = None) -> int:
        """Of a stage's rank: by default, the one in this rank's place."""
        return stage * math.prod(self.mesh_shape) + (self.rank if rank is None else rank)

    def connect(self, stages: Iterable[int], channel: Hashable = None) -> None:
        """On the ranks of all stages together: prepares `across` for these. Each channel is a group of its own."""
        members = tuple(stages)
        if (members, channel) not in self._across:
            rows = [[self.world_rank(s, at) for s in members] for at in range(math.prod(self.mesh_shape))]
            self._across[members, channel] = self._own_of(rows)

    def from_stage(self, tensor: torch.Tensor, stage: int) -> torch.Tensor:
        """On all stages together: fills a contiguous tensor with what that stage has in its own."""
        if self.stages > 1 and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=self.across(), group_src=stage)
        return tensor

    def across(self, stages: Iterable[int] | None = None, channel: Hashable = None) -> dist.ProcessGroup:
        """The ranks in this one's place in these stages, by default in all."""
        group = self._across[tuple(range(self.stages) if stages is None else stages), channel]
        assert group is not None
        return group

    def _own_of(self, rows: list[list[int]]) -> dist.ProcessGroup | None:
        own, rank = None, dist.get_rank()
        for ranks in rows:
            if rank in ranks:
                own = dist.new_group(ranks)
                keep_gloo_from_preempting()
            elif self.backend != "fake":  # whose other ranks do not exist
                dist.new_group(ranks)
        return own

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
_BY_WORLD: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[tuple[int, ...], int], Groups]] = (
    WeakKeyDictionary()
)


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """Gives gloo's threads time to free the last collectives' tensors.

    They take the GIL for that, and abort the process if Python is ending by then. `destroy_process_group` joins them
    only if no model holds the group, and torch has no other way to wait for them (pytorch/pytorch#179291).
    """
    atexit.register(time.sleep, GLOO_EXIT_SECONDS)


def _require_process_group() -> dist.ProcessGroup:
    world = dist.group.WORLD
    if world is None:
        raise InputError(
            "There is no process group. Start the ranks with torchrun, "
            "and call torch.distributed.init_process_group first."
        )
    return world
