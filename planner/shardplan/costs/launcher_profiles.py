"""How each launcher runs a recipe, where that changes the time or the memory."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from shardplan.cluster.fitted import FITTED
from shardplan.cluster.hardware import AttentionKernel
from shardplan.errors import InputError, suggestion


@dataclass(frozen=True, slots=True)
class LauncherProfile:
    """The defaults are those of FSDP2. It overlaps at most this much: sharding/launch.py has the conditions."""

    name: str = ""
    is_own: bool = False
    """It runs experts and recompute as shardplan's runtime does."""
    is_conditional: bool = True
    """What it overlaps depends on the run."""
    adds_in_place: bool = False
    """The product that gives a weight's gradient adds it to the sum of earlier micro-batches."""
    schedules: tuple[str, ...] = ("1f1b",)
    """Those of pipelines that it runs."""
    overlaps_stages: bool = False
    """A pipeline's transfers, and a stage's gathers and reductions of once a step, run beside compute."""
    overlaps_products: bool = False
    """A linear layer's collectives run beside its products: in pieces forward, and beside the weight's gradient."""
    fused_hiding: float = 0.0
    """If instead its kernels fuse each product with its collectives, in both directions: the share that they hide."""
    overlaps_dispatch: bool = False
    """Tokens travel to their experts and back while other tokens are computed."""
    paired_hiding: float = 0.0
    """If those are of another micro-batch, which then runs its backward: the share of their travel that is hidden."""
    ring_attention: bool = False
    """Context parallelism may pass keys and values round a ring, beside attention, instead of gathering them."""
    staging_buffers: int = 0
    """How many buffers, each of a micro-batch's hidden states, it keeps in order to overlap products."""
    retains_graph: bool = False
    """A split backward keeps all that forward saved until the weights' gradients are computed."""
    fused_kernels: bool = False
    """Norms, activations, rotary embeddings and dropout have kernels of their own, without compiling."""
    keeps_quantized: bool = False
    """As Transformer Engine does, it quantizes weights once a step, and a linear layer saves its input quantized."""
    recomputes_modules: bool = False
    """Its selective recompute runs some modules of each block again, and keeps all else."""
    in_place_loss: bool = False
    """The cross-entropy makes no float32 copy of the logits, and writes their gradient over them."""
    flat_buffers: bool = False
    """Weights' copies and gradients live in buffers that last, which products and collectives use in place."""
    overlaps: bool = True
    """Below ZeRO-3, gathers and reductions run beside compute. At ZeRO-3 they always do."""
    may_block: bool = False
    """It has a switch that turns `overlaps` off."""
    all_reduces: bool = False
    """Below ZeRO-3 it all-reduces gradients where a reduce-scatter would do, and its gathers block."""
    whole_gradients: bool = False
    """At ZeRO-1 all gradients lie in one float32 buffer that lasts, and travel in one bfloat16 copy of it."""
    regathers: bool = False
    """An activation that was gathered is never kept for backward, but gathered again."""
    half_reductions: Literal["none", "sharded", "all"] = "none"
    """The gradients that travel in the computing type and not in the master's."""
    shards_over_sequence: bool = False
    """Parameters are sharded over the axes that split the sequence, even with no `shard` degree."""
    splits_loss: bool = True
    """Tensor parallelism splits the loss by classes. Otherwise every rank holds all the logits."""
    autocast: bool = False
    """Where no FSDP wraps the model, mixed precision is `torch.autocast` over float32 weights."""
    ddp: bool = False
    """Replicas alone run under DistributedDataParallel, and not under FSDP."""
    even_stages: bool = False
    """Unless told otherwise it deals out a pipeline's layers evenly, whatever the embedding and the head weigh."""
    offloads_blocks: bool = False
    """Asked to offload, it takes all that its first so many blocks save, and has the whole forward to copy that."""
    trains_prediction_layers: bool = False
    """It builds the multi-token prediction layers of a config, which transformers leaves out."""
    pads_vocabulary: bool = False
    """So that each rank's part of the head suits cuBLAS's fast kernels."""
    joins_projections: bool = False
    """Linear layers that read one input share its quantized copy."""
    masks_densely: bool = False
    """It gives a window to the kernel as a mask of all scores, so that none is skipped."""
    attention: AttentionKernel = AttentionKernel.STOCK
    split_attention: AttentionKernel = AttentionKernel.FLASH_2
    """Its kernels for whole sequences, and for those whose queries context parallelism splits."""
    split_speed: float = 1.0
    """The share of its speed that the second keeps there."""
    streaming: float = 1.0
    """The memory bandwidth that its fused kernels reach, as a multiple of the device's usual share."""
    grouped: float = 1.0
    """The speed of its experts' products, as a multiple of that of the device's best grouped kernel."""
    unfused_speed: float = 1.0
    """That of the strided and broadcast kernels for its experts' clamps and biases, as a share of other eager ones'."""
    host: float = 1.0
    """Its host time for a kernel, as a multiple of eager PyTorch's."""
    expert_launch: float = 0.0
    """If it launches each expert's products and conversions apart: the host's time for one, as a share of a call."""
    graphed_host: float = 1.0
    """The share of its host time that is left if it replays layers from CUDA graphs, which hold no experts."""
    jitter: float = FITTED["hosts"]["jitter"]
    """How much longer a layer takes if its host and its device need equally long, since neither is steady."""
    held: float = 0.0
    """The share of a blocking collective's time in which its host issues nothing."""
    cache: float = 0.0
    """The share of reserved memory that its published runs had beyond the predicted tensors."""

    @property
    def has_cuda_graphs(self) -> bool:
        return self.graphed_host < 1

    def without_overlap(self) -> Self:
        return replace(
            self,
            overlaps=not self.may_block,
            overlaps_stages=False,
            overlaps_products=False,
            overlaps_dispatch=False,
            ring_attention=False,
            graphed_host=1.0,
        )


