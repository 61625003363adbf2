"""Attention on some of the heads, or some of the queries."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import FakeTensor
from shardplan.frontend.ops.attention import attend, lacks_grouped_kernel
from shardplan.graph.ops.work import is_zigzag
from shardplan.resharding import chunk_sizes
from shardplan.runtime.comm.edges import apply, mirror
from shardplan.runtime.ops.interpreter import Operands
from shardplan.runtime.ops.local_operator import LocalOperator
from shardplan.runtime.ops.randomness import current_state, restored
from shardplan.runtime.ops.ring_attention import ring_attention

BLOCK = 512
"""Queries at a time, where no fused kernel applies and the whole score matrix would be too large."""

Spans = list[tuple[int, int]]
"""The positions of the queries among the keys, as runs with a start and a length."""


def attention(
    work: LocalOperator, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    if work.routing_axes:
        return ring_attention(work, query, key, value)
    attrs = {name: item for name, item in work.call.attrs.items() if name != "enable_gqa"}
    if work.axes_of("g"):
        key, value = _heads_for(work, query, key, value)
    axes, length = work.axes_of("s"), query.shape[-2]
    spans = [(work.start(0, query.dim() - 2), length)]
    parts = tuple(work.groups.mesh_shape[axis] for axis in axes)
    if not axes or len(set(chunk_sizes(work.whole.shape[-2], parts))) > 1 or not is_zigzag(work.call):
        return _attend(query, key, value, mask, spans, attrs)
    # Later queries see more keys. With one early and one late half, every rank has the same work.
    half, start = length // 2, spans[0][0]
    spans = [(start, half), (work.whole.shape[2] - start - half, half)]

    def swapped(tensor: Tensor) -> Tensor:
        early, late = tensor.transpose(1, 2).split(half, 1)
        return torch.cat([early, mirror(late, axes, work.groups)], 1).transpose(1, 2)

    return swapped(_attend(swapped(query), key, value, mask, spans, attrs))


def _heads_for(work: LocalOperator, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the key and value heads that this rank's query heads read."""
    group, first, offset = work.factoring.sizes["g"], work.start(0, 1), work.start(1, 1)
    heads = [head // group - offset for head in range(first, first + query.shape[1])]
    distinct = sorted(set(heads))
    if heads and all(heads.count(head) * len(distinct) == len(heads) for head in distinct):
        return key.narrow(1, heads[0], len(distinct)), value.narrow(1, heads[0], len(distinct))
    picked = torch.tensor(heads, dtype=torch.int64, device=key.device)
    return key.index_select(1, picked), value.index_select(1, picked)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spans: Spans, attrs: dict[str, Any]
) -> Tensor:
    from_start = not attrs.get("is_causal") or spans == [(0, query.shape[-2])]
    if not query.numel():
        attrs = attrs | {"unfused": True}
    windowed = (attrs.get("window") or key.shape[-2]) < key.shape[-2]
    is_causal = bool(attrs.get("is_causal"))
    is_plain = from_start and not windowed and not attrs.get("softcap") and (mask is None or not is_causal)
    # In one call, backward would keep a copy of the keys and values for each query head. Blocks keep none.
    would_copy = lacks_grouped_kernel(query, key, value, mask, is_causal)
    is_one_kernel = is_plain and not would_copy
    if isinstance(query, FakeTensor) and is_one_kernel and query.dim() == 4 and not attrs.get("unfused"):
        # What a GPU would allocate: on the CPU, dropout makes torch build the whole score matrix.
        fused: Tensor = apply(_Blockwise, [], attrs, query, key, value, mask)
        return fused
    is_small = query.shape[-2] <= BLOCK and len(spans) == 1 and key.shape[-2] <= BLOCK
    if attrs.get("unfused") or is_one_kernel or (is_small and not would_copy):
        positions = None if from_start else torch.arange(spans[0][1], device=query.device) + spans[0][0]
        if len(spans) > 1:
            positions = torch.cat([torch.arange(size, device=query.device) + start for start, size in spans])
        return attend(query, key, value, mask, **attrs, positions=positions)
    result: Tensor = apply(_Blockwise, spans, attrs, query, key, value, mask)
    return result


def _blocks(tensors: Operands, spans: Spans, attrs: dict[str, Any]) -> Iterator[tuple[list[Any], Tensor]]:
    """Yields, for each block of queries, the index into each tensor and the block's positions among its keys."""
    query, key, _, mask = tensors
    row = 0
    for start, length in spans:
        for first in range(start, start + length, BLOCK):
            size = min(BLOCK, start + length - first)
            rows, row = slice(row, row + size), row + size
            high = min(first + size, key.shape[-2]) if attrs.get("is_causal") else key.shape[-2]
            low = max(0, first - attrs["window"] + 1) if attrs.get("is_causal") and attrs.get("window") else 0
            keys, every = slice(low, high), slice(None)
            mask_sizes = () if mask is None else mask.shape[::-1]
            in_mask = [part if n > 1 else every for part, n in zip((keys, rows), mask_sizes, strict=False)]
            places = [(..., rows, every), (..., keys, every), (..., keys, every), (..., *reversed(in_mask))]
            yield places, torch.arange(first - low, first - low + size, device=query.device)


def _parts(tensors: Operands, places: list[Any]) -> list[Any]:
    return [None if t is None else t[place].detach() for t, place in zip(tensors, places, strict=True)]


class _Blockwise(torch.autograd.Function):
    """Attention by blocks of queries, which backward computes again. Keys that a block cannot see are skipped."""

    @staticmethod
    def forward(context: Any, spans: Spans, attrs: dict[str, Any], *tensors: Any) -> Any:
        query, _, value, _ = tensors
        context.spans, context.attrs = spans, attrs
        context.random = current_state(query.device) if attrs.get("dropout_p") else None
        shape = [*query.shape[:-1], value.shape[-1]]
        # Heads lie next to each other, as a fused kernel writes them.
        order = [0, 2, 1, 3] if query.dim() == 4 else list(range(query.dim()))
        result = query.new_empty([shape[dim] for dim in order]).permute(order)
        for places, positions in _blocks(tensors, spans, attrs):
            result[places[0]] = attend(*_parts(tensors, places), **attrs, positions=positions)
        context.save_for_backward(*tensors, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = context.saved_tensors[:4], context.needs_input_grad[2:]
        wanted = [slot for slot in range(4) if needs[slot]]
        totals = {slot: torch.zeros_like(tensors[slot]) for slot in wanted}
        with restored(gradient.device, context.random):
            for places, positions in _blocks(tensors, context.spans, context.attrs):
                parts = _parts(tensors, places)
                leaves = [parts[slot].requires_grad_() for slot in wanted]
                with torch.enable_grad():
                    result = attend(*parts, **context.attrs, positions=positions)
                gradients = torch.autograd.grad(result, leaves, gradient[places[0]])
                for slot, part in zip(wanted, gradients, strict=True):
                    totals[slot][places[slot]] += part
        return None, None, *(totals.get(slot) for slot in range(4))
