"""Attention that no kernel takes as a whole: blocks of queries, each with a dense mask, which backward repeats."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardplan.compat.dispatch import FakeTensor
from shardplan.frontend.ops.attention import attend
from shardplan.runtime.ops.attention import tiles
from shardplan.runtime.ops.attention.sight import Sight, Spans, on_host
from shardplan.runtime.ops.interpreter import Operands
from shardplan.runtime.ops.randomness import current_state, restored

_EVERY = slice(None)


def _seen(sight: Sight, samples: range, rows: range, blocks: Tensor | None) -> range:
    """Returns the least range that has all the keys which these queries see."""
    pieces = [keys for _, keys in sight.pieces(samples.start, rows, range(sight.length))] or [range(0)]
    start, stop = pieces[0].start, pieces[-1].stop
    if blocks is not None and not isinstance(blocks, FakeTensor):
        numbers = on_host(blocks)
        for row in numbers if len(numbers) == 1 else numbers[tiles.as_slice(samples)]:
            own = row[tiles.as_slice(rows)]
            stop = int(np.flatnonzero(np.isin(row, own[own >= 0])).max(initial=stop - 1)) + 1
    return range(start, stop)


def _broadcast(tensor: Tensor | None, *places: Any) -> tuple[Any, ...]:
    """Returns the index into the last dimensions of a tensor, of which any may be missing or broadcast."""
    sizes = () if tensor is None else tensor.shape[::-1]
    return ..., *reversed(
        [place if size > 1 else _EVERY for place, size in zip(places[::-1], sizes, strict=False)]
    )


def _blocks(tensors: Operands, sight: Sight, spans: Spans) -> Iterator[tuple[list[Any], Tensor]]:
    """Yields, for each block of queries, the index into each tensor and the block's positions among its keys."""
    query, key, value, mask, _, segments, blocks = tensors
    device, groups = query.device, sight.groups(len(query))
    for group in groups:
        samples, row = tiles.as_slice(group) if len(groups) > 1 else _EVERY, 0
        for start, length in spans:
            for first in range(start, start + length, tiles.BLOCK):
                size = min(tiles.BLOCK, start + length - first)
                rows, row = slice(row, row + size), row + size
                seen = _seen(sight, group, range(first, first + size), blocks)
                own = tiles.as_slice(seen)
                keys: slice | Tensor = own
                if has_extra := sight.length < key.shape[-2]:
                    ends = (seen.start, seen.stop), (sight.length, key.shape[-2])
                    keys = torch.cat([torch.arange(*each, device=device) for each in ends])
                places = [
                    _broadcast(query, samples, _EVERY, rows, _EVERY),
                    *(_broadcast(each, samples, _EVERY, keys, _EVERY) for each in (key, value)),
                    _broadcast(mask, samples, _EVERY, rows, _EVERY if has_extra else own),
                    ...,
                    *(_broadcast(each, samples, own) for each in (segments, blocks)),
                ]
                yield places, torch.arange(first - seen.start, first - seen.start + size, device=device)


def _parts(tensors: Operands, places: list[Any]) -> list[Any]:
    return [None if t is None else t[place].detach() for t, place in zip(tensors, places, strict=True)]


class Blockwise(torch.autograd.Function):
    """Keys that no query of a block sees are skipped."""

    @staticmethod
    def forward(context: Any, sight: Sight, spans: Spans, attrs: dict[str, Any], *tensors: Any) -> Any:
        query, _, value, *_ = tensors
        if isinstance(query, FakeTensor) and not attrs.get("softcap"):
            attrs = attrs | {"dropout_p": 0.0}  # only on the CPU does it make torch build the scores
        context.sight, context.spans, context.attrs = sight, spans, attrs
        context.random = current_state(query.device) if attrs.get("dropout_p") else None
        shape = [*query.shape[:-1], value.shape[-1]]
        # Heads lie next to each other, as a fused kernel writes them.
        order = [0, 2, 1, 3] if query.dim() == 4 else list(range(query.dim()))
        result = query.new_empty([shape[dim] for dim in order]).permute(order)
        for places, positions in _blocks(tensors, sight, spans):
            result[places[0]] = attend(*_parts(tensors, places), **attrs, positions=positions)
        context.save_for_backward(*tensors, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = context.saved_tensors[:-1], context.needs_input_grad[3:]
        wanted = [slot for slot, need in enumerate(needs) if need]
        totals = {slot: torch.zeros_like(tensors[slot]) for slot in wanted}
        with restored(gradient.device, context.random):
            for places, positions in _blocks(tensors, context.sight, context.spans):
                parts = _parts(tensors, places)
                leaves = [parts[slot].requires_grad_() for slot in wanted]
                with torch.enable_grad():
                    result = attend(*parts, **context.attrs, positions=positions)
                gradients = torch.autograd.grad(result, leaves, gradient[places[0]])
                for slot, part in zip(wanted, gradients, strict=True):
                    totals[slot][places[slot]] += part
                del result, gradients, part
        return None, None, None, *(totals.get(slot) for slot in range(len(tensors)))
