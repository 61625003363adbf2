"""Configs whose tower does not fit their language model, as several of transformers' defaults do not.

Such a model takes no image. It is planned as the closest one that does and has the same parameters, with a warning.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import pytree
from shardplan.errors import InputError
from shardplan.frontend.huggingface.hf_attention import hugging_face_parts
from shardplan.frontend.huggingface.media.sample_media import PLACEHOLDERS, Media


def give_placeholders(config: Any) -> None:
    """Some default configs leave the token that stands for an image, or for audio, to the checkpoint."""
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


def pad_features(model: Any, media: Media) -> list[str]:
    """Pads or cuts a tower's features to the language model's width, if they differ. Returns the warnings."""
    width, warnings = model.get_input_embeddings().weight.shape[-1] if media.tokens else 0, []
    for part in media.attachments:
        if part.width in (0, width):
            continue
        problem = f"The tower gives {part.width:,} features a token, and the language model takes {width:,}"
        settings = [
            (tower, name)
            for tower in hugging_face_parts(model)
            for name in ("out_hidden_size", "output_dim")
            if vars(tower.config).get(name) == part.width and not tower.config.sub_configs
        ]
        if not settings:
            raise InputError(f"{problem}. Make their sizes agree in the config.")
        tower, name = settings[0]
        tower.register_forward_hook(partial(_padded, part.width, width))
        warnings.append(
            f"{problem}, so the model cannot run as its config stands. The plan is for features padded or cut to "
            f"that width. Set the tower's {name} to {width}."
        )
    return warnings


def _padded(given: int, width: int, tower: Any, args: Any, output: Mapping[str, Any]) -> Any:
    def fitted(features: Tensor) -> Tensor:
        return (
            torch.nn.functional.pad(features, (0, width - given)) if features.shape[-1] == given else features
        )

    return pytree.tree_map_only(Tensor, fitted, output)
