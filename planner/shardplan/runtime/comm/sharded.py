"""A local tensor that knows its layout, and reductions that communicate only when they must."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardplan.cluster import Mesh
from shardplan.errors import InputError
from shardplan.resharding import Layout, reshard
from shardplan.resharding.path_queries import MeshSpec, ShapeSpec, as_layout, as_mesh
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.redistribution import check_shards, redistribute, shard_of
from shardplan.runtime.comm.reducing import reduce_local

Dim = int | Sequence[int] | None


@dataclass(frozen=True, slots=True, eq=False)
class Sharded:
    """One rank's view of a sharded tensor. Every rank must make the same calls.

    Pending sums and products of 16-bit floats are held in float32 and rounded to `dtype` once, as torch does.
    """

    local: Tensor
    shape: tuple[int, ...]
    mesh: Mesh
    layout: Layout
    dtype: torch.dtype

    @staticmethod
    def from_whole(whole: Tensor, mesh: MeshSpec, layout: str | Layout) -> "Sharded":
        """Cut a tensor that every rank has."""
        devices, shape = as_mesh(mesh), tuple(whole.shape)
        local = shard_of(whole, devices, layout)
        return Sharded(local, shape, devices, as_layout(layout, shape, devices), whole.dtype)

    @staticmethod
    def from_local(local: Tensor, shape: ShapeSpec, mesh: MeshSpec, layout: str | Layout) -> "Sharded":
        """Wrap this rank's shard. A wrong shape on any rank is an error on all."""
        stay = reshard(shape, mesh, layout, layout)
        check_shards(local, stay, Groups.of(stay.mesh.shape))
        return Sharded(local, stay.shape, stay.mesh, stay.source, local.dtype)

    def to(self, layout: str | Layout) -> "Sharded":
        """The same tensor under another layout, by the cheapest path."""
        path = reshard(self.shape, self.mesh, self.layout, layout, dtype=self.local.dtype)
        local = redistribute(self.local, path, check=False)
        return replace(self, local=local if path.target.pending else local.to(self.dtype), layout=path.target)

    def settled(self) -> "Sharded":
        """The same splits, with nothing pending."""
        return self.to(Layout(self.layout.dims))

    def whole(self) -> Tensor:
        return self.to(Layout.replicated(len(self.shape))).local

    def sum(self, dim: Dim = None, *, keepdim: bool = False, dtype: torch.dtype | None = None) -> "Sharded":
        return self._reduce("sum", dim, keepdim, dtype)

    def prod(self, dim: Dim = None, *, keepdim: bool = False, dtype: torch.dtype | None = None) -> "Sharded":
        return self._reduce("prod", dim, keepdim, dtype)

    def max(self, dim: Dim = None, *, keepdim: bool = False, dtype: torch.dtype | None = None) -> "Sharded":
        """Values only, like `torch.amax`."""
        return self._reduce("max", dim, keepdim, dtype)

    def min(self, dim: Dim = None, *, keepdim: bool = False, dtype: torch.dtype | None = None) -> "Sharded":
        """Values only, like `torch.amin`."""
        return self._reduce("min", dim, keepdim, dtype)

    def mean(self, dim: Dim = None, *, keepdim: bool = False, dtype: torch.dtype | None = None) -> "Sharded":
        """The sum over the whole count, so shards of unequal size weigh what they should."""
        result = dtype or self.dtype
        if not (result.is_floating_point or result.is_complex):
            raise InputError(f"A mean of {result} is not defined. Give a floating-point dtype.")
        return self._reduce("sum", dim, keepdim, dtype, math.prod(self.shape[d] for d in self._dims(dim)))

    def _reduce(
        self, kind: str, dim: Dim, keepdim: bool, dtype: torch.dtype | None, divisor: int = 1
    ) -> "Sharded":
        dims, accumulates = self._dims(dim), kind in ("sum", "prod")
        exact = not (self.dtype.is_floating_point or self.dtype.is_complex)
        result = dtype or (torch.int64 if accumulates and exact else self.dtype)
        if not accumulates and (self.dtype.is_complex or result.is_complex):
            raise InputError(f"Complex numbers have no {kind}. Take their absolute value or real part first.")
        if not accumulates and (empty := [d for d in dims if self.shape[d] == 0]):
            raise InputError(
                f"Dimension {empty[0]} of the {self.shape} tensor is empty, so it has no {kind}."
            )

        # Only the outermost pending reduction can wait, if it is of this kind and no cast changes its terms.
        widens = not exact and torch.promote_types(self.dtype, result) == result
        keeps_terms = result == self.dtype or widens
        waiting = tuple(g for g in self.layout.pending[-1:] if g[0] == kind and keeps_terms)
        ready = self if waiting == self.layout.pending else self.to(Layout(self.layout.dims, waiting))
        local = ready.local
        if not waiting and not keeps_terms and result != torch.int64:
            local = local.to(result)
        held = torch.float32 if accumulates and result in (torch.float16, torch.bfloat16) else result
        local = reduce_local(kind, local, dims, held)
        if divisor != 1:
            local = local / divisor

        kept = [d for d in range(len(self.shape)) if keepdim or d not in dims]
        reduced_axes = tuple(axis for d in dims for axis in self.layout.dims[d])
        layout = Layout(
            tuple(() if d in dims else self.layout.dims[d] for d in kept), ((kind, reduced_axes), *waiting)
        )
        local = local.reshape([local.shape[d] for d in kept])
        shape = tuple(1 if d in dims else self.shape[d] for d in kept)
        return Sharded(local if layout.pending else local.to(result), shape, self.mesh, layout, result)

    def _dims(self, dim: Dim) -> tuple[int, ...]:
        rank = len(self.shape)
        given = [dim] if isinstance(dim, int) else list(dim or range(rank))
        bound = rank or 1  # As in torch, a 0-d tensor takes 0 and -1.
        if outside := [d for d in given if not -bound <= d < bound]:
            raise InputError(f"A {rank}-d tensor has no dimension {outside[0]}. Use {-bound} to {bound - 1}.")
        dims = {d % bound for d in given}
        if len(dims) < len(given):
            raise InputError(f"The dimensions {given} name one twice. Give each once.")
        return tuple(sorted(dims)) if rank else ()
