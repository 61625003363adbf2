"""`save_weights`: whole tensors as safetensors, in a folder that plain transformers or peft loads."""

import copy
import json
import math
import secrets
import shutil
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import is_peft
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.inputs.units import parse_bytes
from shardplan.resharding import shard_ranges
from shardplan.runtime.checkpoint.checkpoints import Place, file_errors, place
from shardplan.runtime.checkpoint.save_folders import enclosing_save, flush
from shardplan.runtime.comm.together import together
from shardplan.runtime.dtensors import as_index
from shardplan.runtime.module.parallelized import Runner, runner_of
from shardplan.runtime.weights.filling import listed
from shardplan.runtime.weights.tensor_names import is_adapter, persistent_state
from shardplan.runtime.weights.weight_files import INDEX, SINGLE


def save_weights(
    folder: Place, model: torch.nn.Module, *, dtype: torch.dtype | None = None, file_size: int | str = "5 GB"
) -> Path:
    """On every rank: rank 0 writes a new folder with the weights and the config, or a peft model's adapter.

    It holds one file's tensors at a time. `dtype` is for the parameters, and by default that of the master weights.
    """
    target, runner = place(folder, "save_weights"), runner_of(model, "save_weights")
    first, failure = dist.get_rank() == 0, f"Cannot write {target}"
    draft = target.resolve().with_name(f"{target.resolve().name}.{secrets.token_hex(4)}.unfinished")
    with together(), file_errors(failure):
        limit = parse_bytes(file_size, "the file size")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InputError(f"dtype must be a floating-point type, such as torch.bfloat16, not {dtype!r}.")
        if first:
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise InputError(f"{target} is there already. Give a new or an empty folder.")
            if outer := enclosing_save(target):
                raise InputError(
                    f"{failure}: it would be deleted with the save {outer}. Give a folder outside it."
                )
            draft.mkdir(parents=True)
    try:
        changed = runner.origins.changed() if is_peft(model) else set()
        with runner.shards.absent.listed():
            _write(runner, draft, dtype, limit, changed, failure)
        with together(), file_errors(failure):
            if first:
                for file in (*draft.iterdir(), draft):
                    flush(file)
                draft.rename(target.resolve())
    finally:
        if first:
            shutil.rmtree(draft, ignore_errors=True)
    return target


def _write(
    runner: Runner, draft: Path, dtype: torch.dtype | None, limit: int, changed: set[str], failure: str
) -> None:
    model: Any = runner.model
    state, first, adapted = persistent_state(model), dist.get_rank() == 0, is_peft(model)
    if adapted:
        state = {n: t for n, t in state.items() if n in changed or is_adapter(n) or ".modules_to_save." in n}
    dtypes = {
        n: dtype if dtype and n in runner.shards.layouts and t.is_floating_point() else t.dtype
        for n, t in state.items()
    }
    sizes = {name: tensor.numel() * dtypes[name].itemsize for name, tensor in state.items()}
    parts = [list(state)] if adapted else _parts(sizes, limit)
    files: dict[str, str] = {}
    for number, names in enumerate(parts, 1):
        tensors = {name: _whole(runner, name, state[name].detach(), dtypes[name]) for name in names}
        file = SINGLE if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        with together(), file_errors(failure):
            if first and adapted:
                _check_adapter(model, tensors, changed)
                model.save_pretrained(str(draft), state_dict=tensors, save_embedding_layers=False)
            elif first:
                tensors = _as_published(model, tensors)
                save_file(tensors, draft / file, metadata={"format": "pt"})
                files |= dict.fromkeys(tensors, file)
        del tensors
    with together(), file_errors(failure):
        if first and len(parts) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
            (draft / INDEX).write_text(json.dumps(index, indent=2))
        if first and model in hugging_face_parts(model):
            config = copy.deepcopy(model.config)
            # transformers loads all weights in one type, so it is the widest: trained weights lose nothing.
            floats = (dtypes[name] for name in runner.shards.layouts if dtypes[name].is_floating_point)
            config.dtype = max(floats, key=lambda kind: kind.itemsize)
            config.architectures = [type(model).__name__]
            config.save_pretrained(draft)
            if getattr(model, "generation_config", None) is not None:
                model.generation_config.to_json_file(draft / "generation_config.json")


def _check_adapter(model: Any, tensors: dict[str, Tensor], changed: Collection[str]) -> None:
    """Raises if peft would drop a changed tensor. It renames those that it keeps, so they are known by identity."""
    from peft import get_peft_model_state_dict

    stored = partial(get_peft_model_state_dict, model, save_embedding_layers=False)
    kept = [tensor for adapter in model.peft_config for tensor in stored(dict(tensors), adapter).values()]
    ids = set(map(id, kept))
    if lost := [n for n, t in tensors.items() if n in changed and not is_adapter(n) and id(t) not in ids]:
        raise InputError(
            f"The adapter's file would lack {listed(lost)}, which this run trains or has changed. "
            "Name their modules in peft's modules_to_save, or keep the whole model with shardplan.save."
        )


def _parts(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    parts, held = [list[str]()], 0
    for name, size in sizes.items():
        if parts[-1] and held + size > limit:
            parts, held = [*parts, []], 0
        parts[-1].append(name)
        held += size
    return parts


def _whole(runner: Runner, name: str, tensor: Any, dtype: torch.dtype) -> Tensor:
    """Returns the tensor on rank 0's host, and an empty one elsewhere. No device ever holds all of it."""
    rank, groups = dist.get_rank(), runner.groups
    whole = torch.empty(tensor.shape if rank == 0 else (0,), dtype=dtype, device="cpu")
    if name not in runner.shards.layouts:
        return whole.copy_(tensor) if rank == 0 else whole
    layout, stage, mesh = runner.shards.layouts[name], runner.shards.holders[name][0], groups.mesh_shape
    holders = {
        shard_ranges(tensor.shape, layout, mesh, other): groups.world_rank(stage, other)
        for other in reversed(range(math.prod(mesh)))
    }
    for ranges, holder in holders.items():
        if any(start >= end for start, end in ranges) or rank not in (0, holder):
            continue
        if rank == holder:
            shard = tensor.to_local().to(dtype).contiguous()
        else:
            shard = torch.empty([end - start for start, end in ranges], dtype=dtype, device=runner.device)
        if holder:
            # Batched, it uses the world's communicator. For a plain send, NCCL opens one for each pair of ranks.
            raw = shard.view(-1).view(torch.uint8)
            message = dist.P2POp(dist.isend, raw, 0) if rank else dist.P2POp(dist.irecv, raw, holder)
            for work in dist.batch_isend_irecv([message]):
                work.wait()
        if rank == 0:
            whole[as_index(ranges)] = shard
    return whole


def _as_published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under the names that `save_pretrained` gives them, which other programs expect."""
    if model not in hugging_face_parts(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}
