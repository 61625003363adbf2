"""The launchers that are driven by Hugging Face's `Trainer`."""

from collections.abc import Iterator

from shardplan.launchers.architecture import Architecture
from shardplan.launchers.launcher import Launcher


class TrainerLauncher(Launcher):
    optimizers: tuple[str, ...] = ("adamw", "sgd")
    features = ("--freeze", "--attention unfused", "--compile")

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        if not model.config:
            yield "its export loads a Hugging Face model; for one of your own, use torch or shardplan.parallelize"
