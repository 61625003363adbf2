"""Before training starts: do all ranks hold the same plan, and is it a plan for this model?"""

import operator
import re
import zlib
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import is_peft, plain_lora
from shardplan.graph.analysis.structure import layer_of
from shardplan.graph.graph import Graph
from shardplan.graph.lora_settings import Lora
from shardplan.graph.passes.lora import lora_of, with_scale
from shardplan.runtime.comm.together import gathered


def agree(digest: str, model: torch.nn.Module) -> int:
    """Raises on every rank if any has another plan or model. Gives a seed that all share."""
    shapes = {
        name: list(tensor.shape) for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    notes = gathered(
        (digest, zlib.crc32(torch.get_rng_state().numpy().tobytes()), zlib.crc32(repr(shapes).encode()))
    )
    for rank, (other, _, tensors) in enumerate(notes):
        if tensors != notes[0][2]:
            raise InputError(f"The models of ranks 0 and {rank} differ in their parameters or buffers.")
        if other != notes[0][0]:
            raise InputError(
                f"The ranks hold different plans: rank 0 has {notes[0][0][:12]} and rank {rank} has {other[:12]}. "
                "Plan once, save the plan, and load that file on every rank."
            )
    return int(notes[0][1])


def bytes_of(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8).numpy().tobytes()


def agree_on_call(state: object, tensors: Mapping[str, torch.Tensor], data_index: int) -> None:
    """Ranks in different modes would run different collectives, and ones with different data would drop some."""
    sums = {}
    for name, tensor in tensors.items():
        split = isinstance(tensor, DTensor)
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        sums[name] = split, tuple(tensor.shape), zlib.crc32(bytes_of(local))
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


def another_model(model: torch.nn.Module, graph: Graph) -> str | None:
    """Why it is plainly not the plan's model. A head or an embedding may be resized, added or replaced."""
    start = f"The plan is for {graph.name}, not for this model:"
    if problem := _other_adapters(model, graph):
        return f"{start} {problem}."
    planned_type = (graph.origin.get("config") or {}).get("model_type")
    kind = getattr(type(getattr(model, "config", None)), "model_type", planned_type)
    if planned_type and kind != planned_type:
        return f"{start} it is a '{kind}', not a '{planned_type}'."
    ours = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    theirs = {node.name: node.shape for node in graph.sources("parameter")}
    missing, reshaped = (
        [n for n in theirs if n not in ours],
        [n for n in theirs if ours.get(n, theirs[n]) != theirs[n]],
    )
    layers = [{layer_of(name) for name in names} - {None} for names in (ours, theirs, reshaped)]
    stacks = {str(layer).rpartition(".")[0] for layer in layers[1]}
    if deeper := [layer for layer in layers[0] - layers[1] if str(layer).rpartition(".")[0] in stacks]:
        return f"{start} the plan has no layer '{min(map(str, deeper))}'."
    if missing and (layers[1] - layers[0] or 2 * len(missing) > len(theirs)):
        return f"{start} it has no parameter '{missing[0]}'."
    wider = [name for name in reshaped if sum(map(operator.ne, ours[name], theirs[name])) > 1]
    if wider or len(layers[2]) > 1 or 2 * len(missing + reshaped) > max(len(theirs), 4):
        name = (wider or reshaped or missing)[0]
        return f"{start} '{name}' has the shape {list(ours.get(name, ()))}, not {list(theirs[name])}."
    return None


def mismatch(model: torch.nn.Module, graph: Graph) -> str | None:
    """Why its tensors are not just the graph's."""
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
    names = {node.name for node in graph.sources("parameter")}
    others = names.symmetric_difference(name for name, _ in model.named_parameters())
    other_targets = any(re.search(r"\.(lora_A|modules_to_save)\.", name) for name in others)
    if found.r != planned.r or other_targets:
        return f"the plan has adapters with {str(planned)[:300]}, and the model with {str(found)[:300]}"
    return None


def with_models_scale(graph: Graph, model: torch.nn.Module) -> Graph:
    """A plan that names no alpha runs with the model's."""
    planned = lora_of(graph)
    if planned and planned.alpha is None and isinstance(found := plain_lora(model), Lora):
        return with_scale(graph, found.scale)
    return graph
