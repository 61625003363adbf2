"""Captures one training step of the model that a Hugging Face config describes."""

import contextlib
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.huggingface.building import build_model, check_config, example_inputs, fitted_media
from shardplan.frontend.huggingface.config_reading import with_known_type
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.huggingface.hf_experts import check_routing
from shardplan.frontend.recording.discovery import capture_any
from shardplan.frontend.refusal import CannotRunError, NoGraphError
from shardplan.graph.graph import Graph
from shardplan.graph.passes.packing import with_document_length
from shardplan.sharding.sample import USUAL_SAMPLE, Sample, spell_sample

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
    if sample.padded and sample.document_length:
        raise InputError(
            "transformers finds no documents under an attention_mask, so --document-length excludes --padded."
        )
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
        media, misfits = fitted_media(model, settings, sample)
        usual = min(limit or context or SEQ_WITHOUT_A_LIMIT, USUAL_SEQ)
        length = max(seq or min(usual * math.ceil(media.least_seq / usual), limit or sys.maxsize), 2)
        inputs: dict[str, Any] = example_inputs(model, EXAMPLE_BATCH, length, media)
        if sample.padded and "input_ids" in inputs:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if packed := bool(sample.document_length) and "input_ids" in inputs:
            inputs |= {"position_ids": torch.zeros_like(inputs["input_ids"]), "use_cache": False}
        graph, arguments = None, replace(Arguments.bind(model.forward, (), inputs), packed=packed)
        if not media.tokens:  # only a recording sees which sample each image belongs to
            with contextlib.suppress(NoGraphError):
                graph = capture_module(model, arguments, name, skip_repeats=skip_repeats)
        graph = graph or capture_any(model, inputs, name)
        guards, warnings = graph.guards, graph.warnings
        if limit and "seq" in graph.symbols:
            guards += (f"seq <= {limit}",)
        if media.tokens and "seq" in graph.symbols:
            guards += (f"seq >= {media.least_seq}",)
        asked, planned = settings.get("architectures"), type(model).__name__
        if asked and planned not in asked:
            warnings += (f"The config names {asked[0]}; {planned} was planned, which has a known loss.",)
        origin = {**graph.origin, "sample": dict(media.used)} if media.used else graph.origin
        if sample.image_size:  # which the tower may round
            origin = {**origin, "asked": " ".join(spell_sample({"image_size": sample.image_size}))}
        graph = replace(graph, guards=guards, origin=origin, warnings=(*warnings, *config_warnings, *misfits))
        return with_document_length(graph, sample.document_length)

    try:
        return captured(torch.bfloat16)
    except CannotRunError:  # some classes run only in float32
        return captured(torch.float32)


def _context_length(config: Any) -> int | None:
    config = getattr(config, "text_config", config)
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)


def _position_limit(model: Any) -> int | None:
    """Returns the length of a learned table of positions, since a trace cannot see a lookup past its end."""
    if not (positions := _context_length(model.config)):
        return None
    text = getattr(model.config, "text_config", None)
    language_model = next((part for part in hugging_face_parts(model) if part.config is text), model)
    words = language_model.get_input_embeddings().weight
    for module in language_model.modules():
        learned = isinstance(module, torch.nn.Embedding) and module.weight is not words
        if learned and 0 <= module.num_embeddings - positions <= 2:
            return int(positions - (0 if module.padding_idx is None else module.padding_idx + 1))
    return None
