"""What a kernel costs on the device. The host's time to issue it is counted apart, since the two overlap."""

from typing import Any, Literal

from shardplan.cluster.hardware import Device

KernelKind = Literal["matmul", "attention", "attention_backward", "memory"]

ATTENTION_LAUNCHES = 4
"""A fused attention call is several kernels, and its last tiles leave most of the device idle."""


def kernel_seconds(
    device: Device, *, flops: float, moved_bytes: float, dtype: str, kind: KernelKind, launches: float = 1
) -> float:
    """`flops` is the work done (half the square, if causal); `moved_bytes` is read plus written.

    A product hides only part of its traffic, so a thin one, with many bytes for each FLOP, is less efficient.
    """
    launch, per_flop, per_byte, exposed = kernel_rates(device, dtype, kind)
    moving = moved_bytes * per_byte
    return launches * launch + max(flops * per_flop + exposed * moving, moving)


def kernel_rates(device: Device, dtype: str, kind: KernelKind) -> tuple[Any, Any, Any, Any]:
    """Seconds a launch, a FLOP and a byte, and the share of the bytes' time that arithmetic does not hide."""
    efficiency, scale = device.efficiency, device.correction
    launch, per_byte = (
        device.launch_seconds * scale,
        scale / (device.memory_bytes_per_second * efficiency.memory),
    )
    if kind == "memory":  # Only products use tensor cores.
        return launch, scale / (device.flops[0] * efficiency.memory), per_byte, 0.0
    peak = device.peak_flops(dtype) * efficiency.sustained
    if kind == "matmul":
        share = efficiency.matmul * (efficiency.float8 if dtype.startswith("float8") else 1)
        return launch, scale / (peak * share), per_byte, efficiency.matmul_traffic
    share = efficiency.attention if kind == "attention" else efficiency.attention_backward
    return ATTENTION_LAUNCHES * launch, scale / (peak * share), per_byte, efficiency.attention_traffic
