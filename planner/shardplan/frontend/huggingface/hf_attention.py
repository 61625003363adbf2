"""Makes transformers trace its attention as real training runs it: no S×S mask and no repeated heads.

Whatever is not recognised here goes through transformers' own dense mask, so that no mask is dropped.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
from shardplan.frontend.ops.attention import fused_attention, restrict

NAME = "shardplan"
_KNOWN_NAMES = """
dropout scaling is_causal softcap position_bias sliding_window position_ids cache_position use_cache
num_items_in_batch return_dict output_hidden_states output_router_logits
"""
_KNOWN = frozenset(_KNOWN_NAMES.split())


@dataclass(frozen=True)
class _Mask:
    """What a mask stands for. It is no tensor, so a model that edits its mask fails, and is then traced as it is."""

    padding: Tensor | None
    causal: bool
    window: int | None = None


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


def compact_mask(arguments: Mapping[str, Any]) -> _Mask | None:
    """What transformers' mask with these arguments stands for, if it is one that fused attention knows."""
    from transformers import masking_utils

    function, padding = arguments["mask_function"], arguments.get("attention_mask")
    if arguments.get("q_offset") or arguments.get("kv_offset"):
        return None
    if function is masking_utils.bidirectional_mask_function:
        return _Mask(padding, causal=False)
    if function is masking_utils.causal_mask_function:
        return _Mask(padding, causal=True)
    return _Mask(padding, causal=True, window=window) if (window := _causal_window(function)) else None


def _mask(**arguments: Any) -> Any:
    from transformers import masking_utils

    dense = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return compact_mask(arguments) or masking_utils.sdpa_mask(**arguments | dense)


def _causal_window(function: Callable[..., Any]) -> int | None:
    from transformers import masking_utils

    model = masking_utils.sliding_window_causal_mask_function(1)
    if getattr(function, "__code__", None) is not model.__code__:
        return None
    parts, expected = (inspect.getclosurevars(f).nonlocals["mask_functions"] for f in (function, model))
    if [getattr(part, "__code__", None) for part in parts] != [part.__code__ for part in expected]:
        return None
    return int(inspect.getclosurevars(parts[0]).nonlocals["sliding_window"])


def unknown_settings(settings: Mapping[str, Any]) -> list[str]:
    """Returns the names of the settings that fused attention would ignore, though they may matter."""
    given = (name for name, item in settings.items() if item is not None and item is not False)
    return [name for name in given if name not in _KNOWN]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if unknown := unknown_settings(rest):
        raise NotImplementedError(f"attention with {', '.join(unknown)}")
    mask, causal, window = None, False, None
    if isinstance(attention_mask, _Mask):
        causal, window = attention_mask.causal, attention_mask.window
        mask = None if attention_mask.padding is None else attention_mask.padding[:, None, None, :]
    elif attention_mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    else:
        mask = attention_mask
    if mask is None:
        mask = position_bias
    elif position_bias is not None:
        mask = position_bias + mask if mask.is_floating_point() else restrict(position_bias, mask)
    result = fused_attention(query, key, value, mask, float(dropout), causal, scaling, window, softcap)
    return result.transpose(1, 2).contiguous(), None
