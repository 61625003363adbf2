"""The parts of a cluster: a device, and a level of links."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from shardplan.cluster.fitted import FITTED

MAX_DEVICES = 131_072
MOST_CROWDING = 4.0
PRECISIONS = ("float32", "float16", "bfloat16", "float8", "float4")
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
LINK_KINDS = ("network", "nvswitch", "nvls", "direct", "pcie", "gloo")
NVLINK_KINDS = ("nvswitch", "nvls", "direct")
"""With AMD's Infinity Fabric, which is `direct`."""
LINK_EFFICIENCY: float = FITTED["nccl"]["network_efficiency"]

# A bare number below these is a forgotten unit (`memory: 80`), and so is a bare time of a second or more.
LEAST_BARE = {"B": 1024, "B/s": 1e5, "FLOP/s": 1e6}


def plausible_without_unit(amount: float, unit: str) -> bool:
    return amount < 1 if unit == "s" else amount == 0 or amount >= LEAST_BARE[unit]


def _written(amount: float, unit: str) -> float | str:
    return amount if plausible_without_unit(amount, unit) else f"{amount!r} {unit}"


class AttentionKernel(Enum):
    STOCK = auto()
    """The first choice of `scaled_dot_product_attention`: cuDNN's on Hopper and Blackwell."""
    TUNED = auto()
    """The best that there is for the device, which Transformer Engine brings."""
    FLASH_3 = auto()
    """FlashAttention-3 or 4: as fast as that on the devices that have outgrown 2. Others get the stock kernel."""
    FLASH_2 = auto()
    """FlashAttention-2, which uses nothing that came after Ampere."""
    FLEX = auto()
    """FlexAttention. It has FlashAttention-2's limit, but is compiled, so a slow stock kernel does not hold it back."""

    @property
    def is_like_flash_2(self) -> bool:
        return self in (AttentionKernel.FLASH_2, AttentionKernel.FLEX)


class Efficiency(NamedTuple):
    """The shares of a device's peaks that large kernels reach."""

    matmul: float
    attention: float
    attention_backward: float
    memory: float
    sustained: float
    """What a large product keeps of that speed over a whole step, under the power limit."""
    float8: float
    """A float8 product's efficiency, as a multiple of `matmul`."""
    tuned_attention: float
    """How many times faster than torch's own the attention kernels made for this device are."""
    matmul_traffic: float
    attention_traffic: float
    """How much of the time to move operands and result adds to that of the arithmetic."""
    float4: float = 1.0
    grouped: float = 1.0
    """As `float8`, for float4, and for one kernel that multiplies by many experts' weights."""
    eager: float = 1.0
    """What an operator that is a kernel of its own reaches, often on strided tensors, as a multiple of `memory`."""
    matmul_startup: float = 0.0
    attention_startup: float = 0.0
    """What starting and storing a tile takes, as so many more terms in each of a product's sums, or more keys."""
    matmul_tail: float = 0.0
    attention_tail: float = 0.0
    """The waves of tiles that a kernel loses because its last one does not fill the multiprocessors."""
    head_64: float = 1.0
    head_256: float = 1.0
    """Attention's speed with heads of these sizes, as multiples of that with 128."""
    scan: float = 1.0
    """What a scan's kernels reach of the speed that their arithmetic and traffic allow."""
    flash_attention: float = 1.0
    """The most that FlashAttention-2 keeps up over a step. 1 on a device that has no newer kernel."""
    widest_head: float = 256.0
    """The widest values that the stock kernel takes. Wider ones get FlashAttention-2."""

    def with_tuned_as(self, usual: "Efficiency") -> "Efficiency":
        """A slow `attention` may be an older torch's, so the tuned kernel keeps the usual pace with products."""
        tuned = usual.attention * usual.tuned_attention * (self.matmul / usual.matmul)
        return self._replace(tuned_attention=min(max(tuned / self.attention, 1.0), 4.0))


USUAL_EFFICIENCY = Efficiency(0.782, 0.644, 0.605, 0.676, 0.823, 1.0, 1.0, 0.168, 0.959)
"""Of a device given only by its numbers: a mean of five GPUs, in which traffic stands for what tiles lose."""
USUAL_OVERLAP = 0.244
FLASH_2_HOPPER_FLOPS, FLASH_2_BLACKWELL_SHARE = 346e12, 0.16
"""What FlashAttention-2 keeps up, in FLOP/s and as a share of the peak."""


def usual_efficiency(half_flops: float) -> Efficiency:
    """Of a device with this peak in half precision. One that is fast enough has outgrown FlashAttention-2."""
    share = max(FLASH_2_HOPPER_FLOPS / half_flops, FLASH_2_BLACKWELL_SHARE)
    return USUAL_EFFICIENCY._replace(flash_attention=share if share < USUAL_EFFICIENCY.attention else 1.0)


