"""The launchers that are driven by Hugging Face's `Trainer`."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardplan.inputs.units import format_bytes
from shardplan.launchers.architecture import Architecture
from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Launcher
from shardplan.launchers.script_templates import NO_CHECKPOINTS, as_json, training_script

REDUCE_EACH_MICRO_BATCH = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}}
"""Otherwise Trainer defers FSDP's reductions, and every rank holds whole gradients."""


class TrainerLauncher(Launcher):
    optimizers: tuple[str, ...] = ("adamw", "sgd")
    features: tuple[str, ...] = ("--lora", "--freeze", "--attention unfused", "--compile")

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        if not model.config:
            yield "its export loads a Hugging Face model; for one of your own, use torch or shardplan.parallelize"

    def notes(self, job: TrainingJob) -> Iterator[str]:
        recompute = ", with activation checkpointing" if job.recompute == "full" else ""
        yield (
            f"The trainer must run micro-batches of {job.micro_batch}, {job.micro_batches} to a step{recompute}. "
            "training_args.json says so."
        )
        yield f"{NO_CHECKPOINTS}."

    def loads_in_half(self, job: TrainingJob) -> bool:
        """Under LoRA the checkpoint's weights are frozen, so they need no float32 copy."""
        precision, lora = job.options.precision, job.model.lora
        return precision == "bf16" or (precision == "bf16-mixed" and lora is not None and not lora.save)

    def host_memory_note(self, job: TrainingJob, copies: int, where: str) -> str:
        size = format_bytes(copies * job.model.graph.parameter_count * (2 if self.loads_in_half(job) else 4))
        return f"Until they are split, the weights take up to {size} of host memory on {where}."

    def trainer_files(
        self, job: TrainingJob, arguments: Mapping[str, Any], shards_at_load: str = "never"
    ) -> dict[str, str]:
        """`shards_at_load` says when the script loads the model with distributed_config.json."""
        dtype = "bfloat16" if self.loads_in_half(job) else "float32"
        settings = {"shards_at_load": shards_at_load, "loads_in": dtype}
        return {
            "training_args.json": as_json(training_arguments(job) | dict(arguments)),
            "train.py": training_script("trainer", job, settings, launcher=self),
        }


def training_arguments(job: TrainingJob) -> dict[str, Any]:
    """For `TrainingArguments`."""
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.micro_batches,
        "activation_checkpointing": job.recompute == "full",
        "bf16": job.options.precision == "bf16-mixed",
        "optim": "sgd" if job.options.optimizer == "sgd" else "adamw_torch_fused",
    }
    return arguments | ({"torch_compile": True} if job.options.compile else {})
