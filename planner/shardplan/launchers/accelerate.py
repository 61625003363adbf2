"""accelerate: the YAML that `accelerate launch` reads."""

from collections.abc import Iterator

from shardplan.launchers.fsdp import regathering, sequence_limits
from shardplan.launchers.job import Job
from shardplan.launchers.launcher import Departure
from shardplan.launchers.trainer import TrainerLauncher
from shardplan.launchers.transformers import Transformers


class Accelerate(TrainerLauncher):
    name = package = "accelerate"
    version = "1.16.0"
    parallelisms = ("tp", "cp")

    def limits(self, job: Job) -> Iterator[str]:
        recipe = job.recipe
        yield from sequence_limits(job)
        if recipe.cp > 1 and recipe.tp > 1:
            yield "it leaves tensor parallelism to transformers, whose mesh has no axis for cp"
        if recipe.cp > 1 and (not job.model.is_llama_like or job.model.window(job.seq or 0)):
            yield "its context parallelism needs a Llama-like decoder with no sliding window"
        if recipe.cp > 1 and job.options.attention == "unfused":
            yield "its context parallelism needs fused attention"
        if recipe.tp > 1:
            yield from Transformers().limits(job)

    def departures(self, job: Job) -> Iterator[Departure]:
        yield from regathering(job, (1, 2))
        if job.stage > 1 and job.recipe.replicate > 1 and job.recipe.tp == 1 and job.passes > 1:
            text = f"it sums the replicas' gradients in each of the {job.passes} passes, not once a step"
            yield Departure(text, job.names("replicate"))
