"""A multimodal model's batch: each sample's images and audio, and its text with their placeholders."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.frontend.huggingface.media.audio import USUAL_SECONDS, AudioTower
from shardplan.frontend.huggingface.media.images import VisionTower, image_form, sized_images
from shardplan.frontend.huggingface.media.placeholders import PROBE_TOKENS, Features, Stopped, merged_features
from shardplan.sharding.sample import Sample

IGNORED = -100
LEAST_TEXT = 2
SPECIAL_TOKEN = re.compile(r"\w+_(token|patch|start|end)_(ids?|index)")


class TowerError(InputError):
    """A tower fails on each form of input that its model may take."""


class Modality(Enum):
    """The value is what `mm_token_type_ids` calls it."""

    IMAGE = 1
    AUDIO = 3


PLACEHOLDERS = {
    Modality.IMAGE: ("image_token_id", "image_patch_id", "video_token_id"),
    Modality.AUDIO: ("audio_token_id",),
}
_OPENERS = {
    Modality.IMAGE: ("vision_start_token_id", "image_start_token_id", "boi_token_id"),
    Modality.AUDIO: ("audio_start_token_id", "boa_token_id"),
}
_CLOSERS = {
    Modality.IMAGE: ("vision_end_token_id", "image_end_token_id", "eoi_token_id"),
    Modality.AUDIO: ("audio_end_token_id", "eoa_token_id", "eoa_token_index"),
}
_LEAVING_OUT = {Modality.IMAGE: "--images 0", Modality.AUDIO: "--audio-seconds 0"}
_POSITION_MASK = "image_embeds_position_mask"


@dataclass(frozen=True)
class Attachment:
    """One sample's images, or its audio."""

    modality: Modality
    tensors: Mapping[str, Tensor]
    """Pixels and sound are on the meta device. Grids, sizes and masks have their values."""
    count: int
    joined_along: int = 0
    """The dimension of the pixels in which a batch's samples follow each other. That of the rest is 0."""
    placeholders: int = 0
    """Of each of the `count`. A model whose text attends to the features has none."""
    width: int = 0
    """Of the features that take their place."""


@dataclass(frozen=True)
class Media:
    attachments: tuple[Attachment, ...] = ()
    used: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the Sample that the model reads, with their defaults filled in."""

    @property
    def tokens(self) -> int:
        """How many of a sample's tokens are placeholders."""
        return sum(part.count * part.placeholders for part in self.attachments)

    @property
    def least_seq(self) -> int:
        """The placeholders, a token on each side of each run of them, and some text."""
        return (
            self.tokens + sum(2 * part.count for part in self.attachments if part.placeholders) + LEAST_TEXT
        )


NO_MEDIA = Media()


def sample_media(model: Any, sample: Sample) -> Media:
    """Returns what one sample gives each of the model's towers. A language model alone has none."""
    attachments: list[Attachment] = []
    used: dict[str, Any] = {}
    vision, audio = VisionTower(model), AudioTower(model)
    if vision.pixels and _has_vision_tower(model):
        used["images"] = 1 if sample.images is None else sample.images
        if used["images"]:
            images, form = sized_images(vision, used["images"], sample.image_size), image_form(vision)
            used["image_size"] = list(images.size)
            shapes = (
                Attachment(Modality.IMAGE, each, images.count, form.joined_along)
                for each in form.tensors(images)
            )
            is_marked = token_of(model.config, *PLACEHOLDERS[Modality.IMAGE]) is not None
            merges = form.has_placeholders and (is_marked or _POSITION_MASK in vision.arguments)
            attachments.append(_first_that_runs(model, shapes) if merges else _attended(model, next(shapes)))
    if audio.features and _has_audio_tower(model):
        used["audio_seconds"] = USUAL_SECONDS if sample.audio_seconds is None else sample.audio_seconds
        if seconds := used["audio_seconds"]:
            shapes = (Attachment(Modality.AUDIO, tensors, 1) for tensors in audio.tensors(seconds))
            attachments.append(_first_that_runs(model, shapes))
    return Media(tuple(attachments), used)


def _has_vision_tower(model: Any) -> bool:
    """A classifier of images, or of documents that may come with one, is no vision-language model."""
    return bool(getattr(model.config, "vision_config", model.can_generate() or None) is not None)


def _has_audio_tower(model: Any) -> bool:
    is_marked = token_of(model.config, *PLACEHOLDERS[Modality.AUDIO]) is not None
    return is_marked and getattr(model.config, "audio_config", True) is not None


def token_of(config: Any, *names: str) -> int | None:
    parts = (config, *(getattr(config, name, None) for name in config.sub_configs))
    found = (getattr(part, name, None) for part in parts for name in names)
    return next((token for token in found if isinstance(token, int)), None)


def _attended(model: Any, part: Attachment) -> Attachment:
    if part.count > 1 and len(next(iter(part.tensors.values()))) > 1:
        raise InputError(f"{type(model).__name__} takes one image a sample, not {part.count}.")
    return part


