"""Builds a Hugging Face model from its config, with no weights, and captures one training step of it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardplan.compat.huggingface import model_from_config
from shardplan.errors import InputError, ShardplanError, suggestion
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.huggingface.config_reading import check_code, check_quantization, read_config
from shardplan.frontend.huggingface.config_sizes import check_sizes
from shardplan.frontend.huggingface.hf_experts import check_routing
from shardplan.frontend.recording.discovery import capture_any
from shardplan.frontend.refusal import CannotRunError, NoGraphError
from shardplan.frontend.silence import without_logs
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.graph import Graph

EXAMPLE_BATCH = 2
USUAL_SEQ = 4096
SEQ_WITHOUT_A_LIMIT = 512

# The training objectives that we can make inputs for, in the order in which a bare model type takes them.
_TASKS = {
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "tokens": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "text": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}


def capture_config(
    settings: Mapping[str, Any],
    name: str,
    seq: int | None,
    *,
    skip_repeats: bool = True,
    padded: bool = False,
) -> Graph:
    """Captures a config's model in bfloat16, so that the model's own conversions to float32 show in the graph."""
    warnings = check_config(settings)
    try:
        graph = _captured(settings, name, seq, torch.bfloat16, skip_repeats, padded)
    except CannotRunError:  # some classes run only in float32
        graph = _captured(settings, name, seq, torch.float32, skip_repeats, padded)
    return replace(graph, warnings=(*graph.warnings, *warnings))


def _captured(
    settings: Mapping[str, Any],
    name: str,
    seq: int | None,
    dtype: torch.dtype,
    skip_repeats: bool,
    padded: bool,
) -> Graph:
    with torch.device("meta"):
        model = build_model(settings, dtype)
    check_routing(model)
    limit = _position_limit(model)
    if limit and seq and seq > limit:
        raise InputError(f"{name} has learned positions for at most {limit} tokens, not {seq}.")
    context = _context_length(model.config)
    length = max(seq or min(limit or context or SEQ_WITHOUT_A_LIMIT, USUAL_SEQ), 2)
    inputs = example_inputs(model, EXAMPLE_BATCH, length)
    if padded and "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    try:
        graph = capture_module(model, inputs, name, skip_repeats=skip_repeats)
    except NoGraphError:
        graph = capture_any(model, inputs, name)
    guards, warnings = graph.guards, graph.warnings
    if limit and "seq" in graph.symbols:
        guards += (f"seq <= {limit}",)
    asked = settings.get("architectures")
    if asked and type(model).__name__ not in asked:
        warnings += (
            f"The config names {asked[0]}; {type(model).__name__} was planned, which has a known loss.",
        )
    return replace(graph, guards=guards, warnings=warnings)


def check_config(settings: Mapping[str, Any]) -> list[str]:
    """Raises if transformers would build another model than the config describes. Gives the warnings."""
    config, class_name = _config_and_class(settings)
    warnings = check_code(settings, class_name) + check_quantization(settings)
    if assumed := check_sizes(settings, config):
        warnings.append(
            f"The config leaves sizes out, so transformers' defaults were used: {', '.join(assumed)}."
        )
    return warnings


def build_model(settings: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Builds a config's model from transformers' own classes, so that a config cannot name code to import."""
    config, class_name = _config_and_class(settings)
    with _building(class_name):
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = getattr(config, "pad_token_id", None) or 0
        return model_from_config(getattr(transformers, class_name), config, dtype=dtype).train()


def _config_and_class(settings: Mapping[str, Any]) -> tuple[Any, str]:
    model_type, architectures = settings["model_type"], settings.get("architectures") or []
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model type '{model_type}'."
            f"{suggestion(model_type, transformers.CONFIG_MAPPING.keys())} "
            "For a model with its own code, use file.py:function."
        )
    class_name = _model_class(model_type, architectures)
    with _building(class_name):
        config = read_config(settings)
    # A Mistral with layer_types is a Ministral.
    if type(config) is not transformers.CONFIG_MAPPING[model_type]:
        class_name = _model_class(type(config).model_type, architectures)
    return config, class_name


@contextlib.contextmanager
def _building(class_name: str) -> Iterator[None]:
    with without_logs():
        try:
            yield
        except (ShardplanError, MemoryError, OSError):
            raise  # the last two are the machine's fault, not the config's
        except Exception as error:  # transformers raises whatever a bad number leads to
            detail = (
                " ".join(str(error).split())[:400]
                if "Validation" in type(error).__name__
                else describe_failure(error)
            )
            raise InputError(f"transformers cannot build {class_name} from this config: {detail}") from error


def _model_class(model_type: str, architectures: list[str]) -> str:
    known = [name for table in _TASKS.values() for name in _names(table.get(model_type))]
    listed = {name for table in _TASKS.values() for entry in table.values() for name in _names(entry)}
    known += [  # the tables have some only under the model that they are a part of
        name
        for name in map(str, architectures)
        if name in listed
        and getattr(getattr(transformers, name).config_class, "model_type", "") == model_type
    ]
    if not known:
        raise InputError(
            f"There is no known training loss for the model type '{model_type}'. "
            "Give the model and its inputs as file.py:function."
        )
    return next((name for name in known if name in architectures), known[0])


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry or ()


def example_inputs(model: Any, batch: int, seq: int) -> dict[str, torch.Tensor]:
    config = model.config
    name = type(model).__name__  # a class may keep only a part of its config, with another `model_type`
    task = next(
        task for task, table in _TASKS.items() if any(name in _names(each) for each in table.values())
    )

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=torch.int64, device="meta")

    def floats(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=model.dtype, device="meta")

    if task == "image":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        return {
            "pixel_values": floats(getattr(config, "num_channels", 3), height, width),
            "labels": integers(),
        }
    if task == "speech":
        if not hasattr(config, "num_mel_bins"):
            raise InputError(f"Give {type(model).__name__} and its inputs as file.py:function.")
        return {
            "labels": integers(seq),
            "input_features": floats(config.num_mel_bins, 2 * config.max_source_positions),
        }
    return {"input_ids": integers(seq), "labels": integers() if task == "text" else integers(seq)}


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
