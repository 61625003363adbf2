"""The ways in which NCCL and gloo run a collective, each as a latency and a time for each byte.

NCCL's algorithms, the steps that each takes and the latencies of its protocols follow its own model, in
src/graph/tuning.cc of NVIDIA/nccl at 5067397c. The shares of bandwidth in `Tuning` are fitted.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardplan.cluster.fitted import FITTED
from shardplan.cluster.hardware import Level
from shardplan.cluster.mesh import Crossing


class LinearCost(NamedTuple):
    """The alpha-beta model of one algorithm."""

    latency_seconds: float
    seconds_per_byte: float


class Tuning(NamedTuple):
    fill_steps: float
    """The steps' worth of time in which a ring on NVLink only copies locally. Small groups feel it."""
    ll_share: float
    ll_network_share: float
    ll128_share: float
    """Of the Simple protocol's bandwidth. LL and LL128 send flags with the data, and so start sooner."""
    switch_share: float
    """Of a link's bandwidth, when the switch adds."""
    network_latency: float
    """Real hops over a network, as a multiple of NCCL's own figures."""
    network_efficiency: float
    simple_ramp: float
    """The microseconds that the Simple protocol's large chunks take to reach full speed."""


TUNING = Tuning(**FITTED["nccl"])

LL, LL128, SIMPLE = range(3)
# NCCL's microseconds for each protocol. They scale with a level's latency, from the usual one for its kind.
_START = (6.6, 14.0, 8.4)
_RING_HOP = {"nvlink": (0.6, 1.9, 3.4), "pcie": (1.0, 2.5, 5.7), "network": (2.7, 4.0, 14.0)}
_TREE_HOP = {"nvlink": (0.6, 1.25, 4.0), "pcie": (1.0, 1.9, 4.0), "network": (5.0, 8.5, 14.0)}
_SWITCH_HOP = 25.0
_USUAL_LATENCY = {"nvlink": 5.0, "pcie": 5.0, "network": 15.0}
_TREE_SHARE = 0.92
_DIRECT_PEERS = 7


def algorithms(
    kind: str, crossed: Sequence[Crossing], members: int, tuning: Tuning = TUNING
) -> Iterator[LinearCost]:
    """The cost of each algorithm that a group of `members` can run over these levels, outermost first."""
    if any(c.level.kind == "gloo" for c in crossed):
        yield _gloo(kind, crossed, members)
    elif kind in ("all_to_all", "permute"):
        yield _point_to_point(kind, crossed, members, tuning)
    else:
        # LL128 needs 128-byte stores that arrive whole, which PCIe does not promise.
        for protocol in (LL, SIMPLE) if crossed[-1].level.kind == "pcie" else (LL, LL128, SIMPLE):
            yield _ring(kind, crossed, members, protocol, tuning)
            if kind == "all_reduce" and len(crossed) + (crossed[0].level.kind == "network") > 1:
                yield _tree(crossed, protocol, tuning)
        if kind == "all_reduce" and crossed[-1].level.kind == "nvls":
            yield _switch(crossed, tuning)


def _speed(kind: str, crossing: Crossing) -> float:
    """What one device's links achieve."""
    level = crossing.level
    speed: float = level.achieved_bytes_per_second(kind) / (crossing.units / 2) ** level.crowding
    return speed * min(1, (crossing.units - 1) / _DIRECT_PEERS) if level.kind == "direct" else speed


def _family(level: Level) -> str:
    return level.kind if level.kind in ("pcie", "network") else "nvlink"


def hop_seconds(level: Level, tuning: Tuning = TUNING) -> float:
    """A level's latency as collectives really feel it."""
    return level.latency_seconds * (tuning.network_latency if level.kind == "network" else 1)


def _microsecond(level: Level, tuning: Tuning) -> float:
    """What one of NCCL's microseconds lasts on this level."""
    return hop_seconds(level, tuning) / _USUAL_LATENCY[_family(level)]


def _start(crossed: Sequence[Crossing], protocol: int, tuning: Tuning) -> float:
    ramp = tuning.simple_ramp * _microsecond(crossed[-1].level, tuning) if protocol == SIMPLE else 0
    return ramp + _START[protocol] * max(_microsecond(c.level, tuning) for c in crossed)


def _share(crossed: Sequence[Crossing], protocol: int, tuning: Tuning) -> float:
    low_latency = tuning.ll_network_share if crossed[0].level.kind == "network" else tuning.ll_share
    return (low_latency, tuning.ll128_share, 1.0)[protocol]


def _ring_hops(crossed: Sequence[Crossing], members: int) -> Iterator[tuple[Level, int]]:
    """A ring visits all the members in a unit before it leaves it."""
    joined = 1
    for crossing in crossed:
        reached = members if crossing is crossed[-1] else min(joined * crossing.units, members)
        yield crossing.level, reached - joined
        joined = reached


