"""The GPUs that this process can use, and the device that this rank computes on."""

import ctypes
import os
import platform

import torch
import torch.distributed as dist

from shardplan.costs.kernel_time import MAPPED_BYTES

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings


def usable_gpus() -> int:
    """Counts the GPUs that work. `device_count` alone asks NVML, which also counts those whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def local_device() -> torch.device:
    if "nccl" in dist.get_backend() and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank() % torch.cuda.device_count())))
        return torch.device("cuda", torch.cuda.current_device())
    _keep_freed_memory()
    return torch.device("cpu")


def _keep_freed_memory() -> None:
    """Stops glibc from returning freed memory: buckets are freed every step, and would be faulted in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_THRESHOLD, MAPPED_BYTES)
