"""Hugging Face configs: presets, files as people save them, and the Hub."""

import json
import math
import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import PurePath, PureWindowsPath
from typing import Any

from shardplan.errors import InputError, suggestion
from shardplan.inputs.documents import read_json
from shardplan.inputs.hub_ids import HubId

MAX_LAYERS = 1024
MAX_DEPTH = 32
PIPELINES_CONFIG = "transformer/config.json"
"""Where a diffusers pipeline keeps the config of its transformer."""

_LAYERS = re.compile(r"(num|n)_(\w+_)?layers?|\w+coder_layers|depth")
_COUNTS = re.compile(
    rf"{_LAYERS.pattern}|\w*(hidden|intermediate|vocab)_size|num_\w*heads|n_(embd|head|inner|positions)"
    r"|head_dim|d_(model|ff|kv)|max_position_embeddings|sliding_window"
)
EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_CHOSEN = re.compile(r"num_experts_per_tok(en)?")
_WHOLE = re.compile(
    r"(num|n|d)_\w+|\w+_(id|index|size|dim|rank|layers|heads|embeddings|groups?|tp|step|replace)"
)
_MAIN_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings", "tie_word_embeddings", "model_type", "architectures"),
)
_WORDS = {"true": True, "false": False, "null": None}


@cache
def _presets() -> dict[str, Any]:
    return dict(json.loads(resources.files(__package__).joinpath("presets.json").read_text())["models"])


def model_presets() -> list[str]:
    return list(_presets())


def preset_config(name: str) -> tuple[str, dict[str, Any]] | None:
    """`Llama-3-8B` and `llama3_8b` both find `llama3-8b`."""
    wanted = re.sub(r"[-_ ]", "", name.lower())
    key = next((key for key in _presets() if key.replace("-", "") == wanted), None)
    return None if key is None else (key, dict(_presets()[key]))


def hub_config(name: HubId) -> Any:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        try:
            file = name.download("config.json")
        except EntryNotFoundError:
            file = name.download(PIPELINES_CONFIG)
    except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
        raise InputError(
            f"'{name}' is not a file or a preset, and the Hugging Face Hub did not give its config.json "
            f"({reason}).{suggestion(name.repository.rpartition('/')[2], model_presets())} "
            "For a gated model, log in or pass its config.json."
        ) from error
    return read_json(file, "config")


def name_in(settings: Mapping[str, Any]) -> str:
    """The name for a config that came without one: that of the model it was saved from, or its type and size."""
    if saved_from := str(settings.get("_name_or_path") or "").strip().removesuffix("/transformer"):
        return saved_from[:200] if HubId.parse(saved_from) else folder_name(PureWindowsPath(saved_from))[:200]
    sizes = settings.get("text_config")
    sizes = sizes if isinstance(sizes, Mapping) else settings
    found = [
        next((sizes[key] for key in keys if isinstance(sizes.get(key), int)), None)
        for keys in (("num_hidden_layers", "n_layer", "num_layers"), ("hidden_size", "n_embd", "d_model"))
    ]
    if is_diffusers(settings):
        return str(settings["_class_name"])[:200]
    return "{}-{}x{}".format(settings["model_type"], *found) if all(found) else str(settings["model_type"])


def is_diffusers(settings: Mapping[str, Any]) -> bool:
    is_its_own = "_diffusers_version" in settings or "model_type" not in settings
    return is_its_own and isinstance(settings.get("_class_name"), str)


def folder_name(folder: PurePath) -> str:
    """The model that a folder holds. In the Hub's cache, the folder's own name is only a commit."""
    cached = re.search(r"(?:^|/)models--([^/]+)/snapshots/[^/]+", folder.as_posix())
    if cached:
        return cached[1].replace("--", "/")
    return folder.parent.name if folder.name == "transformer" else folder.name


def clean_config(document: Any) -> dict[str, Any]:
    """Reads `"4096"`, `4096.0`, `"True"` and `Hidden_Size` as they were meant."""
    if not isinstance(document, Mapping):
        raise InputError(f"A model config is a JSON object, not {type(document).__name__}.")
    config = _cleaned(strict_json(document))
    if is_diffusers(config):
        return config
    if not isinstance(config.get("model_type"), str):
        raise InputError(
            "The config has no 'model_type', such as \"llama\", nor diffusers' '_class_name', so its model is unknown."
        )
    config["model_type"] = config["model_type"].strip().lower()
    for part in (config, *(part for part in config.values() if isinstance(part, Mapping))):
        heads, kv_heads = part.get("num_attention_heads"), part.get("num_key_value_heads")
        if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
            raise InputError(
                f"The config's num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})."
            )
    if isinstance(config.get("architectures"), str):
        config["architectures"] = [config["architectures"]]
    if not isinstance(config.get("architectures") or [], list):
        raise InputError("The config's 'architectures' must be a list of class names.")
    return config


def config_document(model: Any) -> dict[str, Any]:
    """Returns the config.json that builds this model again."""
    return {**strict_json(model.config.to_diff_dict()), "architectures": [type(model).__name__]}


def strict_json(value: Any, depth: int = 0) -> Any:
    """A config with its infinities, which JSON lacks, spelled as transformers writes them."""
    if depth > MAX_DEPTH:
        raise InputError(f"The config nests too deeply: the limit is {MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        return {key: strict_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value


def _cleaned(document: Mapping[Any, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for given, value in document.items():
        key = re.sub(r"[\s-]+", "_", str(given).strip())
        if key not in ("id2label", "label2id", "vocabulary_map"):
            key = key.lower() if len(key) > 3 else key
            is_section = isinstance(value, Mapping) and "__float__" not in value
            value = _cleaned(value) if is_section else _meant(key, value)
        if key in config and config[key] != value:
            raise InputError(f"The config gives '{key}' twice, as {config[key]!r} and {value!r}.")
        config[key] = value
    return config


def _meant(key: str, value: Any) -> Any:
    if isinstance(value, str) and not re.search(r"name|version|token$|path", key):
        text = value.strip()
        if re.fullmatch(r"\d{1,3}([,_ \u00a0\u202f']\d{3})+", text):
            text = re.sub(r"\D", "", text)
        if _COUNTS.fullmatch(key) and re.fullmatch(r"\d{1,3}(\.\d{3})+", text):
            raise InputError(
                f"The config's '{key}' is '{text}', where the dot could mean two things. Leave it out."
            )
        if re.fullmatch(r"[-+]?\d{1,18}", text):
            value = int(text)
        elif re.fullmatch(r"[-+]?(\d{1,30}(\.\d*)?|\.\d+)(e[-+]?\d\d?)?", text, re.IGNORECASE):
            value = float(text)
        else:
            is_lowercase = re.search(r"_act|activation|dtype", key)
            value = _WORDS.get(text.lower(), text.lower() if is_lowercase else text)
    if isinstance(value, float) and value.is_integer() and _WHOLE.fullmatch(key):
        value = int(value)  # transformers refuses 2.0 for a token's id
    is_count = any(kind.fullmatch(key) for kind in (_COUNTS, EXPERT_COUNT, _CHOSEN))
    if not is_count or value is None or isinstance(value, list):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < 0:
        raise InputError(f"The config's '{key}' must be a whole number, not {value!r}.")
    if value == 0 and key in _MAIN_KEYS:
        raise InputError(f"The config's '{key}' must be at least 1.")
    if _LAYERS.fullmatch(key) and value > MAX_LAYERS:
        raise InputError(f"The config's '{key}' is too large: the limit is {MAX_LAYERS:,} layers.")
    return int(value)
