"""GPUs whose driver is too old. torch's own functions run, over stand-ins for NVML and the CUDA runtime."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import shardplan
from shardplan import processes
from shardplan.calibration import Evidence
from shardplan.runtime import path_check
from shardplan.runtime.measuring import running
from shardplan.validation import validating
from shardplan_workers import tasks
from shardplan_workers.settings import Settings
from shardplan_workers.store.job_store import Store
from shardplan_workers.worker import Worker
from tests.models import MLP


class StartedError(Exception):
    pass


@pytest.fixture(autouse=True)
def old_driver(monkeypatch):
    """As c10/cuda/CUDAFunctions.cpp has it: counting gives none, and starting raises."""

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 8)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    assert torch.cuda.device_count() == 8 and not torch.cuda.is_available()


def test_a_worker_starts_with_no_gpus_and_logs_why(monkeypatch, caplog):
    def here(function, *arguments):
        sent = []
        function(sent.append, *arguments)
        return contextlib.nullcontext(SimpleNamespace(messages=lambda seconds: sent))

    monkeypatch.setattr(tasks, "started", here)
    monkeypatch.setattr(processes, "preload", lambda modules: None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    worker = Worker(Store.open(Settings()))
    worker._warm_up()
    assert worker.card.gpus == [] and "too old" in str([vars(record) for record in caplog.records])


def test_validations_checks_and_calibrations_run_on_cpus(monkeypatch):
    def started(*arguments, backend=None, **options):
        raise StartedError(backend or arguments[2])

    # A real reference would import modules that take torch's CUDA build for granted.
    monkeypatch.setattr(validating, "make_case", lambda *arguments: (None, "", []))
    monkeypatch.setattr(validating, "run_case", started)
    for module in (path_check, running):
        monkeypatch.setattr(module, "run_on_ranks", started)
    plan = shardplan.estimate(MLP, "cpu:2", recipe="shard=2", batch=4)
    path = shardplan.reshard((4, 4), mesh=(2,), source="S0,R", target="R,R")
    for run in (
        lambda: validating.validate(plan),
        lambda: path_check.check_path(path),
        lambda: running.calibrate_on_ranks(Evidence([])),
    ):
        with pytest.raises(StartedError, match="gloo"):
            run()
