"""What a kernel costs on the device. The host's time to issue it is counted apart, since the two overlap."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from shardplan.cluster.fitted import FITTED
from shardplan.cluster.hardware import AttentionKernel, Device

KernelKind = Literal["matmul", "grouped_matmul", "attention", "attention_backward", "memory"]

ATTENTION_LAUNCHES = 4
"""A fused attention call is several kernels."""
TILE_EDGE = 64
"""A product's tiles are multiples of this in both directions."""
WAVE_TILE = 128 * 256
"""The results that one multiprocessor usually computes at a time."""
QUERY_TILE = 128
"""The queries that it takes at a time."""
MOST_IDLE = 8
"""A product of few tiles splits `k`, so its multiprocessors idle at most so many times as long as they work."""
FLASH_ATTENTION_2: dict[str, float] = FITTED["flash_attention_2"]
"""What it loses to a call's shape, on any device."""
ALIGNMENT = 8
ODD_SLOWDOWN, EVEN_SLOWDOWN = 3.2, 2.0
"""cuBLAS's fast kernels for half precision need rows of whole multiples of 8 elements. Its others take so many times
as long, by the heads of vTrain's runs on one node, whose vocabularies were 50,257, 12,564 and 6,282."""
MAPPED_BYTES = 32 << 20
"""On a CPU, glibc maps each allocation of this size or more anew, whatever it is told."""
FAULTING_BYTES_PER_SECOND = 2.3e9
"""How fast such memory is first written, as measured on one core of an AMD EPYC."""


def page_fault_seconds(device: Device, allocations: Iterable[int]) -> float:
    """What new buffers of these sizes add to the kernel that fills them."""
    if device.name != "cpu":
        return 0.0
    return sum(n for n in allocations if n >= MAPPED_BYTES) * device.correction / FAULTING_BYTES_PER_SECOND


def misalignment_slowdown(*widths: float) -> float:
    """Of a product in half precision whose matrices have rows of these widths."""
    common = math.gcd(ALIGNMENT, *map(round, widths))
    return 1.0 if common == ALIGNMENT else ODD_SLOWDOWN if common == 1 else EVEN_SLOWDOWN


class Product(NamedTuple):
    """An `m` x `k` matrix times a `k` x `n` one. Forward, `m` counts tokens and `n` a layer's outputs."""

    m: float
    n: float
    k: float
    groups: float = 1
    """How many such products one grouped kernel runs, as for a device's experts. The sizes are one group's mean."""
    batch: float = 1
    """How many of exactly these sizes one batched kernel runs."""

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k * self.groups * self.batch

    def gradient(self, slot: int) -> "Product":
        """The product that gives the gradient of the left factor (0), or of the right one (1), which is a weight."""
        m, n, k, groups, batch = self
        return Product(n, k, m, groups, batch) if slot else Product(m, k, n, groups, batch)


class Scores(NamedTuple):
    """What a fused attention kernel computes."""

    queries: float
    """Of all samples and heads."""
    keys: float
    """How many a query sees on average."""
    most_keys: float
    head_size: float
    """The mean of a key's and a value's."""

    @property
    def flops(self) -> float:
        return 4.0 * self.queries * self.keys * self.head_size


