"""`redistribute`: run a path on every rank, checked and differentiable."""

import zlib
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.resharding import Layout, Path, coordinates, reshard, shard_ranges, shard_shape
from shardplan.resharding.path_queries import MAX_RANK, MeshSpec, ShapeSpec, as_layout, as_mesh
from shardplan.runtime.comm.collectives import run_steps
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.reducing import identity

_FEW_RANKS = 16  # up to here one round of direct messages beats a ring


def redistribute(local: Tensor, path: Path, *, check: bool = True) -> Tensor:
    """This rank's shard under `path.target`, from its shard under `path.source`. Call it on every rank.

    With `check`, the ranks first compare notes in one tiny collective, so that a wrong shape, dtype or path
    on one is an error on all. The result may be `local` itself if the path moves nothing.
    """
    if not isinstance(path, Path):
        raise InputError(
            f"redistribute needs the path that shardplan.reshard returns, not a {type(path).__name__}."
        )
    groups = Groups.of(path.mesh.shape)
    if check:
        check_shards(local, path, groups)
    if not (local.requires_grad and torch.is_grad_enabled()):
        return run_steps(local, path.shape, path.source, path.steps, groups)
    if path.backward_steps is None:
        kinds = [kind for kind, _ in path.source.pending + path.target.pending if kind != "sum"]
        cause = (
            f"the gradient of a pending {kinds[0]} depends on the other ranks' values"
            if kinds
            else "the path was planned with forward_only"
        )
        raise InputError(
            f"Cannot differentiate '{path.source}' to '{path.target}': {cause}. "
            "Detach the tensor, or use torch.no_grad()."
        )
    result: Tensor = _Redistribute.apply(local, path, groups)  # type: ignore[no-untyped-call]
    return result


class _Redistribute(torch.autograd.Function):
    """One path forward, another back."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, path: Path, groups: Groups) -> Tensor:
        ctx.path, ctx.groups = path, groups
        result = run_steps(local, path.shape, path.source, path.steps, groups)
        # Autograd forbids changing a view made in here in place, and results are often views of a buffer.
        return result if result is local else result.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        path, arriving = ctx.path, Layout(ctx.path.target.dims)
        return run_steps(gradient, path.shape, arriving, path.backward_steps, ctx.groups), None, None


def check_shards(local: object, path: Path, groups: Groups) -> None:
    """Raise the same InputError on every rank unless all hold their shard of the path's source."""
    expected, path_code = _expectation(path, groups.rank)
    if isinstance(local, Tensor):
        shape, device = tuple(local.shape), local.device
        tracked = local.requires_grad and torch.is_grad_enabled()
        notes = [shape == expected, path_code, _code(str(local.dtype)), tracked]
    else:
        shape, device, notes = None, torch.device("cuda" if groups.backend == "nccl" else "cpu"), [0] * 4
    if groups.backend == "fake":  # It carries no values, so there is only this rank to ask.
        if shape != expected:
            raise _wrong_shape(path, groups.rank, shape)
        return
    fitting, *shared = zip(*_compare(notes, device), strict=True)
    if not all(fitting):
        described = [-1] if shape is None else [len(shape), *shape]
        rank = fitting.index(0)
        count, *sizes = _compare((described + [0] * MAX_RANK)[: MAX_RANK + 1], device)[rank]
        raise _wrong_shape(path, rank, None if count < 0 else tuple(sizes[:count]))
    for what, values in zip(("path", "dtype", "requires_grad"), shared, strict=True):
        if odd := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise InputError(
                f"Ranks 0 and {odd[0]} differ in the {what} given to redistribute. "
                "Use the same on every rank."
            )


@lru_cache(maxsize=4096)
def _expectation(path: Path, rank: int) -> tuple[tuple[int, ...], int]:
    steps = [(s.kind, s.axes, s.layout, s.spread) for s in path.steps + (path.backward_steps or ())]
    code = _code(repr((path.shape, path.mesh.shape, path.source, path.backward_steps is None, steps)))
    return shard_shape(path.shape, path.source, path.mesh.shape, rank), code


def _code(text: str) -> int:
    return zlib.crc32(text.encode())


def _compare(notes: list[int], device: torch.device) -> list[list[int]]:
    """Every rank's notes."""
    ranks = dist.get_world_size()
    own = torch.tensor(notes, dtype=torch.int64, device=device)
    everyone = own.repeat(ranks, 1)
    if ranks <= _FEW_RANKS and device.type == "cpu":
        dist.all_to_all_single(everyone, everyone.clone())
    else:
        dist.all_gather_single(everyone.view(-1), own)
    return everyone.tolist()


def _wrong_shape(path: Path, rank: int, shape: tuple[int, ...] | None) -> InputError:
    expected = shard_shape(path.shape, path.source, path.mesh.shape, rank)
    given = "something that is not a tensor" if shape is None else f"a tensor of shape {shape}"
    return InputError(
        f"Rank {rank} gave {given}, but its shard of a {path.shape} tensor under '{path.source}' has shape "
        f"{expected}. Cut shards with shardplan.shard_of."
    )


def shard_of(whole: Tensor, mesh: MeshSpec, layout: str | Layout, *, rank: int | None = None) -> Tensor:
    """A detached copy of one rank's part of a whole tensor: this rank's, unless `rank` is given.

    Along pending axes the first rank gets the values and the others the reduction's identity.
    """
    devices = as_mesh(mesh)
    parsed = as_layout(layout, tuple(whole.shape), devices)
    if rank is None:
        rank = Groups.of(devices.shape).rank
    if not 0 <= rank < devices.devices:
        raise InputError(f"Rank {rank} is not in the mesh, whose ranks are 0 to {devices.devices - 1}.")
    box = shard_ranges(whole.shape, parsed, devices.shape, rank)
    part = whole.detach()[tuple(slice(*span) for span in box)]
    coords = coordinates(devices.shape, rank)
    for kind, axes in parsed.pending:
        if any(coords[axis] for axis in axes):
            return part.new_full(part.shape, identity(kind, part.dtype))
    return part.clone(memory_format=torch.contiguous_format)


def gather_whole(local: Tensor, shape: ShapeSpec, mesh: MeshSpec, layout: str | Layout) -> Tensor:
    """The whole tensor on every rank, with pending reductions done."""
    start = reshard(shape, mesh, layout, layout)
    return redistribute(local, reshard(shape, mesh, layout, Layout.replicated(len(start.shape))))
