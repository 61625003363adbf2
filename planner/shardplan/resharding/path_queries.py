"""`reshard` and `neighbours`: check what the user gave, then ask a router."""

import math
from collections.abc import Sequence
from functools import lru_cache

from shardplan.cluster import Mesh, load_cluster
from shardplan.cluster.loading import ClusterSpec
from shardplan.errors import InputError, NoFitError, suggestion
from shardplan.inputs.shapes import format_shape, parse_shape
from shardplan.inputs.units import parse_bytes
from shardplan.resharding.geometry import fullest_shape
from shardplan.resharding.layout import Layout, normal_pending
from shardplan.resharding.path import Path
from shardplan.resharding.router import RoutedSteps, Router
from shardplan.resharding.steps import STEP_KINDS, Step
from shardplan.resharding.universe import narrow_universe, pendings_near, whole_universe

ShapeSpec = str | int | Sequence[int]
MeshSpec = ShapeSpec | Mesh
_Ends = tuple[Layout, Layout]

MAX_RANK = 16
MAX_TENSOR_BYTES = 2**50
_MAX_LAYOUTS_FOR_NEIGHBOURS = 8000

ITEM_SIZES = {"bool": 1, "float8_e4m3fn": 1, "float8_e5m2": 1}
ITEM_SIZES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
ITEM_SIZES |= {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
ITEM_SIZES |= {"complex64": 8, "complex128": 16}
_DTYPE_SYNONYMS = {"fp8": "float8_e4m3fn", "bf16": "bfloat16"}
_DTYPE_SYNONYMS |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}

_even_mesh = lru_cache(maxsize=256)(Mesh.even)
_router = lru_cache(maxsize=32)(Router)


def reshard(
    shape: ShapeSpec,
    mesh: MeshSpec,
    source: str | Layout,
    target: str | Layout,
    *,
    cluster: ClusterSpec | None = None,
    dtype: object = "float32",
    forward_only: bool = False,
    memory_limit: str | int | None = None,
) -> Path:
    """The fastest way from one layout to another, and its gradient's way back.

    With no `cluster` all links are equal. `dtype` is a name or a `torch.dtype`. `memory_limit` caps
    `Memory.peak_bytes` in both directions; NoFitError says what the leanest path needs.
    """
    sizes, name = _tensor(shape, dtype)
    devices = as_mesh(mesh, cluster)
    ends = as_layout(source, sizes, devices), as_layout(target, sizes, devices)
    limit = None if memory_limit is None else parse_bytes(memory_limit, "the memory limit")
    return _path(sizes, name, devices, ends, bool(forward_only), limit)


def neighbours(
    shape: ShapeSpec,
    mesh: MeshSpec,
    layout: str | Layout,
    *,
    cluster: ClusterSpec | None = None,
    dtype: object = "float32",
    exchanges: bool = False,
) -> tuple[Step, ...]:
    """Every single step from a layout, cheapest first.

    Make-partial is listed for a sum and for the kind that is already pending. `exchanges` adds a direct
    exchange to each other layout with the same reductions pending, if the mesh is small enough.
    """
    sizes, name = _tensor(shape, dtype)
    devices = as_mesh(mesh, cluster)
    start = as_layout(layout, sizes, devices)
    axes = len(devices.shape)
    free = tuple(axis for axis in range(axes) if axis not in start.partial)
    pendings = pendings_near((start.pending, normal_pending((("sum", free), *start.pending))), axes)
    universe = whole_universe(len(sizes), axes, pendings, _MAX_LAYOUTS_FOR_NEIGHBOURS)
    if universe is None:
        raise InputError(
            f"A {len(sizes)}-d tensor has over {_MAX_LAYOUTS_FOR_NEIGHBOURS:,} layouts on {axes} axes, "
            "which is the limit for listing neighbours. Merge dimensions that are never split."
        )
    steps = _router(sizes, ITEM_SIZES[name], devices, universe).steps_from(start, exchanges)
    steps.sort(key=lambda step: (step.seconds, STEP_KINDS.index(step.kind), str(step.layout)))
    return tuple(steps)


def as_mesh(mesh: MeshSpec, cluster: ClusterSpec | None = None) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh if cluster is None else Mesh(mesh.shape, load_cluster(cluster))
    shape = parse_shape(mesh, "the mesh")
    return _even_mesh(shape) if cluster is None else Mesh(shape, load_cluster(cluster))


def as_layout(layout: str | Layout, shape: tuple[int, ...], mesh: Mesh) -> Layout:
    """A Layout made by hand is checked as its text would be."""
    if not isinstance(layout, str | Layout):
        raise InputError(f"A layout is text, like 'S0,R', not a {type(layout).__name__}.")
    return _parsed(layout, len(shape), len(mesh.shape))


@lru_cache(maxsize=4096)
def _parsed(layout: str | Layout, rank: int, axes: int) -> Layout:
    return Layout.parse(str(layout), rank, axes)


def _tensor(shape: ShapeSpec, dtype: object) -> tuple[tuple[int, ...], str]:
    sizes = parse_shape(shape, "the tensor's shape", least=0)
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _DTYPE_SYNONYMS.get(name, name)
    if name not in ITEM_SIZES:
        raise InputError(
            f"Unknown dtype '{name[:60]}'.{suggestion(name[:60], ITEM_SIZES)} "
            f"The dtypes are {', '.join(ITEM_SIZES)}."
        )
    if len(sizes) > MAX_RANK:
        raise InputError(
            f"The tensor has {len(sizes)} dimensions, and the limit is {MAX_RANK}. Merge some of them."
        )
    if math.prod(size or 1 for size in sizes) * ITEM_SIZES[name] > MAX_TENSOR_BYTES:
        raise InputError(
            f"A {format_shape(sizes)} tensor of {name} is over the limit of 1 PiB. Check its sizes."
        )
    return sizes, name


@lru_cache(maxsize=16384)
def _path(
    shape: tuple[int, ...], dtype: str, mesh: Mesh, ends: _Ends, forward_only: bool, limit: int | None
) -> Path:
    (source, target), itemsize = ends, ITEM_SIZES[dtype]
    steps, received_bytes = _route(shape, itemsize, mesh, ends, limit)
    back_steps, back_bytes = None, 0
    if not forward_only and all(kind == "sum" for kind, _ in source.pending + target.pending):
        gradient_ends = Layout(target.dims), Layout(source.dims)
        try:
            back_steps, back_bytes = _route(shape, itemsize, mesh, gradient_ends, limit)
        except NoFitError as error:
            raise NoFitError(f"{error} That is the gradient's way back; a forward-only path fits.") from None
    source_bytes = math.prod(fullest_shape(shape, source, mesh.shape)) * itemsize
    return Path(shape, dtype, mesh, *ends, steps, back_steps, source_bytes, received_bytes, back_bytes)


@lru_cache(maxsize=16384)
def _route(shape: tuple[int, ...], itemsize: int, mesh: Mesh, ends: _Ends, limit: int | None) -> RoutedSteps:
    (source, target), axes = ends, len(mesh.shape)
    if source == target and limit is None:
        return RoutedSteps((), 0)
    pendings = pendings_near((source.pending, target.pending), axes)
    universe = whole_universe(len(shape), axes, pendings) or narrow_universe(shape, axes, pendings, ends)
    return _router(shape, itemsize, mesh, universe).route(source, target, limit)
