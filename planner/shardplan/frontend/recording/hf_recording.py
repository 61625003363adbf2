"""While a transformers model is recorded, its attention and its experts become single operators.

The model keeps its own attention implementation and makes its own masks. A mask only carries a note of what it
stands for, so code that reads or changes it is still right.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.compat.huggingface import (
    attention_implementation,
    intercepting_interfaces,
    intercepting_packing,
    takes_attention_function,
    using_attention,
)
from shardplan.compat.modules import call_with_hooks
from shardplan.compat.patches import replaced
from shardplan.frontend.huggingface import hf_attention, hf_experts
from shardplan.frontend.huggingface.hf_masks import CompactMask, compact_mask
from shardplan.frontend.recording.handles import Handle
from shardplan.frontend.recording.recorder import Recorder, recording
from shardplan.frontend.recording.tape import INPUTS
from shardplan.frontend.recording.towers.patch_attention import attending_by_segments
from shardplan.frontend.scans.hf_scans import whole_scans


class Transformers:
    """The patches of transformers for one forward pass of a model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parts = {id(part): part for part in hf_attention.hugging_face_parts(model)}
        self._compact = {id(part.config) for part in self._parts.values() if takes_attention_function(part)}
        self._implementations: dict[int, str] = {}
        self._hides_packing = False
        self._scans = partial(whole_scans, model, _is_on_tape, self._documents)
        self._numbered: dict[int, tuple[Tensor, str, Tensor]] = {}
        self._document_ends: Tensor | None = None

    def call(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Of transformers' implementations, only flash attention reads `cu_seq_lens_q`."""
        is_flash = id(module) in self._parts and "flash" in self._implementations.get(id(module.config), "")
        if not is_flash or kwargs.get("cu_seq_lens_q") is None:
            return self._without_cache(module, args, kwargs)
        with replaced(self, "_document_ends", kwargs["cu_seq_lens_q"]):
            return self._without_cache(module, args, kwargs)

    def _without_cache(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Training keeps no key-value cache unless asked: with one, transformers does not look for packing."""
        caches = id(module) in self._parts and module.training and getattr(module.config, "use_cache", False)
        asked = kwargs.get("use_cache") is not None or kwargs.get("past_key_values") is not None
        if not caches or asked or _checkpoints(module):
            return call_with_hooks(module, *args, **kwargs)
        hides_packing = "flash" not in self._implementations[id(module.config)]
        with replaced(self, "_hides_packing", hides_packing), replaced(module.config, "use_cache", False):
            return call_with_hooks(module, *args, **kwargs)

    @contextmanager
    def patched(self) -> Iterator[None]:
        configs = {id(part.config): part.config for part in self._parts.values()}
        self._implementations = {key: attention_implementation(config) for key, config in configs.items()}
        with ExitStack() as stack:
            for key, config in configs.items():
                if "flash" in self._implementations[key] or "flex" in self._implementations[key]:
                    stack.enter_context(using_attention(config, "eager"))
            if self._parts:
                stack.enter_context(attending_by_segments(self._model))
                attention, experts = (
                    partial(_wrap, self._attention),
                    partial(_wrap, hf_experts.experts_or_stock),
                )
                stack.enter_context(intercepting_interfaces(attention, experts, _wrap_mask))
                stack.enter_context(intercepting_packing(self._packing))
            stack.enter_context(self._scans())
            yield

    def _packing(self, find: Callable[[Tensor], Any], positions: Tensor) -> Any:
        if self._hides_packing and recording():
            return None
        if self._document_ends is not None:
            return self._documents(self._document_ends, positions)
        recorder = recording()
        if (
            not recorder
            or type(positions) is not Handle
            or not recorder.tape.depends_of([positions.value]) & INPUTS
        ):
            return find(positions)
        recorder.packs = True
        # A batch whose samples happen to be one document each keeps the graph of those that are packed.
        if find(positions) is None and bool(positions[:, 0].any()):
            return None
        return (positions.diff(prepend=positions[:, :1]) != 1).cumsum(-1)

    def _documents(self, ends: Tensor, tokens: Tensor) -> Tensor:
        """Numbers each token's document. Unlike `ends`, the result has a size that does not depend on the documents."""

        def numbered() -> Tensor:
            places = torch.arange(tokens.numel(), device=ends.device, dtype=ends.dtype)
            return torch.searchsorted(ends, places, right=True).view(tokens.shape)

        recorder = recording()
        if recorder is None or recorder.eager is not None or type(ends) is Handle:
            return numbered().to(tokens.device)
        with recorder.paused():
            if id(ends) not in self._numbered:  # attention and every scan share one input
                self._numbered[id(ends)] = ends, f"documents{len(self._numbered) or ''}", numbered()
            return recorder.input(*self._numbered[id(ends)][1:])

    def _attention(
        self, stock: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        mask: Any = args[0] if args else kwargs.get("attention_mask")
        settings = {name: item for name, item in kwargs.items() if name != "attention_mask"}
        recorder, is_eager = recording(), "eager" in stock.__name__
        # A sink takes the attention of a query that sees no key, and only eager attention knows sinks.
        has_sinks = settings.get("s_aux") is not None
        is_noted = (
            recorder is not None and _is_noted(recorder, mask) and (has_sinks or not vars(mask)["blinds"])
        )
        if (
            recorder is None
            or len(args) > 1
            or query.dim() != 4
            or query.shape[2] == 1
            or id(getattr(module, "config", None)) not in self._compact
            or hf_attention.unknown_settings(settings)
            or (
                mask is not None and not (is_noted or has_sinks)
                if is_eager
                else settings.get("softcap") or has_sinks
            )
        ):
            return stock(module, query, key, value, *args, **kwargs)
        # Its probabilities are dead code, unless something reads them.
        weights = stock(module, query, key, value, *args, **kwargs)[1] if is_eager else None
        if is_noted:
            mask = vars(mask)["note"] or mask
        elif type(mask) is Handle and mask.shape[-1] > query.shape[2] and "position_bias" not in settings:
            mask = _with_extra_keys(recorder, mask) or mask
        if is_eager:
            settings |= {"is_causal": False, "dropout": settings.get("dropout", 0.0) * module.training}
        return hf_attention.attention(module, query, key, value, mask, **settings)[0], weights


def _is_noted(recorder: Recorder, mask: Any) -> bool:
    tape = recorder.tape
    return isinstance(mask, Handle) and "note" in vars(mask) and tape.storages[mask.value] not in tape.written


def _with_extra_keys(recorder: Recorder, mask: Handle) -> CompactMask | None:
    """Recognises `torch.cat([noted, extra], -1)`."""
    tape = recorder.tape
    step = next((step for step in reversed(tape.steps) if mask.value in step.entry.results), None)
    if step is None or step.entry.function is not torch.cat or list(step.numbers) not in ([-1], [3]):
        return None
    if len(step.entry.operands) != 2 or any(
        tape.storages[v] in tape.written for v in (*step.entry.operands, mask.value)
    ):
        return None
    with recorder.paused():
        own, extra = map(recorder.handle, step.entry.operands)
    note: CompactMask | None = vars(own).get("note")
    return note.followed_by(extra) if note and own.dtype == extra.dtype else None


def _checkpoints(model: nn.Module) -> bool:
    return any(getattr(part, "gradient_checkpointing", False) is True for part in model.modules())


def _is_on_tape() -> bool:
    return (recorder := recording()) is not None and recorder.eager is None


def _wrap(wrapper: Any, function: Any) -> Any:
    """A function that the user registered or patched in stays as it is."""
    is_stock = str(getattr(function, "__globals__", {}).get("__name__")).startswith("transformers.")
    return partial(wrapper, function) if is_stock and _is_on_tape() else function


def _wrap_mask(implementation: str, make: Any) -> Any:
    return partial(_mask, make, implementation) if implementation in ("sdpa", "eager") else make


def _mask(make: Callable[..., Any], implementation: str, **arguments: Any) -> Any:
    note, padding = compact_mask(arguments) if _is_on_tape() else None, arguments.get("attention_mask")
    # No tape holds `torch.vmap`, and the functions that a note can stand for broadcast without it.
    mask = make(**arguments | {"use_vmap": False} if note else arguments)
    is_whole = type(mask) is Handle and (padding is None or (note and padding.shape[-1] == mask.shape[-1]))
    if is_whole and _is_on_tape():
        blinds = padding is not None and implementation == "eager" and not _sees_a_key(note)
        vars(mask).update(note=note, blinds=blinds)
    return mask


def _sees_a_key(mask: Any) -> bool:
    """Whether every query does. One that does not attends to all alike in eager attention, unlike in a fused kernel."""
    if mask.segments is not None or (mask.window and not mask.causal):
        return bool(mask.padding.all())
    seen = mask.padding.cumsum(-1)
    if mask.window and mask.window < seen.shape[-1]:
        seen = seen - nn.functional.pad(seen, (mask.window, -mask.window))
    return bool((seen if mask.causal else seen[:, -1]).all())