def _first_that_runs(model: Any, shapes: Iterable[Attachment]) -> Attachment:
    """Returns the first of these that the model's tower takes, with its count of placeholders."""
    name, failures = type(model).__name__, []
    for part in shapes:
        kind, probe = part.modality.name.lower(), Media((replace(part, count=1, placeholders=2),))
        inputs = _text_inputs(model, probe, 1, PROBE_TOKENS, torch.Generator()) | dict(part.tensors)
        match merged_features(model, inputs):
            case None:
                return part
            case Features(0, _):
                raise InputError(f"{name} makes no token of so little {kind} input.")
            case Features(tokens, width):
                return replace(part, placeholders=tokens // part.count, width=width)
            case Stopped() as failure:
                failures.append(failure)
    raise TowerError(
        f"{name} cannot run on {kind} input. Check the tower's sizes in the config, leave that input out with "
        f"{_LEAVING_OUT[part.modality]}, or give the model and a batch as file.py:function. {max(failures).cause}"
    )


def media_inputs(model: Any, media: Media, batch: int, seq: int, device: torch.device) -> dict[str, Tensor]:
    """Makes up a batch. Pixels and sound are on `device`; the rest is on the CPU, since forward reads its values."""
    if seq < media.least_seq:
        kinds = " and ".join(part.modality.name.lower() for part in media.attachments if part.placeholders)
        raise InputError(
            f"A sample's {kinds} input takes {media.tokens:,} tokens in {type(model).__name__}, so a sequence of "
            f"{seq:,} cannot hold it and some text. Use --seq {media.least_seq} or more, or less {kinds} input."
        )
    generator = torch.Generator().manual_seed(0)
    inputs = _text_inputs(model, media, batch, seq, generator)
    for part in media.attachments:
        for name, tensor in part.tensors.items():
            inputs[name] = torch.cat([tensor] * batch, part.joined_along if tensor.is_meta else 0)
            if tensor.is_meta:
                pixels = torch.empty(inputs[name].shape, dtype=model.dtype, device=device)
                inputs[name] = pixels if pixels.is_meta else pixels.uniform_(generator=generator)
    return inputs


def _text_inputs(
    model: Any, media: Media, batch: int, seq: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Returns the tokens, with the placeholders first, and whatever else `forward` takes for each token."""
    config, text = model.config, _text_tokens(model.config)
    tokens = text[torch.randint(len(text), (batch, seq), generator=generator)]
    labels, kinds, at = tokens.clone(), torch.zeros_like(tokens), 0
    for part in media.attachments:
        marks = [token_of(config, *names[part.modality]) for names in (_OPENERS, PLACEHOLDERS, _CLOSERS)]
        for _ in range(part.count if part.placeholders else 0):
            kinds[:, at + 1 : at + 1 + part.placeholders] = part.modality.value
            for mark, length in zip(marks, (1, part.placeholders, 1), strict=True):
                if mark is not None:
                    tokens[:, at : at + length] = mark
                at += length
    if not config.is_encoder_decoder:
        labels[:, :at] = IGNORED
    is_image = (kinds == Modality.IMAGE.value).long()
    images = next((part for part in media.attachments if part.modality is Modality.IMAGE), None)
    inputs = {"input_ids": tokens, "labels": labels, "mm_token_type_ids": kinds, _POSITION_MASK: is_image}
    if images:
        # Models with a token that opens an image mark the images. The others mark the text after the prefix.
        marks_images = token_of(config, *_OPENERS[Modality.IMAGE]) is not None
        inputs["token_type_ids"] = is_image if marks_images else (labels != IGNORED).long()
        inputs["qformer_input_ids"] = tokens[:, -LEAST_TEXT:].clamp(max=1)
        inputs["bbox"] = torch.zeros(batch, seq, 4)
        if (tiles := images.tensors.get("aspect_ratio_mask")) is not None:
            inputs["cross_attention_mask"] = tiles.repeat(batch, seq, 1, 1)
        if not images.placeholders:
            inputs["image_attention_mask"] = torch.ones(batch, seq, images.count, dtype=torch.bool)
    arguments = inspect.signature(model.forward).parameters
    return {name: tensor for name, tensor in inputs.items() if name in arguments}


def _text_tokens(config: Any) -> Tensor:
    """Returns the tokens that mean nothing special to the model."""
    text = config.get_text_config()
    parts = filter(None, (config, text, *(getattr(config, name, None) for name in config.sub_configs)))
    named = (value for part in parts for key, value in vars(part).items() if SPECIAL_TOKEN.fullmatch(key))
    special = [token for value in named for token in (value if isinstance(value, list) else [value])]
    tokens = torch.arange(text.vocab_size)
    return tokens[~torch.isin(tokens, torch.tensor([-1, *(t for t in special if isinstance(t, int))]))]
