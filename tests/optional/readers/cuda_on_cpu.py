"""Lets a launcher that insists on CUDA start on the CPU, as one H100 among ranks that are not there."""

import contextlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

IDLE = ("Stream", "Event", "stream", "current_stream", "set_device", "synchronize", "reset_peak_memory_stats")


class Idle(contextlib.nullcontext):
    """A stream, an event or a call that has nothing to wait for."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, name):
        return Idle


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function is torch.device and is_gpu(arguments[0]):
            return function("cpu")
        if function is torch.Tensor.type and len(arguments) == 1:
            return function(*arguments).replace("torch.", "torch.cuda.")
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.to and arguments[1:] and is_gpu(arguments[1]):
            arguments = (arguments[0], "cpu", *arguments[2:])
        if is_gpu(keywords.get("device")):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)


def is_gpu(device):
    return isinstance(device, int) or (isinstance(device, str | torch.device) and "cuda" in str(device))


def describe_h100():
    properties = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 << 30)
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: properties.name


def join_absent_ranks(ranks):
    """As rank 0. Collectives return at once."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    new_group = dist.new_group
    dist.new_group = lambda *arguments, **keywords: new_group(*arguments, **keywords | {"backend": None})
    for name in IDLE:
        setattr(torch.cuda, name, type(name, (Idle,), {}))  # dynamo wants each to be an object of its own
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    OnCpu().__enter__()


def report_on_each(read):
    """Launchers keep global state, so each job on stdin gets a fork of this process."""
    reports = []
    for job in json.load(sys.stdin):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            reports.append(fork.submit(read, *job).result())
    print(json.dumps(reports))
