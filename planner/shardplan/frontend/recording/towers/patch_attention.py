"""Attention over the patches of all images in a row, as one operator in place of a loop over images or windows."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from shardplan.compat.huggingface import attention_implementation, using_attention
from shardplan.compat.patches import replaced
from shardplan.frontend.ops.attention import fused_attention

NAME = "shardplan_flash"
"""transformers' towers pass `cu_seqlens` on, and do not loop, if the implementation has `flash` in its name."""
_OTHER_ATTENTION = "softcap", "sliding_window", "s_aux", "window_size"


def patch_attention(
    query: Tensor, key: Tensor, value: Tensor, ends: Tensor, dropout: float, scale: float | None
) -> Tensor:
    """Attention over `[1, heads, patches, width]`, within the segments that `ends` marks as `cu_seqlens` does."""
    if has_torch_function((query,)) and not torch.compiler.is_exporting():
        return handle_torch_function(patch_attention, (query,), query, key, value, ends, dropout, scale)
    places = torch.arange(query.shape[2], device=query.device)
    segments = torch.bucketize(places, ends.to(places), right=True)[None]
    return fused_attention(query, key, value, None, dropout, False, scale, None, None, segments=segments)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cu_seq_lens_q: Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    result = patch_attention(query, key, value, cu_seq_lens_q, float(dropout), scaling)
    return result.transpose(1, 2).contiguous(), None


@cache
def _words_of(kind: Any) -> frozenset[Any]:
    """The constants, keywords and names in the `forward` of one of transformers' modules."""
    forward = inspect.unwrap(kind.forward)
    code = getattr(forward, "__code__", None)
    if code is None or not forward.__module__.startswith("transformers."):
        return frozenset()
    keywords = (name for each in code.co_consts for name in (each if type(each) is tuple else [each]))
    return frozenset((*keywords, *(name for name in code.co_names if name not in _OTHER_ATTENTION)))


def _segment_readers(module: Any) -> list[Any]:
    """The modules to switch, if this one has the segments for a variable-length kernel, and else a loop or a mask.

    It is an attention layer, or a tower that hands the segments to its layers.
    """
    words = _words_of(module.__class__)
    if not {"is_flash_attention_requested", "cu_seq_lens_q"} <= words:
        return []
    layers = [each for each in module.modules() if "ALL_ATTENTION_FUNCTIONS" in _words_of(each.__class__)]
    is_plain = (
        vars(layer).get("config") is module.config and _words_of(layer.__class__).isdisjoint(_OTHER_ATTENTION)
        for layer in layers
    )
    return list(dict.fromkeys([module, *layers])) if layers and all(is_plain) else []


@contextmanager
def attending_by_segments(model: nn.Module) -> Iterator[None]:
    """Makes each such layer call `patch_attention`, unless its attention is the user's own function."""
    with ExitStack() as stack:
        configs: dict[int, Any] = {}
        for module in model.modules():
            config = vars(module).get("config")
            if config is None or not (readers := _segment_readers(module)):
                continue
            if attention_implementation(config) in ("sdpa", "eager"):
                if id(config) not in configs:  # a copy, since other layers may share the config
                    from transformers import AttentionInterface

                    AttentionInterface.register(NAME, _attention)
                    configs[id(config)] = copy.copy(config)
                    stack.enter_context(using_attention(configs[id(config)], NAME))
                for reader in readers:
                    stack.enter_context(replaced(reader, "config", configs[id(config)]))
        yield
