"""A strategy gives each mesh axis one use. Every layout, of values and of gradients, follows from that."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from shardplan.graph.nodes import Call
from shardplan.graph.ops.factors import KEYS, QUERIES, Dims, Factoring
from shardplan.graph.ops.operators import Operator
from shardplan.resharding import Layout, chunk_sizes

# An axis splits a factor, named by its use, or has one of these uses.
IDLE = "-"
"""Values and gradients are replicated."""
IDLE_PENDING_GRADIENT = "~"
"""Values are replicated, and gradients are a pending sum, to be settled further back."""
PENDING_ALL = "+"
"""Every operand is a pending sum, and so is the result. `+0` and `+1` say that of one operand."""
ROUTES = ">"
"""`t>e` splits both the factor t and the routed factor e. Nothing is pending, since the operator sends rows around."""
RING = f"{QUERIES}{ROUTES}{KEYS}"
"""Attention splits its queries and its keys, and passes the keys and values round a ring."""

Uses = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Strategy:
    uses: Uses
    inputs: tuple[Layout | None, ...]
    input_gradients: tuple[Layout | None, ...]
    output: Layout
    output_gradient: Layout
    regather: bool = False
    """Resharded operands are not kept for backward, but resharded again."""

    def axes_of(self, *factors: str) -> tuple[int, ...]:
        return tuple(axis for axis, use in enumerate(self.uses) if any(f in factors for f in split_by(use)))

    def split(self, axis: int) -> str | None:
        """The factor that this axis splits, if any. Of an axis that routes, it is that of the rows."""
        return next(iter(split_by(self.uses[axis])), None)

    @property
    def routing_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, use in enumerate(self.uses) if ROUTES in use)

    def input(self, slot: int) -> Layout:
        layout = self.inputs[slot]
        assert layout is not None
        return layout

    def input_gradient(self, slot: int) -> Layout:
        layout = self.input_gradients[slot]
        assert layout is not None
        return layout


@cache
def split_by(use: str) -> tuple[str, ...]:
    """The factors that a use splits."""
    return () if use[0] in (IDLE, IDLE_PENDING_GRADIENT, PENDING_ALL) else tuple(use.split(ROUTES))


def idle_uses(needs_gradient: bool) -> list[str]:
    return [IDLE, IDLE_PENDING_GRADIENT] if needs_gradient else [IDLE]


def factor_uses(factoring: Factoring) -> list[str]:
    return [
        factor
        for factor, size in factoring.sizes.items()
        if (size > 1 or factor in factoring.loose) and factor not in factoring.whole
    ]


def routing_uses(factoring: Factoring, factors: Sequence[str]) -> list[str]:
    """For those of these factors that count rows, the use that also splits the routed factor, or attention's keys."""
    if factoring.ring_length:
        return [RING] * (QUERIES in factors)
    if factoring.routed is None or factoring.sizes[factoring.routed] < 2:
        return []
    rows = {factor for dim in factoring.result for factor in dim}
    return [f"{factor}{ROUTES}{factoring.routed}" for factor in factors if factor in rows]


def without_ring(uses: Sequence[str]) -> list[str]:
    """The same split of attention's queries, with the keys and values gathered."""
    return [QUERIES if use == RING else use for use in uses]


def pending_uses(row: Operator, call: Call) -> list[str]:
    """The ways in which a pending sum can pass through: only where the operator is linear in it."""
    if row.linear is None or not all("float" in (dtype or "") for dtype in (call.dtype, *call.dtypes)):
        return []
    if row.linear == "all":  # a number would be added once for each device
        return [PENDING_ALL] if len(call.shapes) == 2 else []
    return ["+0", "+1"][: len(call.shapes) if row.linear == "either" else 1]


def possible_uses(factoring: Factoring, row: Operator, call: Call) -> list[str]:
    """All that an axis can do in a node, whatever its role."""
    factors = [factor for factor in factoring.sizes if factor not in factoring.whole]
    return [*idle_uses(True), *factors, *pending_uses(row, call), *routing_uses(factoring, factors)]


def strategies(
    factoring: Factoring, options: Sequence[Sequence[str]], mesh: Sequence[int]
) -> Iterator[Strategy]:
    """Every valid way to give each axis one of its options, short of leaving whole devices without work."""
    for uses in itertools.product(*options):
        if _keeps_devices_busy(factoring, uses, mesh) and (strategy := derive(factoring, uses, mesh)):
            yield strategy