@dataclass(frozen=True, slots=True)
class Device:
    """One accelerator. `reserve_bytes` is what the allocator, CUDA and NCCL take beside the tensors."""

    name: str
    memory_bytes: int
    reserve_bytes: int
    launch_seconds: float
    memory_bytes_per_second: float
    flops: tuple[float, ...]  # dense peaks, in the order of PRECISIONS
    efficiency: Efficiency = USUAL_EFFICIENCY
    host_seconds: float = 0.0
    """The host's time to issue one kernel, while the device runs earlier ones. A launch is the device's."""
    overlap_slowdown: float = USUAL_OVERLAP
    """The seconds of compute lost to each second of communication that runs beside it."""
    correction: float = 1.0
    """A factor on every time, from a step that was observed."""
    host_bytes_per_second: float = 0.0
    """What it achieves to or from its host's memory while all devices of its node copy. 0 rules offload out."""
    host_memory_bytes: int = 0
    """Of one node."""
    multiprocessors: int = 0
    """NVIDIA's streaming multiprocessors, or AMD's compute units. 0 if unknown."""
    stragglers: float = 0.0
    """The share by which kernels take longer with each doubling of a job beyond 8 devices: all wait for the slowest."""

    def among(self, devices: int) -> "Device":
        """The one that sets the pace of a job on so many."""
        if not self.stragglers or devices <= 8:
            return self
        return replace(self, correction=self.correction * (1 + self.stragglers * math.log2(devices / 8)))

    def peak_flops(self, dtype: str) -> float:
        """The dense peak for a dtype's name. Types with no peak of their own run at float32's."""
        name = dtype[:6] if dtype.startswith(("float8", "float4")) else dtype
        return self.flops[PRECISIONS.index(name) if name in PRECISIONS else 0]

    def product_share(self, dtype: str, *, grouped: bool = False) -> float:
        """The share of the type's peak that a large product keeps up over a step."""
        own = self.efficiency
        narrow = {"float8": own.float8, "float4": own.float4}.get(dtype[:6], 1)
        return self._sustained(own.matmul * narrow * (own.grouped if grouped else 1))

    @property
    def has_tensor_cores(self) -> bool:
        return self.peak_flops("float16") > self.peak_flops("float32")

    @property
    def has_flash_3(self) -> bool:
        return self.efficiency.flash_attention < 1

    def attention_share(self, kernel: AttentionKernel, *, backward: bool = False) -> float:
        """That of attention on long sequences."""
        own = self.efficiency
        # No attention kernel beats a plain product, however fast the stock one was measured to be.
        tuned = min(own.attention * own.tuned_attention, max(own.attention, own.matmul))
        newest = tuned if self.has_flash_3 else own.attention
        burst = {
            AttentionKernel.TUNED: tuned,
            AttentionKernel.FLASH_3: newest,
            AttentionKernel.FLEX: newest,
        }.get(kernel, own.attention)
        lasting = min(self._sustained(burst), own.flash_attention if kernel.is_like_flash_2 else math.inf)
        return lasting * (own.attention_backward / own.attention if backward else 1)

    def _sustained(self, burst: float) -> float:
        """A GPU's power limit caps the share of the peak, so a kernel that stays below the cap keeps its speed."""
        own = self.efficiency
        slowed = burst * own.sustained
        return max(slowed, min(burst, own.matmul * own.sustained)) if self.multiprocessors else slowed

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "memory": _written(self.memory_bytes, "B"),
            "reserve": _written(self.reserve_bytes, "B"),
            "launch": _written(self.launch_seconds, "s"),
            "memory_bandwidth": _written(self.memory_bytes_per_second, "B/s"),
            "compute": {name: _written(self.peak_flops(name), "FLOP/s") for name in PRECISIONS},
            "efficiency": self.efficiency._asdict(),
            "host": _written(self.host_seconds, "s"),
            "overlap": self.overlap_slowdown,
            "correction": self.correction,
            "host_bandwidth": _written(self.host_bytes_per_second, "B/s"),
            "host_memory": _written(self.host_memory_bytes, "B"),
            "multiprocessors": self.multiprocessors,
            "stragglers": self.stragglers,
        }


@dataclass(frozen=True, slots=True)
class Level:
    """`size` units joined by links. The bandwidth is each device's, in one direction."""

    name: str
    size: int
    bytes_per_second: float
    latency_seconds: float
    kind: str = "network"
    efficiency: tuple[float, ...] = (LINK_EFFICIENCY,) * len(COLLECTIVES)
    """The share of the bandwidth that large messages reach, in the order of COLLECTIVES."""
    crowding: float = 0.0
    """A group of n units gets (n / 2) to this power less bandwidth than a pair, as behind one PCIe host."""
    per_node: int = 0
    """The devices of one node, where the innermost level is an NVLink domain that may span nodes. Otherwise 0."""
    scaling: tuple[tuple[int, float], ...] = ()
    """Sizes of group, rising, each with its measured share of the bandwidth. `crowding` then starts at the last."""

    def slowdown(self, units: int) -> float:
        """How many times less than the achieved bandwidth a group of so many units gets. Power laws join the sizes."""
        known = self.scaling or ((2, 1.0),)
        units = max(units, known[0][0])
        for (small, share), (large, next_share) in pairwise(known):
            if units < large:
                return math.pow(share / next_share, math.log(units / small, large / small)) / share
        return math.pow(units / known[-1][0], self.crowding) / known[-1][1]

    def achieved_bytes_per_second(self, collective: str) -> float:
        return self.bytes_per_second * self.efficiency[COLLECTIVES.index(collective)]

    def to_dict(self) -> dict[str, Any]:
        shares = dict(zip(COLLECTIVES, self.efficiency, strict=True))
        stated = {"per_node": self.per_node, "scaling": {str(n): share for n, share in self.scaling}}
        return {
            "name": self.name,
            "size": self.size,
            "bandwidth": _written(self.bytes_per_second, "B/s"),
            "latency": _written(self.latency_seconds, "s"),
            "kind": self.kind,
            "efficiency": self.efficiency[0] if len(set(self.efficiency)) == 1 else shares,
            "crowding": self.crowding,
        } | {key: value for key, value in stated.items() if value}
