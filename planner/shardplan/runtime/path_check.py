"""Runs a path on real ranks of this machine and compares every shard with plain torch."""

import functools
import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.inputs.units import format_bytes
from shardplan.resharding import Layout, Path
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.redistribution import redistribute
from shardplan.runtime.devices import usable_gpus
from shardplan.runtime.local_ranks import run_on_ranks

MAX_CHECK_RANKS = 64
_RANK_BYTES = 64 * 2**20  # a forked rank's own memory, before any tensor
_ORACLE_BYTES = 16  # for each element of a shard: indices, expected values and their differences

_MOVED_ONLY = ("float8", "complex", "uint16", "uint32", "uint64")  # torch lacks some reduction for these
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


@dataclass(frozen=True, slots=True)
class PathCheck:
    ok: bool
    backend: str
    ranks: int
    max_error: float  # relative; exactly 0 is required unless floats are summed or multiplied
    gradients: bool  # whether they were compared too
    received_bytes: int  # by the worst rank, from the buffers given to the collectives


def check_path(path: Path, *, timeout: float = 300.0) -> PathCheck:
    """Runs the path with NCCL if each rank has a GPU, else gloo. No rank builds more than its own shards."""
    ranks = path.mesh.devices
    if ranks > MAX_CHECK_RANKS:
        raise InputError(
            f"A check starts one process for each of the {ranks:,} devices, "
            f"and the limit is {MAX_CHECK_RANKS}. Check the same layouts on a smaller mesh."
        )
    dtype, is_moved_only = getattr(torch, path.dtype), path.dtype.startswith(_MOVED_ONLY)
    if (path.source.pending or path.target.pending) and is_moved_only:
        raise InputError(f"A check does not reduce {path.dtype} values. Check the path in float32.")
    peak = max(memory.peak_bytes for memory in (path.forward_memory, path.backward_memory) if memory)
    needed = ranks * (_RANK_BYTES + peak + path.peak_bytes * (1 + _ORACLE_BYTES // dtype.itemsize))
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    if needed > available:
        raise InputError(
            f"Checking this path takes about {format_bytes(needed)} over {ranks} ranks, and this machine can "
            f"spare {format_bytes(available)}. Check it with a smaller shape."
        )
    backend = "nccl" if usable_gpus() >= ranks else "gloo"
    gradients = path.backward_steps is not None and dtype.is_floating_point and not is_moved_only
    results = run_on_ranks(_check_rank, ranks, path, gradients, timeout=timeout, backend=backend)
    error, received = map(max, zip(*results, strict=True))
    rounds = dtype.is_floating_point and any(kind in ("sum", "prod") for kind, _ in path.source.pending)
    tolerance = 2 * torch.finfo(dtype).eps * math.sqrt(ranks) if rounds else 0.0
    ok = error <= tolerance and received == path.received_bytes
    return PathCheck(ok, backend, ranks, error, gradients, received)


def _check_rank(path: Path, gradients: bool) -> tuple[float, int]:
    groups = Groups.of(path.mesh.shape)
    device = "cuda" if groups.backend == "nccl" else "cpu"
    local = _values(path, path.source, groups.coords, groups.coords).to(device).requires_grad_(gradients)
    with groups.recording() as log:
        result = redistribute(local, path)
    error = 0.0
    if gradients:
        seed = (1,) * len(groups.coords)
        result.backward(_values(path, path.target, groups.coords, seed).to(device))
        assert local.grad is not None
        error = _error(local.grad.cpu(), _values(path, path.source, groups.coords, seed))
    held = result.detach()
    for kind, axes in path.target.pending:
        terms = [torch.empty_like(_raw(held)) for _ in range(groups.size(axes))]
        dist.all_gather(terms, _raw(held), groups.group(axes))
        held = functools.reduce(_COMBINE[kind], (term.view(held.dtype).view(held.shape) for term in terms))
    expected = _settled(path, groups.coords, groups.coords, len(path.source.pending))
    return max(error, _error(held.cpu(), expected)), sum(record.received_bytes for record in log)


def _settled(path: Path, coords: tuple[int, ...], term: tuple[int, ...], depth: int) -> Tensor:
    """Returns this rank's target shard, with the source's first `depth` reductions done term by term."""
    if depth == 0:
        return _values(path, path.target, coords, term)
    kind, axes = path.source.pending[depth - 1]
    choices = [range(size) if axis in axes else [term[axis]] for axis, size in enumerate(path.mesh.shape)]
    terms = (_settled(path, coords, at, depth - 1) for at in itertools.product(*choices))
    return functools.reduce(_COMBINE[kind], terms)


def _values(path: Path, layout: Layout, coords: tuple[int, ...], term: tuple[int, ...]) -> Tensor:
    """Returns a shard of a tensor whose values are a hash of their place and of their pending term."""
    salt = 1 + sum(term[axis] * 97**axis for axis in path.source.partial)
    mixed = torch.tensor(salt * 7919 % 65521, dtype=torch.int32)
    for dim, (size, axes) in enumerate(zip(path.shape, layout.dims, strict=True)):
        indices = torch.arange(size)
        for axis in axes:
            chunks = indices.chunk(path.mesh.shape[axis])
            indices = chunks[coords[axis]] if coords[axis] < len(chunks) else indices[:0]
        mixed = mixed[..., None] + (indices * (40503 + 2654 * dim + 331 * salt) % 65521).int()
    mixed %= 65521
    dtype = getattr(torch, path.dtype)
    if dtype == torch.bool:
        return mixed % 2 == 1
    if dtype.is_floating_point:
        return mixed.div(2**17).add_(0.75).to(dtype)  # Near 1, so that products stay finite.
    return mixed.bitwise_or_(1).to(dtype)  # Odd, so that products never wrap to 0.


def _raw(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return 1.0
    if torch.equal(_raw(found), _raw(expected)):
        return 0.0
    if not found.is_floating_point():
        return 1.0
    relative = (found.double() / expected.double() - 1).abs_().nan_to_num_(1.0, 1.0)
    return float(relative[found != expected].max())
