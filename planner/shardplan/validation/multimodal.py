"""Validation of vision- and audio-language models: smaller towers, and batches that the model's own Python takes."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.huggingface.adapters import base_model
from shardplan.frontend.huggingface.building import example_inputs
from shardplan.frontend.huggingface.config_reading import read_config
from shardplan.frontend.huggingface.configs import strict_json
from shardplan.frontend.huggingface.media.audio import FRAMES_A_SECOND, AudioTower
from shardplan.frontend.huggingface.media.images import VisionTower
from shardplan.frontend.huggingface.media.misfits import padded_media
from shardplan.frontend.huggingface.media.sample_media import IGNORED, SPECIAL_TOKEN, Media
from shardplan.graph.graph import Graph
from shardplan.sharding.sample import Sample

Config = dict[str, Any]
TOWER_LAYERS, FEW_HEADS, FEW_PATCHES, FEW_FRAMES, NARROW = 3, 4, 4, 32, 128
SOME_TEXT = 16
_LAYERS = re.compile(r"depth|num_(hidden_|global_)?layers|encoder_layers")
_HEADS = re.compile(r"num_(attention_|key_value_)?heads|encoder_attention_heads")
_WIDTHS = re.compile(r"\w*(hidden|intermediate|embed|ffn|mlp|output|input|projection)_(size|dim)|d_model")
_OUTPUTS = ("out_hidden_size", "output_dim", "text_hidden_size")
_LAYER_NUMBERS = re.compile(r"\w+_(indexes|indices)")
_USUAL_TOKENS = ("bos", "eos", "pad", "decoder")


def small_nested_config(config: Mapping[str, Any], shrink_text: Callable[[Config, int], Config]) -> Config:
    """Returns a config with shallow, narrow towers for small images. `shrink_text` is given the least layers."""
    large = strict_json(read_config(config).to_dict())
    text = large["text_config"]
    crossing = [layer for layer in text.get("cross_attention_layers") or () if isinstance(layer, int)][:1]
    small_text = shrink_text(text, sum(crossing) + 1) | (
        {"cross_attention_layers": crossing} if crossing else {}
    )
    towers = {key: part for key, part in large.items() if key in ("vision_config", "audio_config") and part}
    widths = _Widths(text, small_text)
    small = dict(large)
    for name, tower in towers.items():
        small[name] = _small_tower(tower, widths)
        if name == "vision_config" and type(tower.get("image_size")) is int:
            small |= _for_smaller_images(large, tower["image_size"], small[name]["image_size"])
    first = next(iter(towers.values()), text)
    small |= {key: widths.of(key, value, first) for key, value in large.items() if _is_width(key, value)}
    small |= {"text_config": small_text} | {key: small_text[key] for key in large.keys() & {"vocab_size"}}
    _renumber_tokens(small, small["text_config"]["vocab_size"], {})
    return small


class _Widths:
    """Narrows a tower so that the widths which were equal, or multiples of each other, stay so."""

    def __init__(self, text: Config, small_text: Config) -> None:
        self._text, self._small_text = _width(text), _width(small_text)

    def of(self, key: str, value: int, tower: Config) -> int:
        width, heads = _width(tower), next((tower[key] for key in tower if _HEADS.fullmatch(key)), 1)
        if key != _width_key(tower) and value == self._text:
            return self._small_text
        if value % width == 0:
            return (
                self._small_text
                if key in _OUTPUTS and value == width
                else value // heads * min(heads, FEW_HEADS)
            )
        return self._small_text if key in _OUTPUTS else min(value, NARROW)


def _width_key(config: Config) -> str:
    return next(key for key in ("embed_dim", "hidden_size", "d_model") if key in config)


def _width(config: Config) -> int:
    return int(config[_width_key(config)])


def _is_width(key: str, value: Any) -> bool:
    return type(value) is int and bool(_WIDTHS.fullmatch(key))


def _small_tower(tower: Config, widths: _Widths) -> Config:
    small = dict(tower)
    for key, value in tower.items():
        if _is_width(key, value):
            small[key] = widths.of(key, value, tower)
        elif type(value) is int and _LAYERS.fullmatch(key):
            small[key] = min(value, TOWER_LAYERS)
        elif type(value) is int and _HEADS.fullmatch(key):
            small[key] = min(value, FEW_HEADS)
        elif value and isinstance(value, list) and _LAYER_NUMBERS.fullmatch(key):
            small[key] = [min(value[0], 1)]
        elif value and key.endswith("layer_types"):
            small[key] = value[:TOWER_LAYERS]
    if "max_source_positions" in tower and "n_window" not in tower:
        small["max_source_positions"] = min(tower["max_source_positions"], FEW_FRAMES // 2)
    if type(tower.get("image_size")) is int:
        patches = tower["image_size"] // tower["patch_size"]
        small["image_size"] = tower["patch_size"] * min(patches, FEW_PATCHES)
    return small


def _for_smaller_images(config: Config, side: int, small_side: int) -> Config:
    """Returns the settings outside the tower that follow the size of its images."""
    settings: Config = {}
    if pinpoints := config.get("image_grid_pinpoints"):
        settings["image_grid_pinpoints"] = [
            [math.ceil(n / side) * small_side for n in size] for size in pinpoints
        ]
    if "mm_tokens_per_image" in config:
        settings["mm_tokens_per_image"] = min(config["mm_tokens_per_image"], (FEW_PATCHES // 2) ** 2)
    if "scale_factor" in config:
        settings["scale_factor"] = min(config["scale_factor"], 2)
    return settings


def _renumber_tokens(config: Config, vocabulary: int, renumbered: dict[int, int]) -> None:
    """Gives each token that marks images or audio its own id at the end of the vocabulary."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "text_config":
            _renumber_tokens(value, vocabulary, renumbered)
        elif type(value) is int and SPECIAL_TOKEN.fullmatch(key):
            is_usual = key.startswith(_USUAL_TOKENS)
            config[key] = (
                min(value, 1) if is_usual else renumbered.setdefault(value, vocabulary - 1 - len(renumbered))
            )


