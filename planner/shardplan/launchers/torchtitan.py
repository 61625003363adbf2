"""torchtitan: a Python function that returns its trainer's config."""

from collections.abc import Iterator

from shardplan.launchers.architecture import Architecture
from shardplan.launchers.fsdp import regathering, sequence_limits
from shardplan.launchers.job import Job
from shardplan.launchers.launcher import Departure, Launcher

FAMILIES = ("llama", "mistral", "qwen3")


class Torchtitan(Launcher):
    name = package = "torchtitan"
    version = "0.4.0"
    parallelisms = ("tp", "sp", "cp", "ulysses")
    features = ("--compile", "--fused-loss")
    recomputes = ("none", "selective", "full")

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        decoder = model.decoder
        if decoder is None or decoder.family not in FAMILIES:
            yield f"it builds its own models, and the export knows causal ones of type {', '.join(FAMILIES)}"
        elif decoder.qkv_bias or decoder.other_bias:
            yield "its projections have no bias"
        elif decoder.family != "qwen3" and decoder.heads * decoder.head_dim != decoder.hidden:
            yield "its Llama has heads that add up to the hidden size"
        elif model.window(seq or 0):
            yield "its Llama and Qwen3 have no sliding window"
        elif model.config.get("hidden_act", "silu") != "silu" or model.config.get("attention_dropout"):
            yield "its Llama and Qwen3 use SiLU and no dropout"
        elif model.rope["rope_type"] not in ("default", "default" if decoder.family == "qwen3" else "llama3"):
            yield f"the export has no rotary scaling of type {model.rope['rope_type']}"

    def limits(self, job: Job) -> Iterator[str]:
        yield from sequence_limits(job)

    def departures(self, job: Job) -> Iterator[Departure]:
        yield from regathering(job, (2,))
        if job.recompute == "selective":
            yield Departure(
                "it fuses projections, so its selective recompute keeps attention and runs the whole MLP again, "
                "which takes less memory and more time than every second product",
                job.options.recompute == "selective",
            )
