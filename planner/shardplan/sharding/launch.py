"""What a launcher overlaps in one run, under the conditions that its own source sets.

The simulator and the exports both read this, so that a flag is priced only where it is turned on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardplan.cluster import Cluster
from shardplan.costs.launcher_profiles import LauncherProfile
from shardplan.costs.number_formats import NVFP4
from shardplan.graph.graph import Graph
from shardplan.graph.passes.packing import document_length_of
from shardplan.graph.prediction_layers import added_layers
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.options import Options
from shardplan.sharding.pipeline import Pipeline
from shardplan.sharding.recipe import Recipe

SHORT_LAYER_SECONDS = 1.5e-3
"""About what Megatron's host takes to issue a dense layer's forward."""
GRAPH_BUFFERS = 8
"""An estimate, in hidden states, of what CUDA graphs hold: their inputs and outputs, and a pool of their own."""
FLOAT8_STAGING_BUFFERS = 8
"""In bfloat16 hidden states: of Transformer Engine's twelve, the eight for gathers are then half as large."""
_WITHOUT_PEER_MEMORY = ("pcie", "gloo")


@dataclass(frozen=True, slots=True)
class Launch:
    """All that the conditions depend on."""

    graph: Graph
    expert_counts: Sequence[int]
    options: Options
    cluster: Cluster
    recipe: Recipe
    pipeline: Pipeline | None
    micro_batches: int
    micro_batch: int
    seq: int
    drops_activations: bool
    """It recomputes whole blocks, or offloads."""

    def narrowed(self, profile: LauncherProfile) -> LauncherProfile:
        """The profile without what this run does not meet the conditions for."""
        narrow = _CONDITIONS.get(profile.name)
        return narrow(self, profile) if narrow and profile.is_conditional else profile

    @property
    def tokens(self) -> int:
        return group_tokens(self.recipe, self.micro_batch, self.seq)

    @property
    def is_interleaved(self) -> bool:
        return self.pipeline is not None and self.pipeline.interleave > 1

    @property
    def needs_runtime(self) -> bool:
        """Whether plain FSDP2 and DTensor cannot run it: they neither cut a model nor split or pad its experts.

        Nor does transformers' own attention skip the scores between packed documents, or outside a window.
        """
        if document_length_of(self.graph) or self.graph.shortest_reach < self.seq:
            return True
        recipe = self.recipe
        ways = recipe.shard * (recipe.cp * recipe.ulysses if recipe.shard > 1 or recipe.zero < 3 else 1)
        return recipe.pp * recipe.ep > 1 or any(recipe.tp > 1 or count % ways for count in self.expert_counts)

    @property
    def may_fuse_collectives(self) -> bool:
        """Kernels that overlap a product with its gather or scatter write to their peers' memory, in half precision."""
        recipe, levels = self.recipe, self.cluster.levels
        if recipe.tp == 1 or not recipe.sp or self.options.precision == "fp32":
            return False
        return levels[-1].size % recipe.tp == 0 and levels[-1].kind not in _WITHOUT_PEER_MEMORY

    @property
    def wants_cuda_graphs(self) -> bool:
        """They take memory, so only layers that may wait for the host get them: short ones, and those with experts.

        Megatron captures none under its FSDP, nor with recomputed blocks, recomputed dropout or offload.
        """
        if self.options.cuda_graphs == "none" or self.drops_activations:
            return False
        if self.recipe.zero > 1 and self.recipe.shard > 1:
            return False
        if self.options.recompute == "selective" and has_dropout(self.graph):
            return False
        dtype = "bfloat16" if self.options.precision in ("bf16-mixed", "bf16", "fp32") else "float8"
        flops = 24 * _hidden_size(self.graph) ** 2 * self.tokens / self.recipe.tp
        return bool(self.expert_counts) or flops < SHORT_LAYER_SECONDS * self.cluster.device.peak_flops(dtype)

    @property
    def may_pair_micro_batches(self) -> bool:
        """Whether Megatron can hide one micro-batch's dispatch, forward, behind another's backward.

        Its recompute then replays no dropout. Tensor parallelism wants a single queue of kernels, and this several.
        The paired schedule knows no hybrid, and passes by the hooks that offload.
        """
        recipe, options = self.recipe, self.options
        is_replayable = not _settings(self.graph).get("attention_dropout")
        is_replayable &= added_layers(self.graph) < 2  # it replays one multi-token prediction layer at most
        return (
            recipe.ep > 1
            and recipe.tp == 1
            and not is_hybrid(self.graph)
            and options.offload != "activations"
            and self.micro_batches > 1
            and options.precision != "fp32"
            and (self.pipeline is None or self.is_interleaved)
            and (is_replayable or options.recompute == "none")
        )


