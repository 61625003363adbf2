"""A calibration's sweeps, and the work that it keeps off the clock."""

from itertools import count

import torch

from shardplan.calibration.timings import CollectiveTiming, KernelTiming, Machine, Measurements
from shardplan.runtime.measuring import running, stopwatch


def test_one_disturbed_sweep_changes_nothing():
    def sweep(slowness, *more):
        kernel = KernelTiming("matmul", "float32", 1e9, 1e6, 0.01 * slowness)
        sizes = [
            CollectiveTiming("all_reduce", (2,), nbytes, nbytes * slowness) for nbytes in (256, 4096, *more)
        ]
        return Measurements(Machine("cpu", 2, 1), (kernel,), tuple(sizes), 1e-5 * slowness, None)

    assert running._medians([sweep(9, 65536), sweep(1), sweep(1)]) == sweep(1)


def test_cooling_is_off_the_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(torch, "mm", lambda *_: now.append(now.pop() + 100))
    monkeypatch.setattr(stopwatch.Stopwatch, "_slowest", lambda self, seconds: seconds)
    watch, calls = stopwatch.Stopwatch(torch.device("cpu"), 10), count()

    def call():
        watch.cool()
        now[0] += 2
        next(calls)

    assert watch.seconds(call) == 2 and now[0] == 102 * next(calls)
