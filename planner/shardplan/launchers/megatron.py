"""Megatron-LM: the flags of `pretrain_gpt.py`."""

from collections.abc import Iterator

from shardplan.launchers.architecture import LLAMA_LIKE, Architecture
from shardplan.launchers.job import Job
from shardplan.launchers.launcher import Launcher

FAMILIES = ("gpt2", *LLAMA_LIKE)


class Megatron(Launcher):
    name = "megatron"
    package = "megatron-core"
    version = "0.21.0"
    also_checked = ("0.16.1",)
    parallelisms = ("tp", "sp", "cp", "ulysses")
    precisions = ("bf16-mixed", "fp32", "fp8")
    optimizers = ("adamw", "sgd")
    features = ("--attention unfused",)
    recomputes = (
        "none",
        "full",
        "blocks",
    )  # what it calls selective runs attention again, where ours keeps it
    split_families = FAMILIES

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        decoder = model.decoder
        if decoder is None:
            yield f"it builds its own models, and the export knows causal ones of type {', '.join(FAMILIES)}"
        elif decoder.family == "gpt2":
            if not str(model.config.get("activation_function", "gelu")).startswith("gelu"):
                yield "the export's GPT uses GELU"
        elif decoder.other_bias:
            yield "the export's gated models have a bias on Q, K and V at most"
        elif model.config.get("hidden_act", "silu") != "silu":
            yield "the export's gated models use SiLU"
        elif model.window(seq or 0) and "full_attention" in (model.config.get("layer_types") or ()):
            yield "the export gives a sliding window to all layers or none"
        elif model.rope["rope_type"] not in ("default", "llama3"):
            yield f"the export has no rotary scaling of type {model.rope['rope_type']}"

    def limits(self, job: Job) -> Iterator[str]:
        if job.stage and job.options.optimizer != "adamw":
            yield "it shards only Adam's state"
        splits_sequence = job.recipe.cp * job.recipe.ulysses > 1
        if splits_sequence and (job.options.attention == "unfused" or job.options.precision == "fp32"):
            yield "its context parallelism needs fused attention in half precision"
        if (job.seq or 1) % (2 * job.recipe.ulysses) and job.recipe.ulysses > 1:
            yield f"a sequence of {job.seq} does not split into {2 * job.recipe.ulysses} equal pieces"
