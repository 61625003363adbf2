"""The model that a plan is for, built again: from the user's function, or from the graph's config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments, split_inputs
from shardplan.frontend.huggingface.adapters import wrapped
from shardplan.frontend.models import FILE_AND_FUNCTION
from shardplan.frontend.user_code import build_function
from shardplan.graph.graph import Graph
from shardplan.graph.passes.lora import lora_of
from shardplan.runtime.module.agreement import mismatch
from shardplan.validation.stand_ins import is_trained

CONFIG = "config"
Filling = Callable[[Mapping[str, Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]
"""From the graph's inputs to the model's arguments."""


def built(source: str, graph: Graph) -> tuple[torch.nn.Module, Filling]:
    """`source` is CONFIG or `file.py:function`. The model is in the graph's modes, with its frozen parameters."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, filling = _from_config(graph) if source == CONFIG else _from_function(source)
    if problem := mismatch(model, graph):
        raise InputError(problem)
    evaluating = set(graph.origin.get("evaluating", ()))
    for path, module in model.named_modules():
        module.training = path not in evaluating
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_trained(graph.by_name[name]))
    is_half = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    return model.float() if is_half else model, filling


def _from_function(source: str) -> tuple[torch.nn.Module, Filling]:
    if not (match := FILE_AND_FUNCTION.fullmatch(source)):
        raise InputError(f"The model to compare with is given as file.py:function, not '{source}'.")
    model, inputs = build_function(Path(match[1]), match[2])
    arguments = Arguments.bind(model.forward, *split_inputs(inputs))
    return model, lambda tensors: arguments.filled(
        {n: t for n, t in tensors.items() if n in arguments.leaves}
    )


def _from_config(graph: Graph) -> tuple[torch.nn.Module, Filling]:
    from shardplan.frontend.huggingface.building import build_model  # slow to import, and often not needed

    config = graph.origin["config"]
    model = build_model(config | {"use_cache": False}, torch.float32)
    if [type(model).__name__] != config.get("architectures"):
        raise InputError(f"The config does not build a {config.get('architectures')}.")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model = wrapped(model, lora) if (lora := lora_of(graph)) else model
    with torch.no_grad():
        for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        for buffer in model.buffers():  # so would a router's bias of zero
            if buffer.is_floating_point() and not buffer.any():
                buffer.uniform_(0, 0.02)
    return model, lambda tensors: ((), {name: t for name, t in tensors.items() if ":" not in name})
