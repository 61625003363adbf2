"""Each rank's first shards: from files, from the model's initialisers, or from the tensors that rank 0 holds."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.compat.stored_weights import ignorable_keys
from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import base_model
from shardplan.runtime.comm.together import gathered, together
from shardplan.runtime.consensus import first_differing
from shardplan.runtime.dtensors import as_index
from shardplan.runtime.weights.expert_files import with_stacks
from shardplan.runtime.weights.initialisation import Initialiser
from shardplan.runtime.weights.tensor_names import is_adapter, persistent_state, stored_names
from shardplan.runtime.weights.weight_files import FLOATS, Stored, Weights, stored_tensors


@dataclass(frozen=True)
class Wanted:
    """This rank's part of one tensor."""

    tensor: Tensor
    ranges: Sequence[tuple[int, int]]
    dtype: torch.dtype
    held: bool = True
    """False for another stage's parameter."""

    def cut(self, whole: Tensor) -> Tensor:
        return whole[as_index(self.ranges)].to(self.dtype, copy=True, memory_format=torch.contiguous_format)


def first_shards(
    model: torch.nn.Module,
    wanted: Mapping[str, Wanted],
    device: torch.device,
    weights: Weights | None,
    fresh: Sequence[str],
    seed: int,
) -> tuple[dict[str, Tensor], dict[str, int | None]]:
    """Returns the shards, and the seed of those made here or None for those read. The model is left as it was."""
    with together():
        if fresh and weights is None:
            raise InputError("fresh names the tensors that weights does not give, so it needs weights.")
        stored = {} if weights is None else _sources(model, weights, fresh)
    sizes = {name: sources[0].file.stat().st_size for name, sources in stored.items()}
    by_rank = gathered((sizes, {name for name, want in wanted.items() if want.tensor.is_meta}))
    if odd := first_differing([theirs for theirs, _ in by_rank]):
        raise InputError(f"Ranks 0 and {odd} have different files for weights. Give every rank the same.")
    on_meta, shards = by_rank[0][1], {}
    made = [name for name in wanted if name not in stored and name in on_meta]
    initialiser = Initialiser(model, seed, device)
    with together():
        if own := [name for name in made if wanted[name].held]:
            with initialiser.hiding():
                for name in sorted(own, key=lambda name: wanted[name].tensor.numel()):  # refusals come early
                    shards[name] = wanted[name].cut(initialiser.whole(name, wanted[name].tensor))
        for name, sources in stored.items():
            if wanted[name].held:
                shards[name] = _read(sources, wanted[name], device)
    origins = {name: None if name in stored else seed for name in (*stored, *made)}
    for name, want in wanted.items():
        if name not in origins:
            tensor = want.tensor.detach()
            whole = torch.empty(tensor.shape, dtype=want.dtype, device=device)
            if not tensor.is_meta:
                whole.copy_(tensor)
            if whole.numel():
                dist.broadcast(whole.view(-1).view(torch.uint8), 0)
            if want.held:
                shards[name] = want.cut(whole)
    return shards, origins


def _read(sources: Sequence[Stored], want: Wanted, device: torch.device) -> Tensor:
    shard = sources[0].read(want.ranges, want.dtype, device)
    for other in sources[1:]:
        if not torch.equal(shard, other.read(want.ranges, want.dtype, device)):
            raise InputError(
                f"The model ties '{sources[0].key}' to '{other.key}', but in the checkpoint they differ. "
                "Build the model with its weights untied."
            )
    return shard


def _sources(model: torch.nn.Module, weights: Weights, fresh: Sequence[str]) -> dict[str, list[Stored]]:
    """Checks every tensor against the files' headers, before anything is read."""
    stored, state = with_stacks(model, stored_tensors(weights)), persistent_state(model)
    keys, left_out = stored_names(model, stored), set()
    for glob in [fresh] if isinstance(fresh, str) else fresh:
        if not (matched := [name for name in state if fnmatchcase(name, glob)]):
            raise InputError(
                f"The fresh pattern '{glob}' matches no tensor. Names look like '{list(state)[-1]}'."
            )
        left_out.update(matched)
    if not any(map(is_adapter, keys)):  # a base model's checkpoint, for new adapters
        left_out.update(filter(is_adapter, state))
    start = f"The weights in '{weights}' do not suit the model:"
    if missing := [name for name in state if name not in keys and name not in left_out]:
        raise InputError(
            f"{start} they lack {listed(missing)}. To initialise tensors instead, name them in fresh=[GLOB]."
        )
    sources = {name: [stored[key] for key in keys[name]] for name in keys if name not in left_out}
    pairs = [(state[name], each) for name, found in sources.items() for each in found]
    if wrong := [(tensor, each) for tensor, each in pairs if each.shape != tuple(tensor.shape)]:
        tensor, each = wrong[0]
        more = f", and {len(wrong) - 1} more differ" if len(wrong) > 1 else ""
        raise InputError(
            f"{start} '{each.key}' has the shape {list(each.shape)}, not {list(tensor.shape)}{more}."
        )
    for tensor, each in pairs:
        if tensor.is_floating_point() and each.dtype not in FLOATS:
            raise InputError(f"{start} '{each.key}' is {each.dtype}, and quantized weights cannot be read.")
    _warn_of_unused(model, stored.keys() - {key for found in keys.values() for key in found}, stored)
    return sources


def _warn_of_unused(model: torch.nn.Module, unused: Collection[str], stored: Collection[str]) -> None:
    expected = [pattern for module in base_model(model).modules() for pattern in ignorable_keys(module)]
    expected += ["inv_freq$", "position_ids$"]
    odd = sorted(key for key in unused if not any(re.search(pattern, key) for pattern in expected))
    if odd and dist.get_rank() == 0:
        message = f"The model has no place for {listed(odd)}, of {len(stored)} stored tensors."
        warnings.warn(message, stacklevel=2)


def listed(names: Sequence[str]) -> str:
    first = ", ".join(f"'{name}'" for name in names[:3])
    return f"{first} and {len(names) - 3} more" if len(names) > 3 else first
