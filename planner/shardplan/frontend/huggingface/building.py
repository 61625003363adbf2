"""Builds a Hugging Face model from its config, and example inputs for one training step."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardplan.compat.huggingface import model_from_config
from shardplan.errors import InputError, ShardplanError, suggestion
from shardplan.frontend.huggingface.config_reading import check_code, check_quantization, read_config
from shardplan.frontend.huggingface.config_sizes import check_sizes
from shardplan.frontend.huggingface.media.misfits import (
    give_placeholders,
    idle_towers,
    limit_pooling,
    padded_media,
)
from shardplan.frontend.huggingface.media.sample_media import NO_MEDIA, Media, media_inputs
from shardplan.frontend.silence import without_logs
from shardplan.frontend.tracebacks import describe_failure
from shardplan.sharding.sample import Sample

# The training objectives that we can make inputs for, in the order in which a bare model type takes them.
_TASKS = {
    "multimodal": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "tokens": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "text": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
_THINKER = "thinker_config"


def check_config(settings: Mapping[str, Any]) -> list[str]:
    """Raises if transformers would build another model than the config describes. Gives the warnings."""
    config, class_name = _config_and_class(settings)
    warnings = check_code(settings, class_name) + check_quantization(settings)
    if _THINKER in settings:
        warnings.append(f"Only the model's thinker has a loss, so the plan is for that: {class_name}.")
    if assumed := check_sizes(_trained_part(settings), config):
        sizes = ", ".join(assumed)
        warnings.append(f"The config leaves sizes out, so transformers' defaults were used: {sizes}.")
    return warnings


def build_model(settings: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Builds a config's model from transformers' own classes, so that a config cannot name code to import."""
    config, class_name = _config_and_class(settings)
    with _building(class_name):
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = getattr(config, "pad_token_id", None) or 0
        give_placeholders(config)
        limit_pooling(config)
        kind = getattr(transformers, class_name)
        if type(text := config.get_text_config()) is kind.config_class:  # the language model alone was named
            config = text
        return model_from_config(kind, config, dtype=dtype).train()


def fitted_media(model: Any, settings: Mapping[str, Any], sample: Sample) -> tuple[Media, list[str]]:
    """Returns what a sample gives the model's towers, which are made to fit if they do not, and the warnings."""
    media, warnings = padded_media(model, sample)
    if media.used.get("images"):
        warnings += limit_pooling(_config_and_class(settings)[0])
    return media, warnings + idle_towers(model, media)


def _trained_part(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that also speaks has no loss of its own. Its thinker reads and writes text, and has one."""
    if not isinstance(thinker := settings.get(_THINKER), Mapping):
        return settings
    return {**thinker, "model_type": f"{settings['model_type']}_thinker"}


def _config_and_class(settings: Mapping[str, Any]) -> tuple[Any, str]:
    settings = _trained_part(settings)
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
            is_invalid = "Validation" in type(error).__name__
            detail = " ".join(str(error).split())[:400] if is_invalid else describe_failure(error)
            raise InputError(f"transformers cannot build {class_name} from this config: {detail}") from error


def _model_class(model_type: str, architectures: list[str]) -> str:
    known = [name for table in _TASKS.values() for name in _names(table.get(model_type))]
    # The tables have some only under the model that they are a part of.
    for name in filter(_tasks_by_class().get, map(str, architectures)):
        if getattr(getattr(transformers, name).config_class, "model_type", "") == model_type:
            known.append(name)
    known = [name for name in known if _tasks_by_class()[name] != "multimodal" or _takes_labels(name)]
    if not known:
        raise InputError(
            f"There is no known training loss for the model type '{model_type}'. "
            "Give the model and its inputs as file.py:function."
        )
    return next((name for name in known if name in architectures), known[0])


def _takes_labels(class_name: str) -> bool:
    return "labels" in inspect.signature(getattr(transformers, class_name).forward).parameters


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry or ()


@cache
def _tasks_by_class() -> dict[str, str]:
    """A class that several tables list gets the first of their tasks."""
    tables = reversed(_TASKS.items())
    return {name: task for task, table in tables for entry in table.values() for name in _names(entry)}


def example_inputs(model: Any, batch: int, seq: int, media: Media = NO_MEDIA) -> dict[str, torch.Tensor]:
    """Returns a batch on the meta device, or with `media` a made-up one that the model can run where it lies."""
    config = model.config
    # By its name, as a class may keep only a part of its config, with another `model_type`.
    task = _tasks_by_class()[type(model).__name__]

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=torch.int64, device="meta")

    def floats(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=model.dtype, device="meta")

    if media.attachments:
        inputs = media_inputs(model, media, batch, seq, model.device)
        return inputs | {"labels": torch.zeros(batch, dtype=torch.int64)} if task == "text" else inputs
    if task == "image":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        pixels = floats(getattr(config, "num_channels", 3), height, width)
        return {"pixel_values": pixels, "labels": integers()}
    if task == "speech" and not media.used:
        if not hasattr(config, "num_mel_bins"):
            raise InputError(f"Give {type(model).__name__} and its inputs as file.py:function.")
        features = floats(config.num_mel_bins, 2 * config.max_source_positions)
        return {"labels": integers(seq), "input_features": features}
    return {"input_ids": integers(seq), "labels": integers() if task == "text" else integers(seq)}
