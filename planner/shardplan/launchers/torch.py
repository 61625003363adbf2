"""Plain PyTorch: a script of `init_device_mesh`, `parallelize_module` and `fully_shard`."""

from shardplan.launchers.launcher import Launcher


class Torch(Launcher):
    name = package = "torch"
    version = "2.13.0"
    parallelisms = ("tp", "sp")
    optimizers = ("adamw", "sgd")
    features = ("--freeze", "--attention unfused", "--compile")
    recomputes = ("none", "selective", "full", "blocks")
