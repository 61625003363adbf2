"""A training job in a launcher's terms, from a candidate of the search or from a finished plan."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from shardplan.cluster import Cluster, load_cluster
from shardplan.costs.launcher_profiles import LauncherProfile, profile_of
from shardplan.errors import InputError
from shardplan.graph.analysis.structure import layer_of
from shardplan.launchers.architecture import Architecture
from shardplan.plans.plan import Plan
from shardplan.plans.reading import options_of, pipeline_of
from shardplan.sharding.caching import cached
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.launch import Launch
from shardplan.sharding.options import Options
from shardplan.sharding.pipeline import Pipeline, Schedule
from shardplan.sharding.recipe import Recipe, parse_recipe, roles_named
from shardplan.sharding.roles import AxisRole
from shardplan.sharding.workload import Workload

SAVED_TENSORS = "recomputing or offloading single tensors"
BLOCK_PARTS = "cuts inside blocks"
COUNTING = "counting forwards for a balancing loss over the whole batch"
_WORDS = {"saved-tensors": SAVED_TENSORS, "block-parts": BLOCK_PARTS, "counting-forward": COUNTING}
_JUDGED_ELSEWHERE = {
    "compile",
    "fused-loss",
    "float8",
    "mxfp8",
    "nvfp4",
    "experts",
    "attention-patterns",
    "pipeline",
    "ring",
    "empty-chunks",
    "multi-token-prediction",
    "mixed-cluster",
    *Schedule,
}


@dataclass(frozen=True, slots=True)
class TrainingJob:
    model: Architecture
    cluster: Cluster
    options: Options
    recipe: Recipe
    roles: tuple[AxisRole, ...]
    """Of the mesh's axes that are longer than one, outermost first."""
    batch: int
    seq: int | None
    micro_batch: int
    micro_batches: int
    recompute: str
    """In a pipeline, a number of blocks counts in each chunk."""
    pipeline: Pipeline | None
    runtime_only: tuple[str, ...]
    """What it counts on that only shardplan's runtime does."""
    plan: Plan | None = None
    """None during the search."""
    offloaded: Collection[str] = ()
    """The nodes whose saved tensors wait on the host, in a plan for a launcher that offloads whole blocks."""

    @classmethod
    def of_config(cls, config: ParallelConfig, recipe: Recipe) -> Self:
        workload, axes = config.workload, zip(config.roles, config.mesh.shape, strict=True)
        offloaded = config.saved.offloaded if workload.profile.offloads_blocks else ()
        return cls(
            architecture_of(workload),
            config.cluster,
            workload.options,
            recipe,
            tuple(role for role, size in axes if size > 1 or role == AxisRole.PP),
            workload.batch,
            workload.seq,
            config.micro_batch,
            config.passes,
            config.recompute_text,
            config.pipeline,
            (SAVED_TENSORS,) * bool(config.saved and not offloaded),
            offloaded=offloaded,
        )

    @classmethod
    def of_plan(cls, plan: Plan, model: Architecture) -> Self:
        recipe = Recipe(**parse_recipe(plan.recipe or {}))
        cluster = load_cluster(plan.cluster, allow_files=False)
        named = roles_named(plan.mesh.names) or []
        roles = tuple(role for role, size in zip(named, plan.mesh.shape, strict=False) if size > 1)
        ends = [chunk.blocks[1] for stage in plan.stages for chunk in stage.chunks]
        pipeline = pipeline_of(plan, max(ends)) if ends else None
        if (
            recipe.devices != cluster.devices
            or recipe.pp != (pipeline.stages if pipeline else 1)
            or len(named) != len(plan.mesh.shape)
            or not (recipe.has_axes(named, plan.mesh.shape) and recipe.has_ranks_for_experts)
        ):
            raise InputError(
                f"The plan is damaged: its recipe {recipe} is not that of its mesh on {cluster.name}. "
                "For other degrees, use `shardplan estimate --recipe`."
            )
        options, saved = options_of(plan), plan.saved_tensors
        offloaded = saved.offloaded if saved and profile_of(options.launcher).offloads_blocks else ()
        judged = _JUDGED_ELSEWHERE | {"saved-tensors"} if offloaded else _JUDGED_ELSEWHERE
        return cls(
            model,
            cluster,
            options,
            recipe,
            roles,
            plan.workload.batch,
            plan.workload.seq,
            plan.micro_batch,
            plan.passes,
            plan.recompute,
            pipeline,
            tuple(_WORDS.get(name, name) for name in plan.requires if name not in judged),
            plan,
            offloaded,
        )

    @property
    def launch(self) -> Launch:
        recomputes = self.recompute not in ("none", "selective") or SAVED_TENSORS in self.runtime_only
        return Launch(
            self.model.graph,
            self.model.expert_counts,
            self.options,
            self.cluster,
            self.recipe,
            self.pipeline,
            micro_batches=self.micro_batches,
            micro_batch=self.micro_batch,
            seq=self.seq or 0,
            drops_activations=recomputes or bool(self.offloaded),
        )

    def profile(self, launcher: str) -> LauncherProfile:
        """What that launcher's export turns on, which is what a plan for it is priced with."""
        return self.launch.narrowed(profile_of(launcher, self.options.overlap))

    def requires(self, name: str) -> bool:
        return self.plan is not None and name in self.plan.requires

    @property
    def fuses_loss(self) -> bool:
        """Whether that was asked for, or the search took it."""
        return bool(self.options.fused_loss) or self.requires("fused-loss")

    @property
    def spare_bytes(self) -> int:
        assert self.plan is not None
        memory = self.plan.memory
        return memory.limit_bytes - memory.reserve_bytes - memory.peak_bytes

    @property
    def data_ranks(self) -> int:
        return self.recipe.replicate * self.recipe.shard

    @property
    def stage(self) -> int:
        """The ZeRO stage; 0 where nothing is sharded."""
        recipe, profile = self.recipe, profile_of(self.options.launcher)
        over_sequence = (profile.shards_over_sequence or recipe.zero < 3) and recipe.cp * recipe.ulysses > 1
        return recipe.zero if recipe.shard > 1 or over_sequence else 0

    @property
    def sequence_parallel(self) -> bool:
        return self.recipe.tp > 1 and bool(self.recipe.sp)

    @property
    def recomputed_blocks(self) -> int:
        count = self.recompute.split()[0]
        return int(count) if count.isdecimal() else len(self.model.layers) * (self.recompute != "none")

    @property
    def offloaded_blocks(self) -> int:
        nodes = self.model.graph.by_name
        layers = {layer_of(nodes[name].module) for name in self.offloaded if name in nodes}
        return len(layers.intersection(self.model.layers))

    @property
    def per_node(self) -> int:
        return self.cluster.node_devices

    @property
    def nodes(self) -> int:
        return self.cluster.nodes

    def names(self, key: str) -> bool:
        """Whether the user gave this key of the recipe."""
        return key in (self.options.recipe or {})


@cached
def architecture_of(workload: Workload) -> Architecture:
    return Architecture(workload.graph)
