"""Attention on some of the heads, or some of the queries."""

from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import FakeTensor
from shardplan.frontend.ops.attention import attend, lacks_grouped_kernel
from shardplan.graph.ops.work import is_zigzag
from shardplan.resharding import chunk_sizes
from shardplan.runtime.comm.edges import apply, mirror
from shardplan.runtime.ops.attention import tiles
from shardplan.runtime.ops.attention.blockwise import Blockwise
from shardplan.runtime.ops.attention.sight import Sight, Spans
from shardplan.runtime.ops.attention.tiled import Tiled, suits_tiles
from shardplan.runtime.ops.interpreter import Operands
from shardplan.runtime.ops.local_operator import LocalOperator
from shardplan.runtime.ops.ring_attention import ring_attention


def attention(
    work: LocalOperator, query: Tensor, key: Tensor, value: Tensor, *given: Tensor | None
) -> Tensor:
    mask, sinks, segments, blocks = [*given, None, None, None, None][:4]
    if work.routing_axes:
        return ring_attention(work, query, key, value, sinks, segments)
    attrs = {name: item for name, item in work.call.attrs.items() if name != "enable_gqa"}
    if work.axes_of("g"):
        key, value = _heads_for(work, query, key, value)
    rest = key, value, mask, sinks, segments, blocks
    axes, length = work.axes_of("s"), query.shape[-2]
    spans = [(work.start(0, query.dim() - 2), length)]
    parts = tuple(work.groups.mesh_shape[axis] for axis in axes)
    if not axes or len(set(chunk_sizes(work.whole.shape[-2], parts))) > 1 or not is_zigzag(work.call):
        return attend_locally([query, *rest], spans, attrs)
    # Later queries see more keys. With one early and one late half, every rank has the same work.
    half, start = length // 2, spans[0][0]
    spans = [(start, half), (work.whole.shape[2] - start - half, half)]

    def swapped(tensor: Tensor) -> Tensor:
        early, late = tensor.transpose(1, 2).split(half, 1)
        return torch.cat([early, mirror(late, axes, work.groups)], 1).transpose(1, 2)

    return swapped(attend_locally([swapped(query), *rest], spans, attrs))


def _heads_for(work: LocalOperator, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the key and value heads that this rank's query heads read."""
    group, first, offset = work.factoring.sizes["g"], work.start(0, 1), work.start(1, 1)
    heads = [head // group - offset for head in range(first, first + query.shape[1])]
    distinct = sorted(set(heads))
    if heads and all(heads.count(head) * len(distinct) == len(heads) for head in distinct):
        return key.narrow(1, heads[0], len(distinct)), value.narrow(1, heads[0], len(distinct))
    picked = torch.tensor(heads, dtype=torch.int64, device=key.device)
    return key.index_select(1, picked), value.index_select(1, picked)


def attend_locally(operands: Operands, spans: Spans, attrs: dict[str, Any]) -> Tensor:
    """Computes attention of the queries at `spans` in one kernel, in tiles, or failing those in masked blocks."""
    query, key, value, mask, sinks, segments, blocks = operands
    is_causal = bool(attrs.get("is_causal"))
    from_start = spans == [(0, query.shape[-2])]

    def densely(**changes: Any) -> Tensor:
        runs = [torch.arange(start, start + size, device=query.device) for start, size in spans]
        return attend(*operands, **attrs | changes, positions=None if from_start else torch.cat(runs))

    if attrs.get("unfused") or not query.numel():
        return densely(unfused=True)
    length = key.shape[-2] - (mask.shape[-1] if attrs.get("extra_keys") else 0)
    sight = Sight.of(length, is_causal, attrs.get("window"), segments)
    is_masked = mask is not None and (is_causal or attrs.get("extra_keys"))
    skips = sight.window is not None or sight.bounds is not None or (is_causal and not from_start)
    is_plain = not (skips or is_masked or attrs.get("softcap")) and sinks is None and blocks is None
    # In one call, backward would keep a copy of the keys and values for each query head. Blocks keep none.
    would_copy = lacks_grouped_kernel(query, key, value, mask, is_causal)
    result: Tensor
    if is_plain and not would_copy:
        if not isinstance(query, FakeTensor) or query.dim() != 4:
            return attend(query, key, value, mask, **attrs)
        # What a GPU would allocate: on the CPU, dropout makes torch build the whole score matrix.
        result = apply(Blockwise, sight, [], attrs, *operands)
    elif (skips or sinks is not None) and max(map(sum, spans)) <= length and suits_tiles(operands, attrs):
        result = apply(Tiled, sight, spans, attrs.get("scale"), query, key, value, sinks)
    elif max(query.shape[-2], key.shape[-2]) <= tiles.BLOCK and len(spans) == 1 and not would_copy:
        result = densely()
    else:
        result = apply(Blockwise, sight, spans, attrs, *operands)
    return result
