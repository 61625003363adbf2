"""The names under which a checkpoint may hold a model's tensor."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from shardplan.frontend.huggingface.adapters import base_model
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.graph.passes.lora import PREFIX

_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER = re.compile(r"(\.lora_\w+)\.[^.]+")


def plain_name(name: str) -> str:
    """The name that a tensor had before peft wrapped its model."""
    return _WRAPPER.sub("", name.removeprefix(PREFIX))


def is_adapter(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def persistent_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters, and the buffers that belong in a checkpoint. A tied tensor is there once."""
    state: dict[str, torch.Tensor] = dict(model.named_parameters())
    for name, buffer in model.named_buffers():
        path, _, key = name.rpartition(".")
        if key not in model.get_submodule(path)._non_persistent_buffers_set:
            state[name] = buffer
    return state


def stored_names(model: torch.nn.Module, stored: Collection[str]) -> dict[str, list[str]]:
    """For each tensor of the model that is stored, its keys: several if it is tied and was stored more than once."""
    base = base_model(model)
    prefix = f"{base.base_model_prefix}." if base in hugging_face_parts(base) else ""
    keys = _renamed(base, stored) | {key: key for key in stored}
    aliases = defaultdict(list)
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        aliases[id(tensor)].append(name)

    def key_of(name: str) -> str | None:
        plain = plain_name(name)
        # An adapter's file has peft's prefix, but neither its wrappers nor the adapter's name.
        own = [] if ".original_module." in name else [_ADAPTER.sub(r"\1", _WRAPPER.sub("", name))]
        spellings = [name, *own, plain, plain.removeprefix(prefix), prefix + plain]
        return next((keys[spelling] for spelling in spellings if spelling in keys), None)

    found = {}
    for name, tensor in persistent_state(model).items():
        others = aliases[id(tensor)]
        if ".modules_to_save." in name and not key_of(name):  # the copy of a tied weight
            original = re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name)
            others = next((names for names in aliases.values() if original in names), others)
        if its_keys := list(dict.fromkeys(filter(None, map(key_of, others)))):
            found[name] = its_keys
    return found


def _renamed(model: Any, stored: Collection[str]) -> dict[str, str]:
    """Stored keys by the names that transformers now gives them, such as `LayerNorm.weight` for `LayerNorm.gamma`."""
    if model not in hugging_face_parts(model):
        return {}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    found = {}
    for key in stored:
        name = key
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        found[name] = key
    return found
