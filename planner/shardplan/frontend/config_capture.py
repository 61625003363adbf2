"""Captures one training step of the model that a Hugging Face config describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardplan.errors import InputError
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.huggingface.building import build_model, check_config, example_inputs
from shardplan.frontend.huggingface.config_reading import with_known_type
from shardplan.frontend.huggingface.hf_experts import check_routing
from shardplan.frontend.recording.discovery import capture_any
from shardplan.frontend.refusal import CannotRunError, NoGraphError
from shardplan.graph.graph import Graph
from shardplan.sharding.sample import USUAL_SAMPLE, Sample

EXAMPLE_BATCH = 2
USUAL_SEQ = 4096
SEQ_WITHOUT_A_LIMIT = 512


def capture_config(
    settings: Mapping[str, Any],
    name: str,
    seq: int | None,
    sample: Sample = USUAL_SAMPLE,
    *,
    skip_repeats: bool = True,
) -> Graph:
    """Captures a config's model in bfloat16, so that the model's own conversions to float32 show in the graph."""
    settings, config_warnings = with_known_type(settings)
    config_warnings += check_config(settings)

    def captured(dtype: torch.dtype) -> Graph:
        with torch.device("meta"):
            model = build_model(settings, dtype)
        check_routing(model)
        limit = _position_limit(model)
        if limit and seq and seq > limit:
            raise InputError(f"{name} has learned positions for at most {limit} tokens, not {seq}.")
        context = _context_length(model.config)
        length = max(seq or min(limit or context or SEQ_WITHOUT_A_LIMIT, USUAL_SEQ), 2)
        inputs = example_inputs(model, EXAMPLE_BATCH, length)
        if sample.padded and "input_ids" in inputs:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        try:
            graph = capture_module(model, inputs, name, skip_repeats=skip_repeats)
        except NoGraphError:
            graph = capture_any(model, inputs, name)
        guards, warnings = graph.guards, graph.warnings
        if limit and "seq" in graph.symbols:
            guards += (f"seq <= {limit}",)
        asked, planned = settings.get("architectures"), type(model).__name__
        if asked and planned not in asked:
            warnings += (f"The config names {asked[0]}; {planned} was planned, which has a known loss.",)
        return replace(graph, guards=guards, warnings=(*warnings, *config_warnings))

    try:
        return captured(torch.bfloat16)
    except CannotRunError:  # some classes run only in float32
        return captured(torch.float32)


def _context_length(config: Any) -> int | None:
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)


def _position_limit(model: Any) -> int | None:
    """Returns the length of a learned table of positions, since a trace cannot see a lookup past its end."""
    if not (positions := _context_length(model.config)):
        return None
    words = model.get_input_embeddings().weight
    for module in model.modules():
        learned = isinstance(module, torch.nn.Embedding) and module.weight is not words
        if learned and 0 <= module.num_embeddings - positions <= 2:
            return int(positions - (0 if module.padding_idx is None else module.padding_idx + 1))
    return None
