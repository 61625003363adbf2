"""The direct exchange: every device receives just the pieces it lacks, each from one device that holds it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.cluster import Mesh
from shardplan.costs.algorithms import hop_seconds
from shardplan.resharding.holdings import dimension_ranges, group_places
from shardplan.resharding.layout import Axes, Layout
from shardplan.resharding.shortest import TIE, Floats
from shardplan.resharding.steps import Step

Ranks = NDArray[np.int64]

MESSAGE_LATENCIES = 0.1  # what each message adds, as a part of its link's latency
_BATCH_ELEMENTS = 2**21  # targets × receivers × pieces priced at once


def spread_axes(before: Layout, after: Layout) -> Axes:
    """Replica axes along which a few devices would do all the sending, if each asked the nearest."""
    held, dims = before.sharded, zip(before.dims, after.dims, strict=True)
    return tuple(sorted(axis for old, new in dims if old for axis in new if axis not in held))


def senders(
    before: Layout, step: Step, mesh_shape: tuple[int, ...], receivers: Ranks, holders: Ranks
) -> Ranks:
    """Which replica of each holder sends its piece to each receiver, in a permute or an exchange."""
    rule = _sender_rule(mesh_shape, before.sharded, step.layout.sharded, step.spread)
    return _apply(rule[None], 0, receivers, holders)


@lru_cache(maxsize=512)
def _sender_rule(mesh_shape: tuple[int, ...], held: Axes, wanted: Axes, spread: Axes) -> Ranks:
    """The sender has the piece's place on the axes that split it, and the receiver's on the rest.

    On `spread` axes it is shifted by how far the receiver is from the piece. Receivers of one piece then ask
    different replicas, and a device that holds a piece already asks itself.
    """
    ranks = np.arange(math.prod(mesh_shape))

    def offset(axes: Axes) -> Ranks:
        parts = (group_places(mesh_shape, (a,)) * math.prod(mesh_shape[a + 1 :]) for a in axes)
        return sum(parts, np.zeros_like(ranks))

    # Axes that the target leaves replicated count fastest: all receivers of a piece differ along them.
    distance = group_places(mesh_shape, tuple(sorted(held, key=lambda axis: axis not in wanted)))
    replicas = np.unique(offset(spread))
    own, piece = ranks - offset(held) - offset(spread), offset(held)
    asked, given = (group_places(mesh_shape, spread) + distance) % len(replicas), distance % len(replicas)
    return np.stack([own, piece, asked, given, np.resize(replicas, len(ranks))])


def _apply(rules: Ranks, which: Ranks | int, receivers: Ranks, holders: Ranks) -> Ranks:
    own, piece, asked, given, replicas = (rules[:, row].ravel() for row in range(5))
    devices = rules.shape[2]
    base = which * devices
    receivers, holders = base + receivers, base + holders
    shift = (asked[receivers] - given[holders]) % devices
    found: Ranks = own[receivers] + piece[holders] + replicas[base + shift]
    return found


@dataclass(frozen=True, slots=True)
class PricedExchange:
    """The price of one exchange. Bytes are the busiest device's."""

    before: Layout
    after: Layout
    spread: Axes
    seconds: float
    nbytes: float
    output_bytes: float
    temporary_bytes: float

    def step(self) -> Step:
        moved = set(self.spread)
        for old, new in zip(self.before.dims, self.after.dims, strict=True):
            moved.update(axis for n, axis in enumerate(old) if old[: n + 1] != new[: n + 1])
        sizes = int(self.nbytes), int(self.output_bytes), int(self.temporary_bytes)
        return Step("exchange", tuple(sorted(moved)), self.after, self.seconds, *sizes, self.spread)


