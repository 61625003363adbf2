"""transformers: the `DistributedConfig` that `from_pretrained` takes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Departure, experts_within_shard, known_mixture
from shardplan.launchers.script_templates import as_json
from shardplan.launchers.targets.fsdp import expert_limits, regathering
from shardplan.launchers.targets.trainer import REDUCE_EACH_MICRO_BATCH, TrainerLauncher

_TP_PLAN = {
    "model.embed_tokens": "embedding_rowwise",
    "model.layers.*.self_attn.q_proj": "colwise",
    "model.layers.*.self_attn.k_proj": "colwise",
    "model.layers.*.self_attn.v_proj": "colwise",
    "model.layers.*.self_attn.o_proj": "rowwise",
    "model.layers.*.mlp.gate_proj": "colwise",
    "model.layers.*.mlp.up_proj": "colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
    "lm_head": "colwise_gather_output",
}


class TransformersLauncher(TrainerLauncher):
    name = package = "transformers"
    version = "5.27.1"
    parallelisms = ("tp", "ep")
    lacks: ClassVar[Mapping[str, str]] = {
        "pp": "its pipeline only runs forward, with no schedule for training"
    }
    features = ("--freeze", "--attention unfused", "--compile")

    def limits(self, job: TrainingJob) -> Iterator[str]:
        if job.stage == 1 and job.recipe.replicate > 1 and job.micro_batches > 1:
            yield "with replicas it reduces gradients after every pass, so it has no zero=1"
        if job.data_ranks > 1 and job.model.ties_embed_tokens:
            yield "with tied embeddings, its FSDP leaves the losses of one process after the first step"
        accumulates = job.micro_batches > 1 and (job.data_ranks == 1 or job.stage == 1)
        if job.recipe.tp > 1 and accumulates and job.model.config.get("model_type") == "qwen3":
            yield "it would sum the gradients of Qwen3's head norms over tp again in every pass, which is wrong"
        if job.options.precision == "bf16-mixed" and job.options.freeze:
            yield "it loads all weights in one type, so frozen ones would keep a float32 copy"
        if job.model.has_scalar_weight and job.data_ranks > 1:
            yield "fully_shard takes no parameter without dimensions"
        yield from known_mixture(job)
        yield from experts_within_shard(job)
        yield from expert_limits(job)

    def departures(self, job: TrainingJob) -> Iterator[Departure]:
        yield from regathering(job, (1, 2))
        if job.stage < 3 and 1 < job.recipe.ep < job.recipe.shard:
            yield Departure("it frees the experts' weights after forward, as with zero=3", job.names("zero"))

    def files(self, job: TrainingJob) -> dict[str, str]:
        config = {"distributed_config.json": as_json(distributed_config(job))}
        return config | self.trainer_files(job, load_time_arguments(job), "always")


def distributed_config(job: TrainingJob) -> dict[str, Any]:
    """For `DistributedConfig`."""
    recipe = job.recipe
    config: dict[str, Any] = {
        "dp_replicate_size": recipe.replicate,
        "fsdp_size": recipe.shard,
        "tp_size": recipe.tp,
    }
    if recipe.tp > 1:
        config["tp_plan"] = _TP_PLAN
    if recipe.ep > 1:
        config |= {"ep_size": recipe.ep, "ep_implementation": "all_to_all"}
    if job.data_ranks > 1:
        style = "free_full_weight" if recipe.zero == 3 else "keep_full_weight"
        config["fsdp_plan"] = {re.sub(r"\d+$", "*", layer): style for layer in job.model.layers}
        config["fsdp_mixed_precision"] = job.options.precision == "bf16-mixed"
    return config


def load_time_arguments(job: TrainingJob) -> dict[str, Any]:
    """With replicas, Trainer itself reduces within each for every micro-batch, and across them once a step."""
    return REDUCE_EACH_MICRO_BATCH if job.stage > 1 and job.recipe.replicate == 1 else {}