def _megatron(launch: Launch, most: LauncherProfile) -> LauncherProfile:
    """Transformer Engine overlaps no expert's products, no latent attention, and no hybrid that predicts further.

    Pairing micro-batches takes memory and host time, so the export does it only where tokens cross the network.
    """
    is_dense = not (launch.expert_counts or (is_hybrid(launch.graph) and added_layers(launch.graph)))
    quantized, travels_far = launch.options.number_format, launch.recipe.ep > launch.cluster.domain_devices
    fuses = is_dense and launch.may_fuse_collectives and quantized is not NVFP4  # its buffers take no float4
    return replace(
        most,
        overlaps_stages=most.overlaps_stages and launch.is_interleaved,
        overlaps_products=most.overlaps_products and fuses,
        staging_buffers=FLOAT8_STAGING_BUFFERS if quantized else most.staging_buffers,
        overlaps_dispatch=most.overlaps_dispatch and travels_far and launch.may_pair_micro_batches,
        graphed_host=most.graphed_host if launch.wants_cuda_graphs else 1.0,
    )


def _torchtitan(launch: Launch, most: LauncherProfile) -> LauncherProfile:
    """Its asynchronous layers compute both gradients at once, so a split backward would run them twice.

    They take the place of quantized layers.
    """
    is_split = launch.pipeline is not None and launch.pipeline.schedule.splits_backward
    fuses = launch.may_fuse_collectives and not is_split and launch.options.number_format is None
    return replace(most, overlaps_products=most.overlaps_products and fuses)


def _deepspeed(launch: Launch, most: LauncherProfile) -> LauncherProfile:
    """Only its ZeRO optimizers reduce during backward, and ZeRO-1 in bfloat16 runs its BF16_Optimizer."""
    stage = launch.recipe.zero if launch.recipe.shard > 1 else 0
    is_plain = stage == 1 and launch.options.precision != "fp32"
    overlaps = most.overlaps and stage > 0 and not is_plain
    return replace(most, overlaps=overlaps, all_reduces=stage < 3, whole_gradients=is_plain)


def _torch(launch: Launch, most: LauncherProfile) -> LauncherProfile:
    return most if launch.needs_runtime else replace(most.without_overlap(), adds_in_place=False)


_CONDITIONS: Mapping[str, Callable[[Launch, LauncherProfile], LauncherProfile]] = {
    "megatron": _megatron,
    "torchtitan": _torchtitan,
    "torch": _torch,
    "deepspeed": _deepspeed,
}


def profile_for(config: ParallelConfig) -> LauncherProfile:
    """The workload's profile as it holds for a config of the whole model."""
    workload, recipe = config.workload, config.recipe or config.priced_recipe
    if recipe is None or workload.profile.name not in _CONDITIONS:
        return workload.profile
    recompute = (config.pipeline or config).recompute
    return Launch(
        workload.graph,
        workload.expert_counts,
        workload.options,
        config.cluster,
        recipe,
        config.pipeline,
        micro_batches=config.passes,
        micro_batch=config.micro_batch,
        seq=workload.seq or 0,
        drops_activations=(recompute.blocks > 0 and not recompute.selective) or bool(config.saved),
    ).narrowed(workload.profile)


def group_tokens(recipe: Recipe, micro_batch: int, seq: int | None) -> int:
    """A micro-batch's tokens in one tensor-parallel group."""
    return micro_batch * (seq or 0) // (recipe.cp * recipe.ulysses)


def staging_bytes(profile: LauncherProfile, graph: Graph, tokens: int) -> int:
    """What a launcher keeps to overlap products and to replay graphs, for a tensor-parallel group's tokens."""
    buffers = profile.staging_buffers * profile.overlaps_products + GRAPH_BUFFERS * profile.has_cuda_graphs
    return buffers * tokens * _hidden_size(graph) * 2


def _hidden_size(graph: Graph) -> int:
    settings = _settings(graph)
    hidden = settings.get("hidden_size", settings.get("n_embd"))
    return hidden if isinstance(hidden, int) else 0


def has_dropout(graph: Graph) -> bool:
    return any(map(_settings(graph).get, ("attention_dropout", "attn_pdrop", "resid_pdrop")))


def is_hybrid(graph: Graph) -> bool:
    """Whether Megatron builds it from a pattern of layers, with Mamba among them."""
    return "mamba_num_heads" in _settings(graph)


def _settings(graph: Graph) -> Mapping[str, Any]:
    """Hugging Face's config; empty for a model of one's own."""
    config = graph.origin.get("config")
    return config if isinstance(config, Mapping) else {}