OWN = LauncherProfile(
    is_own=True,
    adds_in_place=True,
    schedules=("1f1b", "zero-bubble", "dualpipe-v"),
    overlaps_stages=True,
    overlaps_products=True,
    overlaps_dispatch=True,
    ring_attention=True,
)
LAUNCHER_PROFILES = {
    "torch": replace(OWN, name="torch"),
    "torchtitan": LauncherProfile(
        "torchtitan",
        schedules=OWN.schedules,
        retains_graph=True,
        overlaps_products=True,
        shards_over_sequence=True,
        joins_projections=True,
        attention=AttentionKernel.FLASH_3,
        split_attention=AttentionKernel.FLEX,
        **FITTED["launchers"]["torchtitan"],
    ),
    "accelerate": LauncherProfile(
        "accelerate",
        shards_over_sequence=True,
        half_reductions="sharded",
        splits_loss=False,
        autocast=True,
        ddp=True,
        masks_densely=True,
        split_attention=AttentionKernel.STOCK,
        # torchtitan's published runs had the same code of torch's.
        split_speed=FITTED["launchers"]["torchtitan"]["split_speed"],
    ),
    "transformers": LauncherProfile("transformers", splits_loss=False, autocast=True, masks_densely=True),
    "megatron": LauncherProfile(
        "megatron",
        overlaps_stages=True,
        overlaps_products=True,
        overlaps_dispatch=True,
        ring_attention=True,
        staging_buffers=12,  # Transformer Engine's: forward and two backward, for each of a layer's four products
        fused_kernels=True,
        keeps_quantized=True,
        recomputes_modules=True,
        in_place_loss=True,
        flat_buffers=True,
        may_block=True,
        regathers=True,
        even_stages=True,
        offloads_blocks=True,
        trains_prediction_layers=True,
        pads_vocabulary=True,
        grouped=0.8,  # an estimate: a little lower, a product for each expert wins, so no fit can settle it
        joins_projections=True,
        attention=AttentionKernel.TUNED,
        split_attention=AttentionKernel.TUNED,
        **FITTED["launchers"]["megatron"],
    ),
    "deepspeed": LauncherProfile(
        "deepspeed",
        may_block=True,
        all_reduces=True,
        whole_gradients=True,
        half_reductions="all",
        masks_densely=True,
        splits_loss=False,
    ),
}


def parse_launcher(given: Any) -> str:
    """A launcher's name, perhaps with a version, as in `torchtitan==0.4.0`."""
    text = str(given).strip().lower()
    name = re.fullmatch(r"([a-z]+)(\s*(==?|@)\s*[\w.+]{1,30})?", text)
    if not name or name[1] not in LAUNCHER_PROFILES:
        names, hint = ", ".join(LAUNCHER_PROFILES), suggestion(text[:60], LAUNCHER_PROFILES)
        raise InputError(f"The launcher must be one of {names}, not '{text[:60]}'.{hint}")
    return text


def profile_of(launcher: str | None, overlap: str = "auto") -> LauncherProfile:
    profile = OWN if launcher is None else LAUNCHER_PROFILES[re.split(r"\W", launcher)[0]]
    return profile if overlap == "auto" else profile.without_overlap()
