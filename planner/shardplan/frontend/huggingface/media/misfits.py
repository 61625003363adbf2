"""Configs whose tower does not fit their language model, as several of transformers' defaults do not.

Such a model takes no image. It is planned as the closest one that does and has the same parameters, with a warning.
"""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardplan.compat import pytree
from shardplan.errors import InputError
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.huggingface.media.sample_media import PLACEHOLDERS, Media, TowerError, sample_media
from shardplan.sharding.sample import Sample

_PROJECTOR = re.compile("projector|adapter|connector|merger")
_TOWER = re.compile(r"(vision|audio|codec|\w+_encoder)_config")


def give_placeholders(config: Any) -> None:
    """Some default configs leave the token that stands for an image, or for audio, to the checkpoint."""
    if vocabulary := getattr(config, "vocabulary_map", None):
        config.image_token_id = vocabulary.get("<image>")
    for place, (name, *_) in enumerate(PLACEHOLDERS.values(), 1):
        if getattr(config, name, 0) is None:
            setattr(config, name, config.get_text_config().vocab_size - place)


def limit_pooling(config: Any) -> list[str]:
    """Lets an image be pooled to no more tokens than it has patches. Returns the warnings."""
    tokens, vision = getattr(config, "mm_tokens_per_image", 0), getattr(config, "vision_config", None)
    if not (tokens and vision) or tokens <= (patches := (vision.image_size // vision.patch_size) ** 2):
        return []
    config.mm_tokens_per_image = patches
    return [
        f"The config pools an image's {patches} patches to {tokens} tokens, which cannot run. The plan is for "
        f"mm_tokens_per_image = {patches}. Check vision_config's image_size and patch_size."
    ]


def padded_media(model: Any, sample: Sample) -> tuple[Media, list[str]]:
    """Returns a sample's media and the warnings. Features are padded or cut wherever two widths do not agree."""
    misfits: dict[str, tuple[int, int]] = {}
    try:
        media = sample_media(model, sample)
    except TowerError:
        for path, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and _PROJECTOR.search(path):
                module.register_forward_pre_hook(partial(_pad_input, misfits, path))
        media = sample_media(model, sample)
    width = model.get_input_embeddings().weight.shape[-1] if media.tokens else 0
    for part in media.attachments:
        if part.width not in (0, width):
            _tower_of(model, part.width, width).register_forward_hook(partial(_pad_output, part.width, width))
            misfits["the language model"] = part.width, width
    if not misfits:
        return media, []
    taker, (given, wanted) = next(iter(misfits.items()))
    return media, [
        f"The config's sizes do not agree: {taker} takes {wanted:,} features a token, and gets {given:,}. That model "
        "cannot run, so the plan is for features padded or cut to fit. Check the tower's sizes."
    ]


def _tower_of(model: Any, given: int, wanted: int) -> Any:
    for tower in hugging_face_parts(model):
        sizes = vars(tower.config)
        outputs = ("out_hidden_size", "output_dim", *(["hidden_size"] if "embed_dim" in sizes else []))
        if not tower.config.sub_configs and given in map(sizes.get, outputs):
            return tower
    raise InputError(
        f"The tower gives {given:,} features a token, and the language model takes {wanted:,}. "
        "Make their sizes agree in the config."
    )


def _pad_input(misfits: dict[str, tuple[int, int]], path: str, layer: Any, args: Any) -> Tensor | None:
    if (given := args[0].shape[-1]) == layer.in_features:
        return None
    misfits[f"'{path}'"] = given, layer.in_features
    return pad(args[0], (0, layer.in_features - given))


def _pad_output(given: int, wanted: int, tower: Any, args: Any, output: Any) -> Any:
    def fitted(features: Tensor) -> Tensor:
        return pad(features, (0, wanted - given)) if features.shape[-1] == given else features

    return pytree.tree_map_only(Tensor, fitted, output)


def idle_towers(model: Any, media: Media) -> list[str]:
    """Warns of each tower for which no input is made, since its computation is then missing from the plan."""
    options = {"vision_config": "images", "audio_config": "audio_seconds"}

    def is_fed(name: str) -> bool:
        return options[name] in media.used if name in options else bool(media.used)

    return [
        f"The tower of {name} gets no input, so the plan counts its weights but not its work. To plan that too, give "
        "the model and a batch as file.py:function."
        for name in model.config.sub_configs
        if _TOWER.fullmatch(name) and getattr(model.config, name, None) and not is_fed(name)
    ]