def _ring_seconds_per_byte(kind: str, crossed: Sequence[Crossing], members: int) -> float:
    """Rings enter a node once, so they spread over the network cards of all the members in it."""
    laps = 2 if kind == "all_reduce" else 1
    return laps * (1 - 1 / members) / min(c.sharing * _speed(kind, c) for c in crossed)


def _ring(kind: str, crossed: Sequence[Crossing], members: int, protocol: int, tuning: Tuning) -> LinearCost:
    laps = 2 if kind == "all_reduce" else 1
    lap = sum(
        hops * _RING_HOP[_family(level)][protocol] * _microsecond(level, tuning)
        for level, hops in _ring_hops(crossed, members)
    )
    per_byte = _ring_seconds_per_byte(kind, crossed, members) / _share(crossed, protocol, tuning)
    return LinearCost(
        _start(crossed, protocol, tuning) + laps * lap,
        per_byte * _fill(crossed, laps * (members - 1), tuning),
    )


def _fill(crossed: Sequence[Crossing], steps: int, tuning: Tuning) -> float:
    return 1 + tuning.fill_steps / steps if crossed[0].level.kind in ("nvswitch", "nvls") else 1


def _tree_stage(crossing: Crossing, protocol: int, tuning: Tuning) -> LinearCost:
    """Up and down a chain within a node, or a double binary tree of nodes. Two nodes just swap their sums."""
    level = crossing.level
    hops = math.ceil(math.log2(crossing.units)) if level.kind == "network" else crossing.units - 1
    volume = 1 if crossing.units == 2 else 2
    return LinearCost(
        2 * hops * _TREE_HOP[_family(level)][protocol] * _microsecond(level, tuning),
        volume / (crossing.sharing * _speed("all_reduce", crossing) * _TREE_SHARE),
    )


def _pipelined(start: float, stages: Sequence[LinearCost], share: float) -> LinearCost:
    return LinearCost(
        start + sum(stage.latency_seconds for stage in stages),
        max(stage.seconds_per_byte for stage in stages) / share,
    )


def _tree(crossed: Sequence[Crossing], protocol: int, tuning: Tuning) -> LinearCost:
    stages = [_tree_stage(crossing, protocol, tuning) for crossing in crossed]
    return _pipelined(_start(crossed, protocol, tuning), stages, _share(crossed, protocol, tuning))


def _switch(crossed: Sequence[Crossing], tuning: Tuning) -> LinearCost:
    """NVLS: each device sends its buffer once, and its part of the sum once more. A tree joins the nodes."""
    *outer, node = crossed
    within = LinearCost(
        2 * _SWITCH_HOP * _microsecond(node.level, tuning),
        (1 + 1 / node.units) / (node.sharing * _speed("all_reduce", node) * tuning.switch_share),
    )
    return _pipelined(0.0, [within, *(_tree_stage(c, SIMPLE, tuning) for c in outer)], 1.0)


def _sent_seconds_per_byte(kind: str, crossed: Sequence[Crossing]) -> float:
    """Each message takes its sender's own links."""
    if kind == "permute":
        return max(1 / _speed(kind, Crossing(c.level, 2, 1, 1.0)) for c in crossed)
    return max(c.share / _speed(kind, c) for c in crossed)


def _point_to_point(kind: str, crossed: Sequence[Crossing], members: int, tuning: Tuning) -> LinearCost:
    """All sends start together: one hop on the slowest level, and a little to post each message."""
    hop = max(_RING_HOP[_family(c.level)][SIMPLE] * _microsecond(c.level, tuning) for c in crossed)
    start, per_byte = _start(crossed, LL, tuning) + hop, _sent_seconds_per_byte(kind, crossed)
    if kind == "permute":
        return LinearCost(start, per_byte)
    posting = (members - 1) * _RING_HOP["nvlink"][LL] * _microsecond(crossed[-1].level, tuning)
    return LinearCost(start + posting, per_byte * _fill(crossed, members - 1, tuning))


def _gloo(kind: str, crossed: Sequence[Crossing], members: int) -> LinearCost:
    """Gloo has one ring. The runtime's reduce-scatter is an all-to-all and a local sum, which moves less."""
    if kind not in ("all_reduce", "all_gather"):
        return LinearCost(
            max(c.level.latency_seconds for c in crossed), _sent_seconds_per_byte(kind, crossed)
        )
    lap = sum(hops * level.latency_seconds for level, hops in _ring_hops(crossed, members))
    return LinearCost(
        lap * (2 if kind == "all_reduce" else 1), _ring_seconds_per_byte(kind, crossed, members)
    )
