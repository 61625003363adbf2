"""How each launcher runs a recipe, where that changes the time or the memory."""

from dataclasses import dataclass
from typing import Literal

from shardplan.cluster.fitted import FITTED


@dataclass(frozen=True, slots=True)
class Habits:
    """The defaults are those of shardplan's own runtime, which are also FSDP2's."""

    fused_kernels: bool = False
    """Norms, activations, rotary embeddings and dropout have kernels of their own, without compiling."""
    flat_buffers: bool = False
    """Weights' copies and gradients live in buffers that last, which products and collectives use in place."""
    overlaps: bool = True
    """Below ZeRO-3, gathers and reductions run beside compute. At ZeRO-3 they always do."""
    regathers: bool = False
    """An activation that was gathered is never kept for backward, but gathered again."""
    half_reductions: Literal["none", "sharded", "all"] = "none"
    """The gradients that travel in the computing type and not in the master's."""
    shards_over_sequence: bool = False
    """Parameters are sharded over the axes that split the sequence, even with no `shard` degree."""
    tuned_attention: float = 0.0
    """From 0 for the stock attention kernels to 1 for those made for the device."""
    host: float = 1.0
    """Its host time for a kernel, as a multiple of eager PyTorch's."""


OWN = Habits()
HABITS = {
    "torch": OWN,
    "torchtitan": Habits(shards_over_sequence=True, **FITTED["launchers"]["torchtitan"]),
    "accelerate": Habits(shards_over_sequence=True, half_reductions="sharded"),
    "transformers": OWN,
    "megatron": Habits(
        fused_kernels=True,
        flat_buffers=True,
        overlaps=False,
        regathers=True,
        tuned_attention=1.0,
        **FITTED["launchers"]["megatron"],
    ),
    "deepspeed": Habits(half_reductions="all"),
}