class KernelRates(NamedTuple):
    """The defaults lose nothing to a kernel's shape."""

    launch_seconds: float
    seconds_per_flop: float
    seconds_per_byte: float
    exposed: float
    """The share of the bytes' time that arithmetic does not hide."""
    startup: float = 0.0
    """What a tile takes to fill its pipeline and store its result, as so many more of a product's `k`, or keys."""
    tail: float = 0.0
    """The results, or queries, that would fill the multiprocessors which idle in the last wave of tiles."""
    head_64: float = 1.0
    head_256: float = 1.0

    def slowed(self, factor: float) -> "KernelRates":
        return self if factor == 1 else self._replace(seconds_per_flop=self.seconds_per_flop * factor)

    def seconds(self, flops: float, moved_bytes: float, launches: float = 1) -> float:
        moving = moved_bytes * self.seconds_per_byte
        working = max(flops * self.seconds_per_flop + self.exposed * moving, moving)
        return launches * self.launch_seconds + working

    def product_seconds(self, shape: Product, moved_bytes: float) -> float:
        """Whole tiles are computed, however little of them the result covers.

        The last wave costs its mean. cuBLAS picks among tile sizes and splits `k`, so timings show no clear steps.
        """
        m, n, k, groups, batch = shape
        if not self.startup:
            return self.seconds(shape.flops, moved_bytes)
        results = math.ceil(m / TILE_EDGE) * math.ceil(n / TILE_EDGE) * TILE_EDGE**2 * groups * batch
        tail = min(self.tail, MOST_IDLE * results)
        return self.seconds(2 * (results + tail) * (k + self.startup), moved_bytes)

    def attention_seconds(self, shape: Scores, moved_bytes: float, times: float = 1) -> float:
        """A backward does `times` the work, in smaller tiles, whose last wave lasts no longer than forward's.

        A score's exponential takes as long for a narrow head as for a wide one, which has more arithmetic to hide it.
        """
        queries, keys, most_keys, head_size = shape
        doublings = math.log2(max(head_size, 1) / 128)
        speed: float = self.head_256 ** min(doublings, 1) if doublings > 0 else self.head_64**-doublings
        scores = times * queries * (keys + self.startup) + self.tail * most_keys
        return self.seconds(4 * scores * head_size / speed, moved_bytes)


def kernel_seconds(
    device: Device,
    *,
    flops: float,
    moved_bytes: float,
    dtype: str,
    kind: KernelKind,
    shape: Product | Scores | None = None,
) -> float:
    """`flops` is the work done (half the square, if causal); `moved_bytes` is read plus written.

    With no `shape`, this is the time of a kernel so large that its tiles waste nothing.
    """
    rates = kernel_rates(device, dtype, kind)
    if isinstance(shape, Product):
        return rates.product_seconds(shape, moved_bytes)
    if isinstance(shape, Scores):
        return rates.attention_seconds(shape, moved_bytes, flops / shape.flops)
    return rates.seconds(flops, moved_bytes)


def kernel_rates(
    device: Device, dtype: str, kind: KernelKind, kernel: AttentionKernel = AttentionKernel.STOCK
) -> KernelRates:
    efficiency, scale = device.efficiency, device.correction
    launch = device.launch_seconds * scale
    per_byte = scale / (device.memory_bytes_per_second * efficiency.memory)
    if kind == "memory":  # Only products use tensor cores.
        return KernelRates(launch, scale / (device.flops[0] * efficiency.memory), per_byte, 0.0)
    peak = device.peak_flops(dtype)
    if kind in ("matmul", "grouped_matmul"):
        share = device.product_share(dtype, grouped=kind == "grouped_matmul")
        # Storing a tile takes as long in any type, in which time a faster type would do more arithmetic.
        startup = efficiency.matmul_startup * peak / device.peak_flops("float16")
        tail = efficiency.matmul_tail * device.multiprocessors * WAVE_TILE
        return KernelRates(launch, scale / (peak * share), per_byte, efficiency.matmul_traffic, startup, tail)

    if kernel.is_like_flash_2 and device.has_flash_3 and efficiency.attention_startup:
        efficiency = efficiency._replace(**FLASH_ATTENTION_2)
    is_backward = kind == "attention_backward"
    return KernelRates(
        launch * ATTENTION_LAUNCHES,
        scale / (peak * device.attention_share(kernel, backward=is_backward)),
        per_byte,
        efficiency.attention_traffic,
        efficiency.attention_startup,
        efficiency.attention_tail * device.multiprocessors * QUERY_TILE,
        efficiency.head_64,
        1.0 if is_backward else efficiency.head_256,  # a wide head's backward runs short of registers
    )
