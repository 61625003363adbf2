"""Limits of the launchers that run torch's `fully_shard` in a loop of their own."""

from collections.abc import Iterator

from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Departure
from shardplan.sharding.recipe import divisors


def sequence_limits(job: TrainingJob) -> Iterator[str]:
    if not job.stage and job.recipe.cp * job.recipe.ulysses > 1:
        yield "it always shards weights over the sequence's ranks"


def expert_limits(job: TrainingJob) -> Iterator[str]:
    """Plain `fully_shard` pads the first dimension, where a plan would split the experts' second."""
    ways = job.recipe.shard * job.recipe.cp * job.recipe.ulysses if job.stage else 1
    for count in job.model.expert_counts:
        if count % ways:
            yield (
                f"its FSDP deals out whole experts and would pad {count} of them over {ways} ranks; "
                f"it can shard over {', '.join(map(str, divisors(count)))}"
            )


def regathering(job: TrainingJob, stages: tuple[int, ...]) -> Iterator[Departure]:
    """For these ZeRO stages, whose price has one gather a step, the loop frees the weights after every micro-batch."""
    if job.stage in stages and job.micro_batches > 1:
        how = f"in each of the {job.micro_batches} passes, not once a step"
        yield Departure(f"with zero={job.stage} it gathers the weights {how}", job.names("zero"))
