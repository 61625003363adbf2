"""Clips gradients by the norm of the whole model's, of which a stage holds only some."""

import math
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grad, get_total_norm

from shardplan.errors import InputError


@dataclass(frozen=True, eq=False)
class Gradients:
    """Those of a parallelized model on this rank."""

    model: torch.nn.Module
    counted: frozenset[str]
    """The parameters of whose shard this rank holds the first copy."""
    mesh: DeviceMesh
    device: torch.device

    def held(self) -> Mapping[str, Any]:
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    @torch.no_grad()
    def norm(self, norm_type: float) -> Tensor:
        """On every rank. The ranks' norms are gathered and not reduced, since gloo's MAX drops NaN."""
        if not isinstance(norm_type, int | float) or not norm_type > 0:
            raise InputError(f"norm_type must be above 0, such as 2 or math.inf, not {norm_type!r}.")
        shards = [g._local_tensor for name, g in self.held().items() if name in self.counted]
        norms = [torch.zeros((), device=self.device)]
        for shard in filter(Tensor.numel, shards):
            wide = torch.promote_types(shard.dtype, torch.float32)
            norms.append(torch.linalg.vector_norm(shard, norm_type, dtype=wide).float())
        own = torch.linalg.vector_norm(torch.stack(norms), norm_type).view(1)
        everyone = own.new_empty(dist.get_world_size())
        dist.all_gather_single(everyone, own)
        total: Tensor = torch.linalg.vector_norm(everyone, norm_type)
        return total

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        if not isinstance(max_norm, int | float) or not max_norm >= 0:
            raise InputError(f"max_norm must be a number that is not negative, not {max_norm!r}.")
        total = self.norm(norm_type)
        if math.isfinite(max_norm) and (shards := [g._local_tensor for g in self.held().values()]):
            with torch.no_grad():
                torch._foreach_mul_(shards, (max_norm / (total + 1e-6)).clamp(max=1))
        return total


_STAGED: WeakSet[Gradients] = WeakSet()


def teach_torch(gradients: Gradients) -> None:
    """torch's `clip_grad_norm_` would take one stage's norm for the model's, and say nothing.

    The search may give a pipeline to a script that was written with none in mind. torch has no hook here, so the
    function from which it takes the norm is replaced, by one that differs only for a stage's gradients.
    """
    if not hasattr(clip_grad, "_get_total_norm"):
        warnings.warn(
            "This torch's clip_grad_norm_ sees one stage only. Use shardplan.clip_grad_norm_.", stacklevel=2
        )
    _STAGED.add(gradients)
    clip_grad._get_total_norm = _total_norm


def _are_own(parameters: Iterable[Tensor], model: torch.nn.Module) -> bool:
    return set(map(id, parameters)) <= set(map(id, model.parameters()))


def _total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    ids = set(map(id, given))
    for gradients in list(_STAGED) if dist.is_initialized() else ():
        held = set(map(id, gradients.held().values()))
        # A frozen stage has none, and must still take part. Only torch's own frame says whose none these are.
        if held == ids and (
            ids or _are_own(sys._getframe(1).f_locals.get("parameters", ()), gradients.model)
        ):
            total = gradients.norm(float(norm_type))
            if error_if_nonfinite and not total.isfinite():
                raise RuntimeError(f"The gradients' norm is {float(total)}, so they cannot be clipped.")
            mesh = gradients.mesh
            return DTensor.from_local(total, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if any(ids.intersection(map(id, gradients.held().values())) for gradients in _STAGED):
        raise InputError(
            "A model in stages is clipped as a whole and by itself. "
            "Pass all of model.parameters() on every rank, or call shardplan.clip_grad_norm_(model, max_norm)."
        )
    norm: Tensor = get_total_norm(given, norm_type, error_if_nonfinite, foreach)
    return norm
