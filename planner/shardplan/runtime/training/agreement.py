"""Before training starts: do all ranks hold the same plan, and is it a plan for this model?"""

import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.frontend.adapters import is_peft, plain_lora
from shardplan.graph.graph import Graph
from shardplan.graph.lora import lora_of, with_scale
from shardplan.graph.lora_settings import Lora
from shardplan.runtime.training.together import gathered

# Settings that do not change what a training step computes.
_COSMETIC = re.compile(
    r"^_|(bos|eos|sep|forced_\w+)_token_id|version|dtype|use_cache|architectures|label2id|id2label|task_specific"
    r"|^summary_|initializer|return_dict|implementation|problem_type|suppress_tokens|^max_length"
)


def agree(digest: str) -> int:
    """Raises on every rank if any has another plan. Gives a seed that all share."""
    notes = gathered((digest, zlib.crc32(torch.get_rng_state().numpy().tobytes())))
    for rank, (other, _) in enumerate(notes):
        if other != notes[0][0]:
            raise InputError(
                f"The ranks hold different plans: rank 0 has {notes[0][0][:12]} and rank {rank} has {other[:12]}. "
                "Plan once, save the plan, and load that file on every rank."
            )
    return int(notes[0][1])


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
    notes = gathered((state, sums, data_index))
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


def frozen_in_any_stage(
    names: Sequence[str], held: Mapping[str, torch.Tensor], device: torch.device
) -> tuple[str, ...]:
    """On every call, since what one stage freezes changes which gradients the others send."""
    marks = [[name in held and held[name].requires_grad == on for name in names] for on in (False, True)]
    found = torch.tensor(marks, dtype=torch.uint8, device=device)
    dist.all_reduce(found, dist.ReduceOp.MAX)
    frozen, trained = (
        [name for name, mark in zip(names, row, strict=True) if mark] for row in found.tolist()
    )
    if both := set(frozen).intersection(trained):
        raise InputError(
            f"'{min(both)}' is frozen on some ranks and not on others. Freeze it on all that hold it."
        )
    return tuple(frozen)


def mismatch(model: torch.nn.Module, graph: Graph) -> str | None:
    start = f"The plan is for {graph.name}, not for this model:"
    parameters = dict(model.named_parameters())
    if problem := _other_adapters(model, graph):
        return f"{start} {problem}."
    for op, tensors in (("parameter", parameters), ("buffer", dict(model.named_buffers()))):
        for node in graph.sources(op):
            if node.name not in tensors:
                return f"{start} it has no {op} '{node.name}'."
            if tuple(tensors[node.name].shape) != node.shape:
                return f"{start} '{node.name}' has the shape {list(tensors[node.name].shape)}, not {list(node.shape)}."
    if extra := next((name for name in parameters if name not in graph.by_name), None):
        return f"{start} the plan has no parameter '{extra}'."
    if "config" in graph.origin and hasattr(getattr(model, "config", None), "to_dict"):
        return _other_config(model.config, graph.origin["config"], start)
    return None


def _other_adapters(model: torch.nn.Module, graph: Graph) -> str | None:
    planned = lora_of(graph)
    if not is_peft(model):
        unwrapped = planned and not any(name in graph.by_name for name, _ in model.named_parameters())
        return (
            f"the plan has LoRA adapters ({planned}), so wrap it with peft's get_peft_model"
            if unwrapped
            else None
        )
    if planned is None:
        adapted = any(name in graph.by_name for name, _ in model.named_parameters())
        return None if adapted else "it has adapters, so plan with --lora or capture it as it is"
    if not isinstance(found := plain_lora(model), Lora):
        return f"{found}, which --lora cannot say. Capture it as it is"
    other_scale = planned.alpha is not None and not math.isclose(found.scale, planned.scale)
    names = {node.name for node in graph.sources("parameter")}
    others = names.symmetric_difference(name for name, _ in model.named_parameters())
    other_targets = any(re.search(r"\.(lora_A|modules_to_save)\.", name) for name in others)
    if (found.r, found.dropout) != (planned.r, planned.dropout) or other_scale or other_targets:
        return f"the plan has adapters with {str(planned)[:300]}, and the model with {str(found)[:300]}"
    return None


def with_models_scale(graph: Graph, model: torch.nn.Module) -> Graph:
    """A plan that names no alpha runs with the model's."""
    planned = lora_of(graph)
    if planned and planned.alpha is None and isinstance(found := plain_lora(model), Lora):
        return with_scale(graph, found.scale)
    return graph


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
