"""Example inputs for a diffusion transformer, from the names of its forward's arguments and of its config's fields."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.inputs.shapes import format_shape

USUAL_TEXT_LENGTH = 512
USUAL_IMAGE = 128, 128
"""The latent of 1,024 by 1,024 pixels."""
USUAL_VIDEO = 21, 60, 104
"""The latent of 81 frames of 480 by 832 pixels."""
PACKED_PATCH = 2
"""A pipeline that hands its model a list of image tokens makes each from so many latent pixels a side."""
IMAGE_TOKENS = 257
"""Those of a prompt image, as CLIP gives them."""

_TEXT_WIDTHS = (
    *(
        "caption_channels",
        "joint_attention_dim",
        "text_dim",
        "text_embed_dim",
        "cap_feat_dim",
        "context_in_dim",
    ),
    "cross_attention_dim",
)
_TEXT_LENGTHS = ("max_text_seq_length", "max_sequence_length", "text_len")
_TEXT_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask")
_OF_VIDEOS = ("patch_size_t", "sample_frames", "video_length")
WITHOUT_BATCH = frozenset({"img_ids", "txt_ids"})


@dataclass(frozen=True)
class Prompting:
    """What a model is called with, besides the batch size."""

    latent_size: tuple[int, ...]
    text_length: int | None
    frames_first: bool = False
    """Whether a video's frames come before its channels."""
    padded: bool = False


def usual_prompting(model: Any, latent_size: tuple[int, ...] | None, text_length: int | None) -> Prompting:
    """Fills in the defaults, and refuses sizes that the model cannot take."""
    config, name, patch = model.config, type(model).__name__, patch_of(model)
    if "hidden_states" not in _parameters(model) or not config.get("in_channels"):
        raise InputError(f"shardplan knows no latent for {name}. Give it and its inputs as file.py:function.")
    height = _first(config, "sample_height", "sample_size")
    width = _first(config, "sample_width", "sample_size")
    usual: tuple[int, ...] = (
        (height, width) if height and width else (USUAL_IMAGE, USUAL_VIDEO)[len(patch) > 2][-2:]
    )
    if len(patch) > 2:
        frames = _first(config, "sample_frames", "video_length") or USUAL_VIDEO[0]
        frames = math.ceil(frames / (config.get("temporal_compression_ratio") or 1))
        usual = (math.ceil(frames / patch[0]) * patch[0], *usual)
    latent_size = latent_size or usual
    if len(latent_size) != len(patch):
        sides = "frames, height and width" if len(patch) > 2 else "height and width"
        raise InputError(f"The latent of {name} has {sides}, as in --latent-size {format_shape(usual)}.")
    if any(size % side for size, side in zip(latent_size, patch, strict=True)):
        raise InputError(
            f"{name} cuts its latent into patches of {format_shape(patch)}, "
            f"which do not fill a latent of {format_shape(latent_size)}."
        )
    if "encoder_hidden_states" in _parameters(model) and _first(config, *_TEXT_WIDTHS):
        return Prompting(latent_size, text_length or _first(config, *_TEXT_LENGTHS) or USUAL_TEXT_LENGTH)
    if text_length:
        raise InputError(f"{name} reads no text, so --seq cannot hold for it. Use --latent-size.")
    return Prompting(latent_size, None)


def patch_of(model: Any) -> tuple[int, ...]:
    """The sides of the piece of the latent that becomes one token."""
    config, side = model.config, model.config.get("patch_size") or 1
    if _parameters(model).keys() & {"img_ids", "img_shapes"}:
        return PACKED_PATCH, PACKED_PATCH
    if not isinstance(side, int):
        return tuple(side)
    is_video = any(key in config for key in _OF_VIDEOS) or "3D" in type(model).__name__
    return (config.get("patch_size_t") or 1, side, side) if is_video else (side, side)


def denoiser_inputs(model: Any, prompting: Prompting, batch: int, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the forward's arguments, with tensors on the meta device."""
    config, parameters, text = model.config, _parameters(model), prompting.text_length
    grid = [size // side for size, side in zip(prompting.latent_size, patch_of(model), strict=True)]
    channels, axes = config["in_channels"], len(config.get("axes_dims_rope") or ())

    def batched(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.zeros(batch, *shape, dtype=dtype, device="meta")

    def latent() -> Tensor:
        if parameters.keys() & {"img_ids", "img_shapes", "height"}:
            return batched(math.prod(grid), channels)
        first, *rest = prompting.latent_size
        return batched(first, channels, *rest) if prompting.frames_first else batched(channels, first, *rest)

    def number() -> Tensor:
        return batched(dtype=torch.float32)

    # Each argument, whether to give it even if it is optional, and its value.
    known: list[tuple[str, Any, Callable[[], Any]]] = [
        ("encoder_hidden_states", text, lambda: batched(text or 1, _first(config, *_TEXT_WIDTHS))),
        ("hidden_states", True, latent),
        ("timestep", True, number),
        ("r_timestep", False, number),
        ("guidance", config.get("guidance_embeds"), number),
        ("pooled_projections", width := _first(config, "pooled_projection_dim"), lambda: batched(width)),
        ("class_labels", not text, lambda: batched(dtype=torch.int64)),
        (
            "encoder_hidden_states_image",
            wide := _first(config, "image_dim"),
            lambda: batched(IMAGE_TOKENS, wide),
        ),
        ("img_ids", True, lambda: torch.zeros(math.prod(grid), axes, device="meta")),
        ("txt_ids", True, lambda: torch.zeros(text or 1, axes, device="meta")),
        ("img_shapes", True, lambda: [[(1, *grid)]] * batch),
        ("num_frames", "height" in parameters, lambda: grid[0]),
        ("height", True, lambda: grid[-2]),
        ("width", True, lambda: grid[-1]),
        *((name, False, lambda: batched(2)) for name in ("original_size", "target_size", "crop_coords")),
        *((name, prompting.padded, lambda: batched(text or 1, dtype=torch.bool)) for name in _TEXT_MASKS),
        (
            "added_cond_kwargs",
            getattr(model, "use_additional_conditions", False),
            lambda: {"resolution": batched(2), "aspect_ratio": batched(1)},
        ),
    ]
    required = [name for name, each in parameters.items() if each.default is each.empty]
    inputs = {
        name: make() for name, wanted, make in known if name in parameters and (wanted or name in required)
    }
    if missing := [name for name in required if name not in inputs]:
        raise InputError(
            f"shardplan cannot make up the {', '.join(missing)} of {type(model).__name__}. "
            "Give the model and its inputs as file.py:function."
        )
    return inputs


def _parameters(model: Any) -> dict[str, inspect.Parameter]:
    every = inspect.signature(model.forward).parameters
    return {name: each for name, each in every.items() if each.kind is each.POSITIONAL_OR_KEYWORD}


def _first(config: Mapping[str, Any], *keys: str) -> int:
    """The first of these fields that is a whole number, or 0."""
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)
