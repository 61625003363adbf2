"""The names under which a checkpoint may hold a model's tensor."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch

from shardplan.compat.stored_weights import is_persistent, load_conversions
from shardplan.frontend.huggingface.adapters import base_model
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.graph.passes.lora import PREFIX

_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER = re.compile(r"(\.lora_\w+)\.[^.]+")


def plain_name(name: str) -> str:
    """Returns the name that a tensor had before peft wrapped its model."""
    return _WRAPPER.sub("", name.removeprefix(PREFIX))


def is_adapter(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def named_tensors(model: torch.nn.Module, *, aliases: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters and the buffers. With `aliases`, a tied tensor comes under each of its names."""
    yield from model.named_parameters(remove_duplicate=not aliases)
    yield from model.named_buffers(remove_duplicate=not aliases)


def persistent_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters, and the buffers that belong in a checkpoint. A tied tensor is there once."""
    state: dict[str, torch.Tensor] = dict(model.named_parameters())
    for name, buffer in model.named_buffers():
        path, _, key = name.rpartition(".")
        if is_persistent(model.get_submodule(path), key):
            state[name] = buffer
    return state


def stored_names(model: torch.nn.Module, stored: Collection[str]) -> dict[str, list[str]]:
    """Returns the keys of each tensor that is stored: several if it is tied and was stored more than once."""
    base = base_model(model)
    prefix, keys = "", {key: key for key in stored}
    if base in hugging_face_parts(base):
        prefix, (renamings, _) = f"{base.base_model_prefix}.", load_conversions(base)
        keys = {_renamed(key, renamings): key for key in stored} | keys
    aliases = defaultdict(list)
    for name, tensor in named_tensors(model, aliases=True):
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


def _renamed(key: str, renamings: list[Any]) -> str:
    """Returns the name that transformers now gives a stored key, such as `LayerNorm.weight` for `LayerNorm.gamma`."""
    for renaming in renamings:
        key = renaming.rename_source_key(key)[0]
    return key
