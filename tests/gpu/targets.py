"""Where these tests run: on a GPU with NCCL, or by the same code on the CPU with gloo."""

import os
import tempfile
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from shardplan.runtime.devices import usable_gpus
from tests.ranks import on_ranks


@dataclass(frozen=True)
class Target:
    device: str
    backend: str

    @property
    def is_gpu(self):
        return self.device == "cuda"

    def run(self, function, ranks, *args):
        """Each rank's result. Ranks share a GPU if there are too few."""
        with tempfile.TemporaryDirectory() as folder:
            return on_ranks(_with_backend, ranks, self, folder, function, args, timeout=120)


def _with_backend(target, folder, function, args):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if target.is_gpu:
        if usable_gpus() < ranks:
            # NCCL refuses two ranks on one GPU of one host. As two hosts, they talk over loopback.
            os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(target.backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    return function(*args)


on_each_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", "gloo"), id="cpu"),
        pytest.param(Target("cuda", "nccl"), id="gpu", marks=pytest.mark.gpu),
    ],
    scope="module",
)