def media_like(model: Any, graph: Graph) -> Media:
    """Returns the media of one of the graph's samples, and fits the model's towers as its capture did."""
    return padded_media(base_model(model), _sample_of(base_model(model), graph))[0]


def smaller_media(model: Any, graph: Graph) -> Media:
    """Does the same for a model with smaller towers, which gets at most two small images and a moment of audio."""
    model = base_model(model)
    sample, vision = _sample_of(model, graph), VisionTower(model)
    unit = vision.patch * vision.merge
    smaller = Sample(
        images=sample.images and min(sample.images, 2),
        image_size=vision.own_size or (2 * unit, 3 * unit),
        audio_seconds=0 if sample.audio_seconds == 0 else FEW_FRAMES / FRAMES_A_SECOND,
    )
    return padded_media(model, smaller)[0]


def _sample_of(model: Any, graph: Graph) -> Sample:
    """A graph from a live model does not state its sample, but its inputs show which towers ran."""
    given, used = {node.name for node in graph.sources("input")}, graph.origin.get("sample", {})
    return Sample(
        images=used.get("images", None if VisionTower(model).pixels in given else 0),
        image_size=used.get("image_size"),
        audio_seconds=used.get("audio_seconds", None if AudioTower(model).features in given else 0),
    )


def media_batch(model: Any, graph: Graph, media: Media, batch: int, seq: int = 0) -> dict[str, Tensor]:
    """Makes up a batch for the model's `forward`, of at least `seq` tokens and with room for some text."""
    seq = seq if seq >= media.least_seq else 8 * math.ceil((media.least_seq + SOME_TEXT) / 8)
    inputs = example_inputs(base_model(model), batch, seq, media)
    return inputs | _padding(inputs, graph, (seq + media.least_seq + 1) // 2)


def _padding(inputs: Mapping[str, Tensor], graph: Graph, end: int) -> dict[str, Tensor]:
    """Ends every third sample early, since that is where means go wrong."""
    labels = inputs["labels"]
    if labels.dim() < 2:
        return {}
    is_kept = torch.ones_like(labels)
    is_kept[::3, end:] = 0
    mask = {"attention_mask": is_kept} if "attention_mask" in graph.by_name else {}
    return mask | {"labels": labels.masked_fill(is_kept == 0, IGNORED)}
