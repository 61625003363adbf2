"""`reshard` and `neighbours`: check what the user gave, then ask a router."""

import math
import pathlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from shardplan.cluster import Cluster, Mesh, load_cluster
from shardplan.errors import InputError, NoFitError, suggestion
from shardplan.inputs.shapes import format_shape, parse_shape
from shardplan.inputs.units import parse_bytes
from shardplan.resharding.geometry import fullest_shape
from shardplan.resharding.layout import Layout, normal_pending
from shardplan.resharding.path import Path
from shardplan.resharding.router import RoutedSteps, Router
from shardplan.resharding.steps import STEP_KINDS, Step
from shardplan.resharding.universe import Universe, narrow_universe, pendings_near, whole_universe

ShapeSpec = str | int | Sequence[int]
MeshSpec = ShapeSpec | Mesh
ClusterSpec = str | pathlib.Path | Mapping[str, Any] | Cluster

MAX_RANK = 16
MAX_TENSOR_BYTES = 2**50
_MAX_LAYOUTS_FOR_NEIGHBOURS = 8000

ITEM_SIZES = {
    "bool": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
ITEM_SIZES |= {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
ITEM_SIZES |= {"complex64": 8, "complex128": 16}
_DTYPE_SYNONYMS = {
    "fp8": "float8_e4m3fn",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}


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
    return _path(sizes, name, devices, *ends, bool(forward_only), limit)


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
    return tuple(
        sorted(steps, key=lambda step: (step.seconds, STEP_KINDS.index(step.kind), str(step.layout)))
    )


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


@lru_cache(maxsize=256)
def _even_mesh(shape: tuple[int, ...]) -> Mesh:
    return Mesh.even(shape)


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
    shape: tuple[int, ...],
    dtype: str,
    mesh: Mesh,
    source: Layout,
    target: Layout,
    forward_only: bool,
    limit: int | None,
) -> Path:
    itemsize = ITEM_SIZES[dtype]
    steps, received_bytes = _route(shape, itemsize, mesh, source, target, limit)
    back_steps, back_bytes = None, 0
    if not forward_only and all(kind == "sum" for kind, _ in source.pending + target.pending):
        gradient_ends = Layout(target.dims), Layout(source.dims)
        try:
            back_steps, back_bytes = _route(shape, itemsize, mesh, *gradient_ends, limit)
        except NoFitError as error:
            raise NoFitError(f"{error} That is the gradient's way back; a forward-only path fits.") from None
    source_bytes = math.prod(fullest_shape(shape, source, mesh.shape)) * itemsize
    return Path(
        shape, dtype, mesh, source, target, steps, back_steps, source_bytes, received_bytes, back_bytes
    )


@lru_cache(maxsize=16384)
def _route(
    shape: tuple[int, ...], itemsize: int, mesh: Mesh, source: Layout, target: Layout, limit: int | None
) -> RoutedSteps:
    if source == target and limit is None:
        return RoutedSteps((), 0)
    axes = len(mesh.shape)
    pendings = pendings_near((source.pending, target.pending), axes)
    universe = whole_universe(len(shape), axes, pendings) or narrow_universe(
        shape, axes, pendings, (source, target)
    )
    return _router(shape, itemsize, mesh, universe).route(source, target, limit)


@lru_cache(maxsize=32)
def _router(shape: tuple[int, ...], itemsize: int, mesh: Mesh, universe: Universe) -> Router:
    return Router(shape, itemsize, mesh, universe)
