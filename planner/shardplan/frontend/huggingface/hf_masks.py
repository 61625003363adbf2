"""Reads what one of transformers' masks stands for from the functions that it is composed of."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardplan.frontend.ops.attention import followed_by

MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class CompactMask:
    """A mask as the arguments of fused attention.

    It is no tensor, so a traced model that edits its mask fails, and is then traced as it is. The one edit that it
    allows is `torch.cat` with the mask for further keys.
    """

    padding: Tensor | None = None
    causal: bool = False
    window: int | None = None
    segments: Tensor | None = None
    blocks: Tensor | None = None
    chunk: int | None = None
    is_packed: bool = False
    extra: Tensor | None = None
    """The dense mask for the keys after the sequence's own."""
    dtype: torch.dtype | None = None
    dense: Callable[[], Tensor] | None = None
    """Makes the boolean mask itself."""

    def followed_by(self, extra: Tensor) -> "CompactMask | None":
        is_simple = self.padding is None and self.extra is None and extra.dim() == 4
        return replace(self, extra=extra) if is_simple else None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dims = (*args[1:], *(kwargs or {}).values())
        if function is not torch.cat or len(args[0]) != 2 or dims not in ((-1,), (3,)):
            return NotImplemented
        own, extra = args[0]
        if not isinstance(extra, Tensor) or own.dense is None or own.extra is not None:
            return NotImplemented
        return own.followed_by(extra) or followed_by(extra, own.dense())


def compact_mask(arguments: Mapping[str, Any]) -> CompactMask | None:
    """What transformers' mask with these arguments stands for, if it is one that fused attention knows."""
    from transformers import masking_utils as masks

    if arguments.get("q_offset") or arguments.get("kv_offset"):
        return None
    function, documents, positions, blocks = arguments["mask_function"], None, None, None
    if packed := _joined(function, masks.and_masks, masks.packed_sequence_mask_function):
        function, documents = packed[0], packed[1]["packed_sequence_mask"]
    if overlaid := _joined(function, masks.or_masks, masks.blockwise_overlay):
        function, blocks = overlaid[0], overlaid[1]["block_sequence_ids"]
    if remapped := _closure(function, masks.remap_positions_for_packed_sequence):
        function, positions = remapped["mask_function"], remapped["position_ids"]
    # Within a document, positions are as far apart as places. That holds for nothing else that they may index.
    if (mask := _local_mask(function, positions, arguments)) is None or (positions is None) != (
        documents is None
    ):
        return None
    if mask.blocks is not None and positions is not None:
        return None
    if blocks is not None:
        if mask.window or mask.chunk or mask.blocks is not None:  # these blocks would reach beyond it
            return None
        mask = replace(mask, blocks=blocks)
    if documents is not None:  # a document's neighbouring chunks differ in their parity
        segments = documents if mask.segments is None else 2 * documents + mask.segments % 2
        mask = replace(mask, segments=segments, is_packed=True)
    is_by_token = mask.segments is not None or mask.blocks is not None or (mask.window and not mask.causal)
    if is_by_token and arguments["q_length"] != arguments["kv_length"]:
        return None
    return replace(mask, padding=arguments.get("attention_mask"), dtype=arguments.get("dtype"))


def _local_mask(
    function: MaskFunction, positions: Tensor | None, arguments: Mapping[str, Any]
) -> CompactMask | None:
    """Reads a causal or a bidirectional mask, with at most one window or one size of chunks."""
    from transformers import masking_utils as masks

    if function is masks.bidirectional_mask_function or function is masks.causal_mask_function:
        return CompactMask(causal=function is masks.causal_mask_function)
    if overlaid := _joined(function, masks.or_masks, masks.blockwise_overlay):
        is_causal = overlaid[0] is masks.causal_mask_function
        return CompactMask(causal=True, blocks=overlaid[1]["block_sequence_ids"]) if is_causal else None
    for overlay in (
        masks.sliding_window_overlay,
        masks.sliding_window_bidirectional_overlay,
        masks.chunked_overlay,
    ):
        if (found := _joined(function, masks.and_masks, overlay)) is None:
            continue
        inner, settings = _local_mask(found[0], positions, arguments), found[1]
        if inner is None or inner.window or inner.chunk:
            return None
        if overlay is masks.sliding_window_overlay:
            return replace(inner, window=int(settings["sliding_window"])) if inner.causal else None
        if overlay is masks.sliding_window_bidirectional_overlay:
            return None if inner.causal else replace(inner, window=int(settings["sliding_window"]) + 1)
        padding, chunk = settings["left_padding"], int(settings["chunk_size"])
        if positions is None:
            positions = torch.arange(arguments["q_length"], device=padding.device)
        return replace(inner, segments=(positions - padding[:, None]) // chunk, chunk=chunk)
    return None


def _closure(function: MaskFunction, maker: Any) -> Mapping[str, Any] | None:
    """Returns the arguments with which `maker` made this function, if it did."""
    is_made = any(getattr(function, "__code__", None) is code for code in maker.__code__.co_consts if code)
    return inspect.getclosurevars(function).nonlocals if is_made else None


def _joined(function: MaskFunction, join: Any, maker: Any) -> tuple[MaskFunction, Mapping[str, Any]] | None:
    """For `join(other, maker(...))` in either order, returns the other function and the maker's arguments."""
    parts = (_closure(function, join) or {}).get("mask_functions", ())
    for one, other in (parts, parts[::-1]) if len(parts) == 2 else ():
        if settings := _closure(one, maker):
            return other, settings
    return None
