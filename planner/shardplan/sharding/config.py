"""What the outer search fixes, and the decisions that the solver then makes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardplan.cluster import Cluster, Device, Mesh
from shardplan.resharding import Layout
from shardplan.sharding.headroom import usual_headroom
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recipe import Recipe
from shardplan.sharding.recompute import Recompute, Replays
from shardplan.sharding.roles import DATA_ROLES, EXPERT_ROLES, SEQUENCE_ROLES, AxisRole
from shardplan.sharding.saved_tensors import SavedTensors
from shardplan.sharding.storage import Storage
from shardplan.sharding.strategy import Strategy
from shardplan.sharding.workload import Workload

HOST_MARGIN = 0.2
"""The share of a host's memory that is left to the system, the data loaders and checkpoints."""


@dataclass(frozen=True)
class ParallelConfig:
    workload: Workload
    mesh: Mesh
    roles: tuple[AxisRole, ...]
    recipe: Recipe | None
    micro_batch: int
    passes: int
    recompute: Recompute = field(default_factory=Recompute)
    symbols: tuple[tuple[str, int], ...] = ()
    """The sizes of a micro-batch that is really run, where these are not the planned ones."""
    busy: bool = False
    """Model axes must split every product that they can, and may split the batch."""
    priced_recipe: Recipe | None = None
    """Of a plan that was read back, whose layouts are given: it says how the launcher wraps the model."""
    pipeline: Pipeline | None = None
    """With one, `mesh` is a stage's, and only the pipeline says what is recomputed."""
    prefetch: int = 1
    """How many FSDP groups ahead a gather starts."""
    reducing: int = 1
    """How many FSDP groups' gradients may be travelling at once."""
    saved: SavedTensors = field(default_factory=SavedTensors)

    @property
    def cluster(self) -> Cluster:
        return self.mesh.full_cluster

    @property
    def devices(self) -> int:
        return self.cluster.devices

    @cached_property
    def has_lone_model_axis(self) -> bool:
        """The search also tries such an axis as `busy`, so that a narrow trunk may split samples under a wide top."""
        live = [role for role, size in zip(self.roles, self.mesh.shape, strict=True) if size > 1]
        return self.pipeline is None and live == [AxisRole.MODEL]

    @cached_property
    def data_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, role in enumerate(self.roles) if role in DATA_ROLES)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """A short last micro-batch is priced as a full one."""
        samples = min(self.micro_batch * self.mesh.size(self.data_axes), self.workload.batch)
        return dict(self.symbols) or self.workload.sizes(samples)

    @property
    def counting_passes(self) -> int:
        """The micro-batches that run forward beforehand, to count each expert's tokens. The first counts its own."""
        return self.passes - 1 if self.workload.pooling.counts else 0

    @cached_property
    def replays(self) -> Replays:
        return self.workload.replays(self.recompute)

    @cached_property
    def recomputed(self) -> dict[int, range]:
        return self.replays.recomputed

    @cached_property
    def replayed(self) -> frozenset[int]:
        return self.replays.replayed

    def axes_with(self, *roles: AxisRole) -> tuple[int, ...]:
        """The axes of more than one device that have one of these roles, or have it outside the experts."""
        live = ((axis, role) for axis, role in enumerate(self.roles) if self.mesh.shape[axis] > 1)
        return tuple(axis for axis, role in live if role in roles or role.plain in roles)

    @property
    def recompute_text(self) -> str:
        if self.pipeline:
            return self.pipeline.recompute.spell(self.pipeline.longest)
        return self.recompute.spell(len(self.workload.structure.blocks))

    def recipe_layout(self, parallel: Layout) -> Layout:
        """As in FSDP: a tensor-parallel shard's first dimension is split again, also over the sequence's axes.

        Experts are split first.
        """
        recipe, profile = self.recipe, self.workload.profile
        sharded = recipe and (recipe.shard > 1 or recipe.zero < 3 or profile.shards_over_sequence)
        sharding = (AxisRole.SHARD, *SEQUENCE_ROLES) if sharded else ()
        computing = (AxisRole.TP, *EXPERT_ROLES)
        dims = tuple(tuple(axis for axis in dim if self.roles[axis] in computing) for dim in parallel.dims)
        outer = tuple(axis for axis in self.axes_with(*sharding) if not any(axis in dim for dim in dims))
        return Layout((dims[0] + outer, *dims[1:]) if dims else ())

    def limit_on(self, device: Device) -> int:
        """On a mixed cluster, a limit that is given leaves smaller devices their own."""
        if (limit := self.workload.options.memory_limit) is None:
            return device.memory_bytes
        return min(limit, device.memory_bytes) if self.cluster.pools else limit

    def tensor_limit_on(self, device: Device) -> int:
        return self.limit_on(device) - device.reserve_bytes

    @cached_property
    def smallest_device(self) -> Device:
        """Of the stages' devices, that with least room for tensors."""
        if not self.cluster.pools:
            return self.cluster.device
        return min(self.mesh.stage_devices, key=self.tensor_limit_on)

    @property
    def limit_bytes(self) -> int:
        return self.limit_on(self.smallest_device)

    @property
    def tensor_limit_bytes(self) -> int:
        return self.tensor_limit_on(self.smallest_device)

    @cached_property
    def memory_weights(self) -> tuple[float, ...]:
        """By stage, what one of its bytes counts against the smallest device's budget, with headroom or without."""
        if not self.mesh.is_mixed:
            return (1.0,) * self.mesh.stages

        def rooms(device: Device) -> tuple[int, int]:
            is_exact, limit = self.workload.options.memory_limit is not None, self.tensor_limit_on(device)
            return max(limit, 1), max(limit - (0 if is_exact else usual_headroom(self.workload, device)), 1)

        least = rooms(self.smallest_device)
        return tuple(max(map(operator.truediv, least, rooms(each))) for each in self.mesh.stage_devices)

    @property
    def host_limit_bytes(self) -> int:
        """What one device may offload to its host: nothing if it has no link to it."""
        if not self.cluster.device.host_bytes_per_second:
            return 0
        return int((1 - HOST_MARGIN) * self.cluster.host_share_bytes(self.workload.options.host_memory))


@dataclass(frozen=True)
class Sharding:
    config: ParallelConfig
    choices: Sequence[Strategy | Storage]
    """By decision node."""

    def strategy(self, index: int) -> Strategy:
        choice = self.choices[self.config.workload.structure.decision_of[index]]
        assert isinstance(choice, Strategy)
        return choice

    def storage(self, index: int) -> Storage:
        choice = self.choices[self.config.workload.structure.decision_of[index]]
        assert isinstance(choice, Storage)
        return choice
