"""Clips gradients by the norm of the whole model's, of which a stage holds only some."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from shardplan.errors import InputError
from shardplan.runtime.parameters.dtensors import replicated
from shardplan.runtime.parameters.staged_tensors import is_staged


@dataclass(frozen=True, eq=False)
class Gradients:
    """Those of a parallelized model on this rank."""

    model: torch.nn.Module
    counted: frozenset[str]
    """The parameters of whose shard this rank holds the first copy."""
    mesh: DeviceMesh
    device: torch.device
    parameters: tuple[Tensor, ...]
    """Of all stages."""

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
# Every name for get_total_norm, also one imported long ago, is a wrapper that calls what this cell holds.
(_NORM,) = get_total_norm.__closure__  # type: ignore[misc]
_torchs_norm, _torchs_unscale = _NORM.cell_contents, GradScaler._unscale_grads_


def teach_torch(gradients: Gradients) -> None:
    """torch would take one stage's norm, or its lack of infinities, for the model's, and say nothing.

    The search may give a pipeline to a script that was written with none in mind. torch has no hook here, so two of its
    functions are replaced, by ones that differ only for a stage's gradients.
    """
    _STAGED.add(gradients)
    _NORM.cell_contents = _total_norm
    GradScaler._unscale_grads_ = _unscale  # type: ignore[method-assign, assignment]


def _unscale(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    found = _torchs_unscale(scaler, optimizer, *args, **kwargs)
    given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for gradients in list(_STAGED) if dist.is_initialized() else ():
        if not given or not set(map(id, given)).isdisjoint(map(id, gradients.parameters)):
            anywhere = torch.zeros((), device=gradients.device)
            anywhere += sum(flag.to(gradients.device).sum() for flag in found.values())
            dist.all_reduce(anywhere)
            return {gradients.device: anywhere.clamp(max=1)}
    return found


def _are_own(parameters: Iterable[Tensor], gradients: Gradients) -> bool:
    return set(map(id, parameters)) <= set(map(id, gradients.parameters))


def _total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    ids = set(map(id, given))
    partial = [each for each in _STAGED if not any(map(is_staged, each.parameters[:1]))]
    for gradients in partial if dist.is_initialized() else ():
        held = set(map(id, gradients.held().values()))
        # A frozen stage has none, and must still take part. Only torch's own frame says whose none these are.
        if held == ids and (ids or _are_own(sys._getframe(2).f_locals.get("parameters", ()), gradients)):
            total = gradients.norm(float(norm_type))
            if error_if_nonfinite and not total.isfinite():
                raise RuntimeError(f"The gradients' norm is {float(total)}, so they cannot be clipped.")
            return replicated(total, gradients.mesh)
    if any(ids.intersection(map(id, gradients.held().values())) for gradients in partial):
        raise InputError(
            "A model in stages is clipped as a whole and by itself. "
            "Pass all of model.parameters() on every rank, or call shardplan.clip_grad_norm_(model, max_norm)."
        )
    norm: Tensor = _torchs_norm(given, norm_type, error_if_nonfinite, foreach)
    return norm
