"""The forms in which transformers' language models take audio."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

USUAL_SECONDS = 30.0
FRAMES_A_SECOND = 100
"""Mel spectrograms have a frame every 10 ms."""
USUAL_SAMPLING_RATE = 16_000
_FEATURES = ("input_features", "audio_input_features", "input_values")
_MASKS = ("feature_attention_mask", "input_features_mask", "input_values_mask", "padding_mask")
_BINS = ("num_mel_bins", "feature_size", "input_feat_size", "input_size", "input_dim")


class AudioTower:
    """What a model's config and `forward` say of its audio."""

    def __init__(self, model: Any) -> None:
        self._arguments = frozenset(inspect.signature(model.forward).parameters)
        self.features = next((name for name in _FEATURES if name in self._arguments), "")
        parts = (getattr(model.config, name, None) for name in ("audio_config", "encoder_config"))
        self._config = next((part for part in parts if part is not None), model.config)

    def _setting(self, *names: str) -> int | None:
        return next(filter(None, (getattr(self._config, name, None) for name in names)), None)

    def tensors(self, seconds: float) -> Iterator[dict[str, Tensor]]:
        """Yields one sample's tensors, in each shape that models use. A batch joins them along dimension 0."""
        if self.features == "input_values":
            length = math.ceil(seconds * (self._setting("sampling_rate") or USUAL_SAMPLING_RATE))
            for shape in ((1, length), (1, 1, length)):
                yield self._masked(shape, length, length)
            return
        if frame := self._setting("audio_embed_dim"):  # the sound itself, in frames that become a token each
            frames = math.ceil(seconds * USUAL_SAMPLING_RATE / frame)
            yield self._masked((1, frames, frame), frames, frames)
        frames, bins = math.ceil(seconds * FRAMES_A_SECOND), self._setting(*_BINS) or 128
        if stacked := self._setting("num_stacked_frames"):  # neighbouring stacks share a frame
            frames, bins = math.ceil(frames / max(stacked - 1, 1)), bins * stacked
        if self._setting("input_dim"):  # pairs of frames; the mask is of tokens, and may be left out
            yield {self.features: torch.empty(1, frames // 2, bins, device="meta")}
        # Whisper's encoder takes whole windows only, and halves their frames.
        window = 2 * (self._setting("n_window", "max_source_positions") or 0)
        if window and not self._setting("n_window"):
            yield self._masked((math.ceil(frames / window), bins, window), window, frames)
        padded = math.ceil(frames / window) * window if window else frames
        yield self._masked((1, bins, padded), padded, frames)
        yield self._masked((1, frames, bins), frames, frames)

    def _masked(self, shape: tuple[int, ...], length: int, heard: int) -> dict[str, Tensor]:
        """Returns features with rows of `length` frames, and a mask of the `heard` frames that are not padding."""
        tensors = {self.features: torch.empty(shape, device="meta")}
        if mask := next((name for name in _MASKS if name in self._arguments), None):
            tensors[mask] = (torch.arange(shape[0] * length) < heard).view(-1, length)
        if "chunk_sample_lengths" in self._arguments:
            tensors["chunk_sample_lengths"] = torch.tensor([heard * USUAL_SAMPLING_RATE // FRAMES_A_SECOND])
        if "audio_embed_sizes" in self._arguments:
            tensors["audio_embed_sizes"] = torch.tensor(
                [math.ceil(heard / (self._setting("time_reduction") or 1))]
            )
        return tensors