def derive(factoring: Factoring, uses: Uses, mesh: Sequence[int]) -> Strategy | None:
    """The layouts that these uses mean, or None if some shards would not be plain chunks, or a ring cannot run."""
    if not _chunks_agree(factoring, _axes_by_factor(uses), mesh):
        return None
    if RING in uses and not _is_whole_ring(factoring, uses, mesh):
        return None
    return _layouts(factoring.operands, factoring.result, factoring.inner, uses)


def single_axis(factoring: Factoring, use: str) -> Strategy:
    """What one use does, as if on a mesh of one axis whose size suits it."""
    return _layouts(factoring.operands, factoring.result, factoring.inner, (use,))


def _axes_by_factor(uses: Uses) -> dict[str, tuple[int, ...]]:
    axes: dict[str, tuple[int, ...]] = {}
    for axis, use in enumerate(uses):
        for factor in split_by(use):
            axes[factor] = (*axes.get(factor, ()), axis)
    return axes


@lru_cache(maxsize=1 << 16)
def _layouts(operands: tuple[Dims | None, ...], result: Dims, inner: frozenset[str], uses: Uses) -> Strategy:
    axes = _axes_by_factor(uses)

    def split(dims: Dims) -> Layout:
        return Layout(tuple(tuple(axis for factor in dim for axis in axes.get(factor, ())) for dim in dims))

    def lacking(layout: Layout) -> list[int]:
        return sorted({axis for used in axes.values() for axis in used if axis not in layout.sharded})

    late = [axis for axis, use in enumerate(uses) if use == IDLE_PENDING_GRADIENT]
    passing = [axis for axis, use in enumerate(uses) if use.startswith(PENDING_ALL)]
    inputs: list[Layout | None] = []
    gradients: list[Layout | None] = []
    for slot, dims in enumerate(operands):
        layout = None if dims is None else split(dims)
        pending = [axis for axis in passing if uses[axis] in (PENDING_ALL, f"+{slot}")]
        beside = [axis for axis in passing if axis not in pending]
        inputs.append(layout and layout.with_sum(pending))
        gradients.append(layout and layout.with_sum([*lacking(layout), *late, *beside]))
    output = split(result)
    summed = [axis for axis in lacking(output) if uses[axis] not in inner]
    return Strategy(
        uses, tuple(inputs), tuple(gradients), output.with_sum([*summed, *passing]), output.with_sum(late)
    )


def _is_whole_ring(factoring: Factoring, uses: Uses, mesh: Sequence[int]) -> bool:
    """A ring takes all axes that split the queries, in even blocks, and each query head with all of its group."""
    live = [(use, size) for use, size in zip(uses, mesh, strict=True) if size > 1]
    if any(use == QUERIES or use in factoring.loose for use, _ in live):
        return False
    return factoring.ring_length % math.prod(size for use, size in live if use == RING) == 0


def _keeps_devices_busy(factoring: Factoring, uses: Uses, mesh: Sequence[int]) -> bool:
    parts: dict[str, int] = {}
    for use, size in zip(uses, mesh, strict=True):
        for factor in split_by(use):
            parts[factor] = parts.get(factor, 1) * size
    for factor in parts:
        sharing: tuple[str, ...] = (factor,)
        if factor in factoring.loose:
            sharing = next((dim for dim in factoring.result if factor in dim), ())
        if math.prod(parts.get(f, 1) for f in sharing) > math.prod(factoring.sizes[f] for f in sharing):
            return False
    return True


def _chunks_agree(factoring: Factoring, axes: Mapping[str, tuple[int, ...]], mesh: Sequence[int]) -> bool:
    """In a dimension of several factors, splitting one must give each device a plain chunk of the whole.

    12 heads of 64 over 8 devices are 2,2,2,2,2,2,0,0 heads, but 768 columns are 96 each: those disagree.
    """
    tensors = *factoring.operands, factoring.result
    for dim in (dim for dims in tensors if dims for dim in dims if len(dim) > 1):
        split = [n for n, factor in enumerate(dim) if factor in axes and factor not in factoring.loose]
        if not split:
            continue
        sizes = [factoring.sizes[factor] for factor in dim]
        parts = [tuple(mesh[axis] for axis in axes.get(factor, ())) for factor in dim]
        last = split[-1]
        if any(sizes[index] != math.prod(parts[index]) for index in range(last)):
            return False
        minor = math.prod(sizes[last + 1 :])
        if sizes[last] % math.prod(parts[last]) and chunk_sizes(sizes[last] * minor, parts[last]) != tuple(
            size * minor for size in chunk_sizes(sizes[last], parts[last])
        ):
            return False
    return True
