"""A device's efficiencies, and if it has no datasheet its peaks, from timed kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardplan.calibration.fitting.least_squares import Times, fit_factors, median_error
from shardplan.calibration.timings import Fit, KernelTiming, Measurements
from shardplan.cluster import Device
from shardplan.cluster.hardware import PRECISIONS
from shardplan.costs.kernel_time import kernel_seconds

_KINDS = ("memory", "matmul", "attention", "attention_backward")  # each is also its efficiency's name
THIN = 20
"""FLOPs for each byte, below which a product shows what its traffic costs."""


def fit_device(start: Device, measured: Measurements, *, has_datasheet: bool) -> tuple[Device, list[Fit]]:
    device, fits = start if has_datasheet else _with_peaks(start, measured.kernels), []
    if measured.overlap_slowdown is not None:
        device = replace(device, overlap_slowdown=measured.overlap_slowdown)
    # One efficiency serves all types. That of attention's type, in which the device trains, decides it.
    trained = {timing.dtype for timing in measured.kernels if timing.kind == "attention"}
    for kind in _KINDS:
        timings = [t for t in measured.kernels if t.kind == kind and (kind != "matmul" or t.dtype in trained)]
        if timings:
            seconds = np.array([timing.seconds for timing in timings])
            weights, count = np.sqrt([timing.flops or timing.moved_bytes for timing in timings]), 1
            if kind == "matmul" and any(timing.flops < THIN * timing.moved_bytes for timing in timings):
                efficiency = device.efficiency._replace(matmul_traffic=1)
                device, weights, count = replace(device, efficiency=efficiency), np.ones(len(timings)), 2
            factors = fit_factors(partial(_predicted, device, timings), count, seconds, weights)
            device = _scaled(device, kind, [factor.value for factor in factors])
            before, after = (median_error(_predicted(each, timings), seconds) for each in (start, device))
            fits.append(Fit(f"{kind.replace('_', ' ')} kernels", len(timings), before, after))
    if has_datasheet:
        device = replace(device, efficiency=device.efficiency.with_tuned_as(start.efficiency))
    if measured.launch_seconds is not None:  # only now, since the kernels were timed without autograd's work
        device = replace(device, launch_seconds=measured.launch_seconds)
    return device, fits


def _with_peaks(device: Device, timings: Sequence[KernelTiming]) -> Device:
    """The best rates seen. A type that was not timed is taken to run as the one before it."""
    peaks: list[float] = []
    for name in PRECISIONS:
        dtype = name if name == "float32" else "bfloat16"
        rates = [t.flops / t.seconds for t in timings if t.kind == "matmul" and t.dtype == dtype]
        peaks.append(max(rates, default=peaks[-1] if peaks else device.flops[0]))
    streams = [t.moved_bytes / t.seconds for t in timings if t.kind == "memory"]
    bandwidth = max(streams, default=device.memory_bytes_per_second)
    return replace(device, flops=tuple(peaks), memory_bytes_per_second=bandwidth)


def _scaled(device: Device, kind: str, factors: Sequence[float]) -> Device:
    """The first factor is on the kernel's efficiency, and a second on the share of its traffic that it cannot hide."""
    names = zip((kind, f"{kind}_traffic"), factors, strict=False)
    shares = {name: min(max(getattr(device.efficiency, name) * factor, 0.001), 4) for name, factor in names}
    return replace(device, efficiency=device.efficiency._replace(**shares))


def _predicted(device: Device, timings: Sequence[KernelTiming], factors: Sequence[float] = (1,)) -> Times:
    """The kernels ran in bursts too short to meet the power limit."""
    device = _scaled(device, timings[0].kind, factors)
    device = replace(device, efficiency=device.efficiency._replace(sustained=1))
    seconds = partial(kernel_seconds, device)
    times = [
        seconds(flops=t.flops, moved_bytes=t.moved_bytes, dtype=t.dtype, kind=t.kind, shape=t.shape)
        for t in timings
    ]
    return np.array(times)
