"""One device or link that stands for several: the slowest, for what runs on all at once, or the fastest, for bounds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shardplan.cluster.hardware import AttentionKernel, Device, Efficiency, Level

_LOSSES = [key for key in Efficiency._fields if key.endswith(("traffic", "startup", "tail"))]
_MULTIPLES = ("eager", "head_64", "head_256", "scan", "widest_head")


def slowest_device(devices: Sequence[Device]) -> Device:
    return _blended(devices, min, max)


def fastest_device(devices: Sequence[Device]) -> Device:
    return _blended(devices, max, min)


def _blended(devices: Sequence[Device], rate: Callable[..., Any], delay: Callable[..., Any]) -> Device:
    """`rate` and `delay` each pick one of the devices' values. The memory is always that of the smallest."""

    def speed(device: Device) -> float:
        return device.peak_flops("bfloat16") * device.product_share("bfloat16") / device.correction

    def share(dtype: str, of: Callable[[Device], float]) -> float:
        best: float = rate(of(each) * each.peak_flops(dtype) / each.correction for each in devices)
        return best * blend.correction / blend.peak_flops(dtype)

    def attention_share(kernel: AttentionKernel, *, backward: bool = False) -> float:
        return share("bfloat16", lambda each: each.attention_share(kernel, backward=backward))

    lead: Device = rate(devices, key=speed)
    smallest = min(devices, key=lambda each: each.memory_bytes - each.reserve_bytes)
    blend = replace(
        lead,
        name="+".join(dict.fromkeys(each.name for each in devices))[:64].strip(),
        memory_bytes=smallest.memory_bytes,
        reserve_bytes=smallest.reserve_bytes,
        flops=tuple(map(rate, zip(*(each.flops for each in devices), strict=True))),
        memory_bytes_per_second=rate(each.memory_bytes_per_second for each in devices),
        stragglers=delay(each.stragglers for each in devices),
        launch_seconds=delay(each.launch_seconds * each.correction for each in devices) / lead.correction,
        host_seconds=delay(each.host_seconds * each.correction for each in devices) / lead.correction,
        overlap_slowdown=delay(each.overlap_slowdown for each in devices),
        host_bytes_per_second=rate(each.host_bytes_per_second for each in devices),
        host_memory_bytes=min(each.host_memory_bytes for each in devices),
        multiprocessors=delay(each.multiprocessors for each in devices),
    )
    matmul = share("bfloat16", lambda each: each.product_share("bfloat16"))
    attention = attention_share(AttentionKernel.STOCK)
    flash = rate(map(attention_share, (AttentionKernel.FLASH_2, AttentionKernel.FLEX)))
    has_flash_3 = rate(each.has_flash_3 for each in devices) or flash < attention
    streaming = rate(
        each.efficiency.memory * each.memory_bytes_per_second / each.correction for each in devices
    )
    efficiency = Efficiency(  # of the speeds that last, so that the power limit takes nothing more
        matmul=matmul,
        attention=attention,
        attention_backward=attention_share(AttentionKernel.STOCK, backward=True),
        memory=streaming * blend.correction / blend.memory_bytes_per_second,
        sustained=1,
        float8=share("float8", lambda each: each.product_share("float8")) / matmul,
        float4=share("float4", lambda each: each.product_share("float4")) / matmul,
        grouped=share("bfloat16", lambda each: each.product_share("bfloat16", grouped=True)) / matmul,
        tuned_attention=attention_share(AttentionKernel.TUNED) / attention,
        flash_attention=flash if has_flash_3 else 1.0,
        **{key: delay(getattr(each.efficiency, key) for each in devices) for key in _LOSSES},
        **{key: rate(getattr(each.efficiency, key) for each in devices) for key in _MULTIPLES},
    )
    return replace(blend, efficiency=efficiency)


def slowest_level(levels: Sequence[Level]) -> Level:
    slowest = min(levels, key=lambda level: level.achieved_bytes_per_second("permute"))
    return replace(slowest, latency_seconds=max(level.latency_seconds for level in levels))


def fastest_level(levels: Sequence[Level]) -> Level:
    lead = max(levels, key=lambda level: (level.bytes_per_second, level.kind == "nvls"))
    shares = (
        [n * (level.bytes_per_second / lead.bytes_per_second) for n in level.efficiency] for level in levels
    )
    return replace(
        lead,
        latency_seconds=min(level.latency_seconds for level in levels),
        efficiency=tuple(map(max, zip(*shares, strict=True))),
        crowding=min(0.0 if level.scaling else level.crowding for level in levels),
        scaling=(),
    )
