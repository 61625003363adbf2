"""Makes transformers trace its attention as real training runs it: no S×S mask and no repeated heads.

Whatever is not recognised here goes through transformers' own dense mask, so that no mask is dropped.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.huggingface import (
    collecting_for_one_trace,
    intercepting_packing,
    takes_attention_function,
    using_attention,
)
from shardplan.compat.patches import replaced
from shardplan.frontend.huggingface.hf_masks import CompactMask, compact_mask
from shardplan.frontend.ops.attention import fused_attention, restrict

NAME = "shardplan"
_KNOWN_NAMES = """
dropout scaling is_causal softcap position_bias sliding_window position_ids cache_position use_cache
num_items_in_batch return_dict output_hidden_states output_router_logits s_aux
cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx
"""
_KNOWN = frozenset(_KNOWN_NAMES.split())


def hugging_face_parts(model: torch.nn.Module) -> list[Any]:
    if "transformers" not in sys.modules:
        return []
    from transformers import PreTrainedModel

    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]


@contextmanager
def training_attention(model: torch.nn.Module, *, compact: bool, packed: bool) -> Iterator[None]:
    """Turns the key-value cache off and, if `compact`, attention into one operator, for one trace."""
    with ExitStack() as stack:
        parts = hugging_face_parts(model)
        for config in {id(part.config): part.config for part in parts}.values():
            if getattr(config, "use_cache", False):
                stack.enter_context(replaced(config, "use_cache", False))
        if parts:
            stack.enter_context(collecting_for_one_trace(model, parts))
        if parts and compact:
            from transformers import AttentionInterface, AttentionMaskInterface

            AttentionInterface.register(NAME, attention)
            AttentionMaskInterface.register(NAME, _mask)
            for part in filter(takes_attention_function, parts):
                stack.enter_context(using_attention(part.config, NAME))
            if not packed:  # a trace cannot see that positions made by the model are one sequence
                stack.enter_context(intercepting_packing(lambda find, positions: None))
        yield


def _mask(**arguments: Any) -> Any:
    from transformers import masking_utils

    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def dense() -> Any:
        """A closure, since a layer whose arguments hold a config equals no other, and is never copied."""
        return masking_utils.sdpa_mask(**arguments | always)

    return replace(mask, dense=dense) if (mask := compact_mask(arguments)) else dense()


def unknown_settings(settings: Mapping[str, Any]) -> list[str]:
    """Returns the names of the settings that fused attention would ignore, though they may matter."""
    given = (name for name, item in settings.items() if item is not None and item is not False)
    return [name for name in given if name not in _KNOWN]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CompactMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if unknown := unknown_settings(rest):
        raise NotImplementedError(f"attention with {', '.join(unknown)}")
    if isinstance(attention_mask, CompactMask):
        known = attention_mask
        mask = known.extra if known.padding is None else known.padding[:, None, None, :]
    else:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        known, mask = CompactMask(causal=attention_mask is None and bool(is_causal)), attention_mask
    if position_bias is not None and known.extra is not None:
        raise NotImplementedError("attention with a position bias and further keys")
    if mask is None:
        mask = position_bias
    elif position_bias is not None:
        mask = position_bias + mask if mask.is_floating_point() else restrict(position_bias, mask)
    result = fused_attention(
        *(query, key, value, mask, float(dropout), known.causal, scaling, known.window, softcap),
        sinks=s_aux,
        segments=known.segments,
        blocks=known.blocks,
        extra_keys=known.extra is not None,
        segment_length=known.chunk,
        document_length=0 if known.is_packed else None,
    )
    return result.transpose(1, 2).contiguous(), None
