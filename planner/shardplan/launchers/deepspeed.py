"""DeepSpeed: its JSON."""

from collections.abc import Iterator

from shardplan.launchers.job import Job
from shardplan.launchers.trainer import TrainerLauncher


class DeepSpeed(TrainerLauncher):
    name = package = "deepspeed"
    version = "0.20.3"
    parallelisms = ("tp",)
    precisions = ("bf16-mixed", "fp32")
    optimizers = ("adamw",)

    def limits(self, job: Job) -> Iterator[str]:
        if job.recipe.replicate > 1 and job.recipe.shard > 1:
            yield "ZeRO shards over all data-parallel ranks or none, so it has no replicate together with shard"
