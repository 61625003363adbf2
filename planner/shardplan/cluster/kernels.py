"""What a kernel costs: a roofline, plus the time to launch it."""

from typing import Literal

from shardplan.cluster.hardware import Device

KernelKind = Literal["matmul", "attention", "memory"]

# The part of the peak that large kernels reach.
COMPUTE_EFFICIENCY = {"matmul": 0.75, "attention": 0.55, "memory": 0.5}
MEMORY_EFFICIENCY = 0.8


def kernel_seconds(
    device: Device, *, flops: float, moved_bytes: float, dtype: str, kind: KernelKind
) -> float:
    """`flops` is the work done (half the square, if causal); `moved_bytes` is read plus written."""
    peak = device.peak_flops("float32" if kind == "memory" else dtype)  # Only products use tensor cores.
    computing = flops / (peak * COMPUTE_EFFICIENCY[kind])
    moving = moved_bytes / (device.memory_bytes_per_second * MEMORY_EFFICIENCY)
    return device.launch_seconds + max(computing, moving)
