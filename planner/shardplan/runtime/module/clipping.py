"""Clips gradients by the norm of the whole model's, of which a stage holds only some."""

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardplan.compat.distributed import local_shard
from shardplan.compat.optimizers import parameters_being_clipped, wrap_total_norm, wrap_unscale
from shardplan.compat.tensors import multiply_all
from shardplan.errors import InputError
from shardplan.runtime.dtensors import replicated
from shardplan.runtime.parameters.shards import Shards

_STAGED: WeakSet[Shards] = WeakSet()


def _gradients(shards: Shards) -> dict[str, Tensor]:
    return {name: p.grad for name, p in shards.model.named_parameters() if p.grad is not None}


@torch.no_grad()
def _norm(shards: Shards, norm_type: float) -> Tensor:
    """A collective. The ranks' norms are gathered and not reduced, since gloo's MAX drops NaN."""
    if not isinstance(norm_type, int | float) or not norm_type > 0:
        raise InputError(f"norm_type must be above 0, such as 2 or math.inf, not {norm_type!r}.")
    counted = [local_shard(g) for name, g in _gradients(shards).items() if name in shards.first_copies]
    counted = [shard.coalesce().values() if shard.is_sparse else shard for shard in counted]
    norms = [torch.zeros((), device=shards.device)]
    for shard in filter(Tensor.numel, counted):
        wide = torch.promote_types(shard.dtype, torch.float32)
        norms.append(torch.linalg.vector_norm(shard, norm_type, dtype=wide).float())
    own = torch.linalg.vector_norm(torch.stack(norms), norm_type).view(1)
    everyone = own.new_empty(dist.get_world_size())
    dist.all_gather_single(everyone, own)
    total: Tensor = torch.linalg.vector_norm(everyone, norm_type)
    return total


@torch.no_grad()
def clip(shards: Shards, max_norm: float, norm_type: float) -> Tensor:
    if not isinstance(max_norm, int | float) or not max_norm >= 0:
        raise InputError(f"max_norm must be a number that is not negative, not {max_norm!r}.")
    total = _norm(shards, norm_type)
    if math.isfinite(max_norm) and (own := list(map(local_shard, _gradients(shards).values()))):
        multiply_all(own, (max_norm / (total + 1e-6)).clamp(max=1))
    return total


def span_stages(shards: Shards) -> None:
    """Makes torch's clipping and GradScaler look at all of this model's stages. Other models are left alone.

    They would take one stage's norm, or its lack of infinities, for the model's, and say nothing. The search may give
    a pipeline to a script that was written with none in mind.
    """
    _STAGED.add(shards)
    wrap_total_norm(_total_norm)
    wrap_unscale(_infinities)


def _ids(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(id, tensors))


def _infinities(optimizer: Optimizer, found: dict[Any, Tensor]) -> dict[Any, Tensor]:
    given = _ids(parameter for group in optimizer.param_groups for parameter in group["params"])
    for shards in list(_STAGED) if dist.is_initialized() else ():
        if not given or given & _ids(shards.parameters.values()):
            anywhere = torch.zeros((), device=shards.device)
            anywhere += sum(flag.to(shards.device).sum() for flag in found.values())
            dist.all_reduce(anywhere)
            return {shards.device: anywhere.clamp(max=1)}
    return found


def _total_norm(
    torchs_norm: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    ids, partly_listed = _ids(given), [shards for shards in _STAGED if not shards.shows_all]
    for shards in partly_listed if dist.is_initialized() else ():
        # A frozen stage has no gradients, and must still take part. Then the caller's parameters identify the model.
        is_whole = ids == _ids(_gradients(shards).values())
        if is_whole and (ids or _ids(parameters_being_clipped()) <= _ids(shards.parameters.values())):
            total = _norm(shards, float(norm_type))
            if error_if_nonfinite and not total.isfinite():
                raise RuntimeError(f"The gradients' norm is {float(total)}, so they cannot be clipped.")
            return replicated(total, shards.mesh)
    if any(ids & _ids(_gradients(shards).values()) for shards in partly_listed):
        raise InputError(
            "A model in stages is clipped as a whole and by itself. "
            "Pass all of model.parameters() on every rank, or call shardplan.clip_grad_norm_(model, max_norm)."
        )
    return torchs_norm(given, norm_type, error_if_nonfinite, foreach)