def price_exchanges(
    shape: tuple[int, ...], itemsize: int, mesh: Mesh, before: Layout, targets: Sequence[Layout]
) -> list[PricedExchange]:
    """One exchange for each target: from the nearest replicas, or spread over them if that is faster."""
    options: list[tuple[Layout, Axes]] = [(after, ()) for after in targets]
    options += [(after, spread) for after in targets if (spread := spread_axes(before, after))]
    batch = max(1, _BATCH_ELEMENTS // (mesh.devices * mesh.size(before.sharded)))
    best: dict[Layout, PricedExchange] = {}
    for first in range(0, len(options), batch):
        for offer in _price(shape, itemsize, mesh, before, options[first : first + batch]):
            if offer.after not in best or offer.seconds < best[offer.after].seconds * (1 - TIE):
                best[offer.after] = offer
    return list(best.values())


def _price(
    shape: tuple[int, ...], itemsize: int, mesh: Mesh, before: Layout, options: list[tuple[Layout, Axes]]
) -> list[PricedExchange]:
    held = before.sharded
    holders = np.unique(group_places(mesh.shape, held), return_index=True)[1]
    overlap = _overlaps(shape, mesh.shape, before, [after for after, _ in options], holders)
    places = np.flatnonzero(overlap)
    nbytes = overlap.ravel()[places] * itemsize
    which, receiver, piece = np.unravel_index(places, overlap.shape)
    rules = np.array([_sender_rule(mesh.shape, held, after.sharded, spread) for after, spread in options])
    sender = _apply(rules, which, receiver, holders[piece])

    # A message uses the outermost level on which its two ends differ. One past the last is a local copy.
    levels = mesh.cluster.levels
    link, unit_devices = np.zeros_like(sender), mesh.devices
    for level in levels:
        unit_devices //= level.size
        link += sender // unit_devices == receiver // unit_devices
    table = (len(options), len(levels) + 1, mesh.devices)
    cell = (which * table[1] + link) * table[2]
    sent, received, messages_out, messages_in = (
        np.bincount(cell + end, weights, math.prod(table)).reshape(table)
        for weights in (nbytes, None)
        for end in (sender, receiver)
    )
    busiest = np.maximum(sent, received)[:, :-1].max(axis=2)
    messages = np.maximum(messages_out, messages_in)[:, :-1].max(axis=2)
    speeds = np.array([level.achieved_bytes_per_second("all_to_all") for level in levels])
    hops = np.ceil(np.log2(messages + 1)) + MESSAGE_LATENCIES * messages
    latency = hops @ np.array([hop_seconds(level) for level in levels])
    streaming = (busiest / speeds).max(axis=1, initial=0.0)
    # No library tunes an exchange, so it nears full speed only once it far outlasts the latency.
    seconds = (latency + streaming + np.sqrt(latency * streaming)) * mesh.cluster.device.correction
    moved = np.maximum(sent[:, :-1].sum(axis=1), received[:, :-1].sum(axis=1)).max(axis=1)
    output = received.sum(axis=1).max(axis=1)
    figures = np.stack([seconds, moved, output, sent.sum(axis=1).max(axis=1) + output], axis=1).tolist()
    return [
        PricedExchange(before, after, spread, *row)
        for (after, spread), row in zip(options, figures, strict=True)
    ]


def _overlaps(
    shape: tuple[int, ...], mesh_shape: tuple[int, ...], before: Layout, targets: list[Layout], holders: Ranks
) -> Floats:
    """[target, receiver, holder]: the elements of the holder's shard that the receiver needs."""
    overlap = np.ones((len(targets), math.prod(mesh_shape), len(holders)))
    for dim, size in enumerate(shape):
        splits: dict[Axes, int] = {}
        chosen = [splits.setdefault(after.dims[dim], len(splits)) for after in targets]
        wanted = np.array([dimension_ranges(size, axes, mesh_shape) for axes in splits])[..., None]
        start, stop = dimension_ranges(size, before.dims[dim], mesh_shape)[:, holders]
        overlap *= np.maximum(np.minimum(wanted[:, 1], stop) - np.maximum(wanted[:, 0], start), 0.0)[chosen]
    return overlap
