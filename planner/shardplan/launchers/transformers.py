"""transformers: the `DistributedConfig` that `from_pretrained` takes."""

from collections.abc import Iterator

from shardplan.launchers.fsdp import regathering
from shardplan.launchers.job import Job
from shardplan.launchers.launcher import Departure
from shardplan.launchers.trainer import TrainerLauncher


class Transformers(TrainerLauncher):
    name = package = "transformers"
    version = "5.27.1"
    parallelisms = ("tp",)

    def limits(self, job: Job) -> Iterator[str]:
        if job.stage == 1 and job.recipe.replicate > 1 and job.passes > 1:
            yield "with replicas it reduces gradients after every pass, so it has no zero=1"

    def departures(self, job: Job) -> Iterator[Departure]:
        yield from regathering(job, (1, 2))
