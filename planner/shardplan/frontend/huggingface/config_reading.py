"""A Hugging Face config, read by transformers as it reads a checkpoint's, but never with code that the config names."""

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from shardplan.errors import InputError

_NAMES_CODE = (
    "auto_map",
    "quantization_config",
    "custom_pipelines",
    "kernel_config",
    "backbone",
    "use_timm_backbone",
    "configuration_files",
)
_STORAGE_ONLY = ("fp8", "mxfp4")
"""Makers publish full models in these formats, and transformers unpacks them for training."""
_LANGUAGE_MODELS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


def with_known_type(settings: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
    """A maker's own model type, such as `kimi_k2`, becomes that of the class it names. Also gives the warnings."""
    given = settings["model_type"]
    if given not in transformers.CONFIG_MAPPING:
        for name in settings.get("architectures") or ():
            if any(name in table.values() for table in _LANGUAGE_MODELS):
                known = getattr(transformers, name).config_class.model_type
                warning = f"transformers has no model type '{given[:100]}'. The config was read as {known}'s."
                return {**settings, "model_type": known}, [warning]
    return settings, []


def read_config(settings: Mapping[str, Any]) -> Any:
    """Reads a config through a file, as only `from_pretrained` decodes infinities and follows renamed model types."""
    text = json.dumps(_without_code(settings), default=lambda value: str(value).removeprefix("torch."))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, "utf-8")
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    config.name_or_path = ""
    return config


def _without_code(settings: Any) -> Any:
    if isinstance(settings, list):
        return [_without_code(item) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    if "timm" in str(settings.get("model_type")):
        raise InputError(
            "A config that names a timm model loads another library's code. Use file.py:function."
        )
    return {
        key: _without_code(value)
        for key, value in settings.items()
        if key not in _NAMES_CODE and "implementation" not in str(key) and "use_pretrained" not in str(key)
    }


def check_code(settings: Mapping[str, Any], class_name: str) -> list[str]:
    """Refuses an `auto_map` for a model of its own. One from before transformers had the model gets a warning."""
    auto_map = settings.get("auto_map")
    entries = auto_map.items() if isinstance(auto_map, Mapping) else ()
    named = {str(code).rpartition(".")[2]: str(code) for auto, code in entries if "automodel" in auto.lower()}
    if not named:
        return []
    family = getattr(transformers, class_name).__module__
    own = [code for name, code in named.items() if not hasattr(sys.modules[family], name)]
    if own and class_name not in named:
        raise InputError(
            f"The config's auto_map names code of its own, {own[0][:100]}, which shardplan does not run. Build that "
            f"model in a file.py:function, or remove auto_map to plan transformers' {class_name}."
        )
    return [f"The code in the config's auto_map was not run. The plan is for transformers' own {class_name}."]


def check_quantization(settings: Mapping[str, Any]) -> list[str]:
    """Refuses weights that stay packed in training, as QLoRA's do: their memory and kernels are not these."""
    parts = [settings, *(part for part in settings.values() if isinstance(part, Mapping))]
    found = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if not found:
        return []
    method = found.get("quant_method") if isinstance(found, Mapping) else None
    if method not in _STORAGE_ONLY:
        raise InputError(
            f"The config's quantization_config ({str(method or 'no quant_method')[:60]}) makes a model with packed "
            "weights, which shardplan cannot plan. Remove it to plan the model that is not quantized."
        )
    return [
        f"The checkpoint is stored in {method}. The plan is for its weights at the training precision, "
        "so dequantize them when you load them."
    ]
