"""Runs an accelerate export under accelerate's own FSDP, on CPU ranks that it takes for two nodes of GPUs."""

import contextlib
import io
import os
import runpy
import sys
from unittest import mock

import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState
from accelerate.utils import prepare_multi_gpu_env


def launch_environment(folder):
    """What `accelerate launch` makes of the YAML."""
    given = launch_command_parser().parse_args(["--config_file", str(folder / "accelerate.yaml"), "train.py"])
    return prepare_multi_gpu_env(_validate_launch_command(given)[0])


def train(folder, arguments):
    """The output, the bytes of weights that this rank gave to Trainer, and the class that it trained."""
    rank, seen = dist.get_rank(), {}

    class Trainer(transformers.Trainer):
        def __init__(self, model, **more):
            seen["bytes"] = sum(weight.nbytes for weight in model.parameters() if not weight.is_meta)
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
            super().__init__(model, **more)
            seen["model"] = model

    place = {"RANK": rank, "LOCAL_RANK": rank % 2, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    variables = launch_environment(folder) | place | {"MASTER_ADDR": "127.0.0.1"}
    os.chdir(folder)
    sys.argv = ["train.py", *arguments]
    script = runpy.run_path("train.py")["main"].__globals__
    script["PLAN"]["shards_at_load"], script["Trainer"] = "never", Trainer
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        script["main"]()
    AcceleratorState._reset_state(reset_partial_state=True)
    return printed.getvalue(), seen["bytes"], type(seen["model"]).__name__


def train_each(runs):
    return [train(*run) for run in runs]
