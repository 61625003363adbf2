"""What a collective costs: the least time of the algorithms that its library can choose from."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from shardplan.cluster.hardware import COLLECTIVES
from shardplan.cluster.mesh import Mesh, crossings
from shardplan.costs.algorithms import LinearCost, algorithms
from shardplan.errors import InputError

Amount = TypeVar("Amount", float, NDArray[np.float64])


def collective_seconds(
    mesh: Mesh, kind: str, axes: Iterable[int], nbytes: Amount, *, latency: bool = True
) -> Amount:
    """The time of one collective, with all groups over `axes` running at once. It is concave in the bytes.

    `nbytes` is the full buffer, as nccl-tests counts it: an all-gather's output, a reduce-scatter's input,
    and otherwise what one device holds. With `latency=False` only the bytes count, which gives a lower bound.
    """
    costs = linear_costs(mesh, kind, tuple(axes))
    if not latency:
        return nbytes * costs[-1].seconds_per_byte
    times = [start + nbytes * per_byte for start, per_byte in costs]
    least: Amount = np.minimum.reduce(times) if isinstance(nbytes, np.ndarray) else min(times)
    return least


@lru_cache(maxsize=32768)
def linear_costs(mesh: Mesh, kind: str, axes: tuple[int, ...]) -> tuple[LinearCost, ...]:
    """The algorithms that win at some size, from the quickest to start to the fastest at streaming."""
    if kind not in COLLECTIVES:
        raise InputError(f"Unknown collective '{kind}'. The kinds are {', '.join(COLLECTIVES)}.")
    crossed = crossings(mesh, tuple(sorted(axes)))
    if not crossed:
        return (LinearCost(0.0, 0.0),)
    kept: list[LinearCost] = []
    for cost in sorted(algorithms(kind, crossed, mesh.size(axes))):
        if kept and cost.seconds_per_byte >= kept[-1].seconds_per_byte:
            continue
        while len(kept) > 1 and _overtakes(cost, kept[-2]) <= _overtakes(kept[-1], kept[-2]):
            kept.pop()
        kept.append(cost)
    scale = mesh.cluster.device.correction
    return tuple(LinearCost(start * scale, per_byte * scale) for start, per_byte in kept)


def _overtakes(faster: LinearCost, quicker: LinearCost) -> float:
    """The size from which the faster streaming makes up for the later start."""
    delay = faster.latency_seconds - quicker.latency_seconds
    return delay / (quicker.seconds_per_byte - faster.seconds_per_byte)
