"""Checks that all ranks hold the same plan, model and batch, and that the plan is for this model."""

import operator
import re
import zlib
from collections.abc import Mapping
from itertools import compress

import torch
from torch.distributed.tensor import DTensor

from shardplan.compat.distributed import local_shard
from shardplan.errors import InputError
from shardplan.frontend.huggingface.adapters import is_peft, plain_lora
from shardplan.graph.analysis.structure import layer_of
from shardplan.graph.graph import Graph
from shardplan.graph.lora_settings import Lora
from shardplan.graph.passes.lora import lora_of, with_scale
from shardplan.graph.prediction_layers import model_sources
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.consensus import first_differing, on_any_rank
from shardplan.runtime.weights.tensor_names import named_tensors


def agree(digest: str, model: torch.nn.Module) -> int:
    """Raises on every rank if any has another plan or model. Returns a seed from rank 0's generator."""
    shapes = repr({name: list(tensor.shape) for name, tensor in named_tensors(model)})
    own = digest, zlib.crc32(shapes.encode()), zlib.crc32(torch.get_rng_state().numpy().tobytes())
    plans, models, seeds = zip(*gathered(own), strict=True)
    if rank := first_differing(models):
        raise InputError(f"The models of ranks 0 and {rank} differ in their parameters or buffers.")
    if rank := first_differing(plans):
        raise InputError(
            f"The ranks hold different plans: rank 0 has {plans[0][:12]} and rank {rank} has {plans[rank][:12]}. "
            "Plan once, save the plan, and load that file on every rank."
        )
    return int(seeds[0])


def bytes_of(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8).numpy().tobytes()


def agree_on_call(modes: object, tensors: Mapping[str, torch.Tensor], data_index: int) -> None:
    """Raises if ranks differ in their modes, and so in their collectives, or in data that they should share."""
    own = {
        name: (isinstance(tensor, DTensor), tuple(tensor.shape), zlib.crc32(bytes_of(local_shard(tensor))))
        for name, tensor in tensors.items()
    }
    all_modes, sums, indices = zip(*gathered((modes, own, data_index)), strict=True)
    if rank := first_differing(all_modes):
        raise InputError(
            f"Ranks 0 and {rank} differ in which parameters are frozen or which modules are in eval mode, "
            "or only one is under no_grad."
        )
    for rank, theirs in enumerate(sums):
        for name, (is_split, *_) in theirs.items():
            other = indices.index(indices[rank]) if is_split else 0
            if theirs[name] != sums[other].get(name):
                raise InputError(
                    f"'{name}' differs between ranks {other} and {rank}. Give every rank the whole batch, or load "
                    "each rank's part by plan.data_shard(rank) and pass it through model.shard_inputs."
                )


def frozen_in_any_stage(names: list[str], held: Mapping[str, torch.Tensor], device: torch.device) -> set[str]:
    """A collective for every call, since what one stage freezes changes which gradients the others send."""
    marks = [[name in held and held[name].requires_grad == on for name in names] for on in (False, True)]
    frozen, trained = (set(compress(names, row)) for row in on_any_rank(marks, device))
    if both := frozen & trained:
        raise InputError(
            f"'{min(both)}' is frozen on some ranks and not on others. Freeze it on all that hold it."
        )
    return frozen


def mismatch(model: torch.nn.Module, graph: Graph, *, exact: bool = True) -> str | None:
    """Says why the graph is not the model's. Unless `exact`, a head or an embedding may differ."""
    problem = _other_adapters(model, graph) or (_other_tensors if exact else _other_model)(model, graph)
    return problem and f"The plan is for {graph.name}, not for this model: {problem}."


def _other_model(model: torch.nn.Module, graph: Graph) -> str | None:
    planned_type = (graph.origin.get("config") or {}).get("model_type")
    kind = getattr(type(getattr(model, "config", None)), "model_type", planned_type)
    if planned_type and kind != planned_type:
        return f"it is a '{kind}', not a '{planned_type}'"
    ours = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    theirs = {node.name: node.shape for node in model_sources(graph, "parameter")}
    missing = [name for name in theirs if name not in ours]
    reshaped = [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]
    layers = [{layer_of(name) for name in names} - {None} for names in (ours, theirs, reshaped)]
    stacks = {str(layer).rpartition(".")[0] for layer in layers[1]}
    if deeper := [layer for layer in layers[0] - layers[1] if str(layer).rpartition(".")[0] in stacks]:
        return f"the plan has no layer '{min(map(str, deeper))}'"
    if missing and (layers[1] - layers[0] or 2 * len(missing) > len(theirs)):
        return f"it has no parameter '{missing[0]}'"
    wider = [name for name in reshaped if sum(map(operator.ne, ours[name], theirs[name])) > 1]
    if wider or len(layers[2]) > 1 or 2 * len(missing + reshaped) > max(len(theirs), 4):
        name = (wider or reshaped or missing)[0]
        return f"'{name}' has the shape {list(ours.get(name, ()))}, not {list(theirs[name])}"
    return None


def _other_tensors(model: torch.nn.Module, graph: Graph) -> str | None:
    parameters = dict(model.named_parameters())
    for op, tensors in (("parameter", parameters), ("buffer", dict(model.named_buffers()))):
        for node in model_sources(graph, op):
            if node.name not in tensors:
                return f"it has no {op} '{node.name}'"
            if tuple(tensors[node.name].shape) != node.shape:
                return f"'{node.name}' has the shape {list(tensors[node.name].shape)}, not {list(node.shape)}"
    if extra := next((name for name in parameters if name not in graph.by_name), None):
        return f"the plan has no parameter '{extra}'"
    return None


def _other_adapters(model: torch.nn.Module, graph: Graph) -> str | None:
    planned, is_known = lora_of(graph), any(name in graph.by_name for name, _ in model.named_parameters())
    if not is_peft(model):
        if planned and not is_known:
            return f"the plan has LoRA adapters ({planned}), so wrap it with peft's get_peft_model"
        return None
    if planned is None:
        return None if is_known else "it has adapters, so plan with --lora or capture it as it is"
    if not isinstance(found := plain_lora(model), Lora):
        return f"{found}, which --lora cannot say. Capture it as it is"
    names = {node.name for node in graph.sources("parameter")}
    others = names.symmetric_difference(name for name, _ in model.named_parameters())
    other_targets = any(re.search(r"\.(lora_A|modules_to_save)\.", name) for name in others)
    if found.r != planned.r or other_targets:
        return f"the plan has adapters with {str(planned)[:300]}, and the model with {str(found)[:300]}"
    return None


def with_models_scale(graph: Graph, model: torch.nn.Module) -> Graph:
    """Returns the graph with the model's LoRA scale, if the plan names no alpha."""
    planned = lora_of(graph)
    if planned and planned.alpha is None and isinstance(found := plain_lora(model), Lora):
        return with_scale(graph, found.scale)
    return graph
