"""Before training starts: do all ranks hold the same plan, and is it a plan for this model?"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.graph.graph import Graph

# Settings that do not change what a training step computes.
_COSMETIC = re.compile(
    r"^_|(bos|eos|sep|forced_\w+)_token_id|version|dtype|use_cache|architectures|label2id|id2label|task_specific"
    r"|^summary_|initializer|return_dict|implementation|problem_type|suppress_tokens|^max_length"
)


def agree(digest: str, problem: str | None) -> int:
    """Raises on every rank if any has a problem or another plan. Gives a seed that all share."""
    notes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(notes, (digest, problem, zlib.crc32(torch.get_rng_state().numpy().tobytes())))
    for rank, (other, their_problem, _) in enumerate(notes):
        if other != notes[0][0]:
            raise InputError(
                f"The ranks hold different plans: rank 0 has {notes[0][0][:12]} and rank {rank} has {other[:12]}. "
                "Plan once, save the plan, and load that file on every rank."
            )
        if their_problem and not problem:
            raise InputError(f"On rank {rank}: {their_problem}")
    if problem:
        raise InputError(problem)
    return int(notes[0][2])


def agree_on_call(state: object, tensors: Mapping[str, torch.Tensor], data_index: int) -> None:
    """Ranks in different modes would run different collectives, and ones with different data would drop some."""
    sums = {}
    for name, tensor in tensors.items():
        split = isinstance(tensor, DTensor)
        local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().cpu().contiguous()
        sums[name] = (
            split,
            tuple(tensor.shape),
            zlib.crc32(local.reshape(-1).view(torch.uint8).numpy().tobytes()),
        )
    notes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(notes, (state, sums, data_index))
    first_with = {index: rank for rank, (_, _, index) in reversed(list(enumerate(notes)))}
    for rank, (their_state, their_sums, index) in enumerate(notes):
        if their_state != notes[0][0]:
            raise InputError(
                f"Ranks 0 and {rank} differ in which parameters are frozen or which modules are in eval mode."
            )
        for name, (split, *_) in their_sums.items():
            other = first_with[index] if split else 0
            if their_sums[name] != notes[other][1].get(name):
                raise InputError(
                    f"'{name}' differs between ranks {other} and {rank}. Give every rank the whole batch, or load "
                    "each rank's part by plan.data_shard(rank) and pass it through model.shard_inputs."
                )


def mismatch(model: torch.nn.Module, graph: Graph) -> str | None:
    start = f"The plan is for {graph.name}, not for this model:"
    parameters = dict(model.named_parameters())
    for op, tensors in (("parameter", parameters), ("buffer", dict(model.named_buffers()))):
        for node in graph.sources(op):
            if node.name not in tensors:
                return f"{start} it has no {op} '{node.name}'."
            if tuple(tensors[node.name].shape) != node.shape:
                return f"{start} '{node.name}' has the shape {list(tensors[node.name].shape)}, not {list(node.shape)}."
            if tensors[node.name].is_meta:
                return f"The {op} '{node.name}' is on the meta device. Give the model its weights first."
    if extra := next((name for name in parameters if name not in graph.by_name), None):
        return f"{start} the plan has no parameter '{extra}'."
    if "config" in graph.origin and hasattr(getattr(model, "config", None), "to_dict"):
        return _other_config(model.config, graph.origin["config"], start)
    return None


def _other_config(config: Any, planned: Mapping[str, Any], start: str) -> str | None:
    """Equal shapes do not make equal models: dropout, windows and rotary settings are part of the graph."""
    if planned.get("model_type") != config.model_type:
        return f"{start} it is a '{config.model_type}', not a '{planned.get('model_type')}'."
    ours, theirs = _plain(config.to_dict()), _plain(type(config)(**_plain(planned)).to_dict())
    for key in sorted(ours.keys() & theirs.keys()):
        if ours[key] != theirs[key] and not _COSMETIC.search(key) and not key.endswith("_config"):
            return f"{start} its config has {key} = {ours[key]}, not {theirs[key]}. Plan from this model's own config."
    return None


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return plain
