"""What a collective costs: latency, plus bytes over a bandwidth that rises with the message size."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardplan.cluster.mesh import Mesh, crossings
from shardplan.errors import InputError

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
LINK_EFFICIENCY = 0.8  # the part of a link's nominal speed that NCCL reaches on large messages
ALL_REDUCE_LATENCIES = 1.5  # its two halves are pipelined, so it starts up in less than twice the time

Amount = TypeVar("Amount", float, NDArray[np.float64])


class Tariff(NamedTuple):
    latency_seconds: float
    seconds_per_byte: float


def collective_seconds(
    mesh: Mesh, kind: str, axes: Iterable[int], nbytes: Amount, *, latency: bool = True
) -> Amount:
    """The time of one collective, with all groups over `axes` running at once.

    `nbytes` is the full buffer, as nccl-tests counts it: an all-gather's output, a reduce-scatter's input,
    and otherwise what one device holds. With `latency=False` only the bytes count, which is a floor.
    """
    price = tariff(mesh, kind, tuple(axes))
    streaming = nbytes * price.seconds_per_byte
    return transfer_seconds(price.latency_seconds, streaming) if latency else streaming


def transfer_seconds(latency_seconds: Any, streaming_seconds: Amount) -> Amount:
    """The last term is the ramp: a message nears full speed only once it far outlasts the latency."""
    total: Amount = latency_seconds + streaming_seconds + (latency_seconds * streaming_seconds) ** 0.5
    return total


@lru_cache(maxsize=32768)
def tariff(mesh: Mesh, kind: str, axes: tuple[int, ...]) -> Tariff:
    if kind not in COLLECTIVES:
        raise InputError(f"Unknown collective '{kind}'. The kinds are {', '.join(COLLECTIVES)}.")
    crossed = crossings(mesh, tuple(sorted(axes)))
    if not crossed:
        return Tariff(0.0, 0.0)
    start = sum(c.level.latency_seconds * math.ceil(math.log2(c.units)) for c in crossed)
    if kind == "permute":
        start = max(c.level.latency_seconds for c in crossed)
        per_byte = max(1 / c.level.bytes_per_second for c in crossed)
    elif kind == "all_to_all":
        per_byte = max(c.share / c.level.bytes_per_second for c in crossed)
    else:
        # Rings enter a node once, so they spread over the network cards of all the members in it.
        per_byte = (1 - 1 / mesh.size(axes)) * max(
            1 / (c.sharing * c.level.bytes_per_second) for c in crossed
        )
        if kind == "all_reduce":
            start, per_byte = ALL_REDUCE_LATENCIES * start, 2 * per_byte
    return Tariff(start, per_byte / LINK_EFFICIENCY)
