"""Captures one training step of the diffusion transformer that a diffusers config describes."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.compat import pytree
from shardplan.errors import InputError, ShardplanError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.diffusion.denoiser_config import constructor_arguments, denoiser_class
from shardplan.frontend.diffusion.denoiser_inputs import (
    WITHOUT_BATCH,
    Prompting,
    denoiser_inputs,
    usual_prompting,
)
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.recording.discovery import capture_any
from shardplan.frontend.refusal import NoGraphError
from shardplan.frontend.silence import quiet
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.analysis.denoising import PROMPTING
from shardplan.graph.graph import Graph
from shardplan.inputs.shapes import format_shape
from shardplan.sharding.sample import USUAL_SAMPLE, Sample

EXAMPLE_BATCH = 2
MOST_UNREACHED = 0.02
"""The share of the parameters that the example inputs may leave unused without a warning."""
_NEEDS_DEVICE = re.compile("meta|unsupported scalarType", re.IGNORECASE)
"""How torch says that the meta device has no values, or no autocast. Neither is a fault of the inputs."""


def capture_denoiser(
    settings: Mapping[str, Any], name: str, seq: int | None, sample: Sample = USUAL_SAMPLE
) -> Graph:
    """`seq` is the text's length. The weights are bfloat16, and the loss is a mean squared error in float32."""
    with torch.device("meta"):
        model, warnings = build_denoiser(settings, torch.bfloat16)
    prompting = _working(
        model, replace(usual_prompting(model, sample.latent_size, seq), padded=sample.padded)
    )
    inputs = add_loss(model, prompting)
    opened = {path: {} if path in WITHOUT_BATCH else {0: "batch"} for path in inputs}
    arguments = replace(Arguments.bind(model.forward, (), inputs), opened=opened)
    try:
        graph = capture_module(model, arguments, name, skip_repeats=True)
    except NoGraphError:
        graph = capture_any(model, inputs, name)
    if prompting.text_length and not seq:
        warnings.append(f"The text was taken to have {prompting.text_length} tokens; --seq sets that.")
    unreached = [node for node in graph.sources("parameter") if not graph.users[node.name]]
    if (
        share := sum(math.prod(map(int, node.shape)) for node in unreached) / graph.parameter_count
    ) > MOST_UNREACHED:
        warnings.append(
            f"The example inputs do not reach {share:.0%} of the parameters, such as '{unreached[0].name}'. "
            "If yours do, give the model and its inputs as file.py:function."
        )
    origin = {
        "config": {**settings, "dtype": "bfloat16"},
        "sample": {"latent_size": list(prompting.latent_size)},
        PROMPTING: asdict(prompting) | {"latent_size": list(prompting.latent_size)},
    }
    return replace(graph, origin={**graph.origin, **origin}, warnings=(*graph.warnings, *warnings))


def build_denoiser(settings: Mapping[str, Any], dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Returns the model and the config's warnings. Buffers keep their own types, as they do under FSDP."""
    kind = denoiser_class(settings["_class_name"])
    arguments, warnings = constructor_arguments(kind, settings)
    try:
        with quiet():
            model = kind(**arguments).train()
    except (ShardplanError, MemoryError):
        raise
    except Exception as error:  # diffusers raises whatever a bad number leads to
        cause = describe_failure(error)
        raise InputError(f"diffusers cannot build {kind.__name__} from this config: {cause}") from error
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype if parameter.is_floating_point() else parameter.dtype)
    return model, warnings


def add_loss(model: Any, prompting: Prompting) -> dict[str, Tensor]:
    """Makes the model take only tensors, and return a loss. Its parameters keep their names. Returns example inputs."""
    own, dtype = type(model), next(model.parameters()).dtype
    example = Arguments.bind(model.forward, (), denoiser_inputs(model, prompting, EXAMPLE_BATCH, dtype))

    def forward(self: nn.Module, /, **tensors: Tensor) -> Tensor:
        prediction = pytree.tree_leaves(own.forward(self, **example.filled(tensors)[1]))[0].float()
        return nn.functional.mse_loss(prediction, torch.zeros_like(prediction))

    model.__class__ = type(own.__name__, (own,), {"__module__": own.__module__, "forward": forward})
    return example.tensors


class _RanError(Exception):
    """Stops a trial run once a block has taken the inputs."""


def _working(model: Any, prompting: Prompting) -> Prompting:
    """Finds the order of a video's dimensions, and refuses at once inputs that the first block cannot take."""

    def stop(module: nn.Module, args: Any, result: Any) -> None:
        raise _RanError

    failures = []
    with ExitStack() as stack, quiet():
        for child in model.children():
            if isinstance(child, nn.ModuleList) and len(child):
                stack.enter_context(child[0].register_forward_hook(stop))
        for frames_first in (False, True)[: len(prompting.latent_size) - 1]:
            tried = replace(prompting, frames_first=frames_first)
            inputs = denoiser_inputs(model, tried, EXAMPLE_BATCH, torch.bfloat16)
            try:
                with torch.device("meta"):
                    model(**inputs)
            except _RanError:
                return tried
            except Exception as error:  # the model's own code can raise anything
                failures.append(error)
                if not _NEEDS_DEVICE.search(str(error)):
                    continue
            return tried
    raise InputError(
        f"{type(model).__name__} does not run on a latent of {format_shape(prompting.latent_size)} with this config: "
        f"{describe_failure(failures[0])} If it needs other inputs, give it and them as file.py:function."
    ) from failures[0]
