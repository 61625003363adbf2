"""`shard_inputs` for images and audio, of which each rank has its own number, or none."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.frontend.recording.towers.split_rows import SplitRows
from shardplan.graph.analysis.slot_dims import has_slots, slot_symbols
from shardplan.plans.reading import Reading
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.executor.batch_parts import has_batch

_NOT_BY_IMAGE = re.compile(r"logits_to_keep|cache_position|cu_seq_lens_[qk]")
_POSITIONS = "position_ids"
_EXTENTS = "_sizes", "_mask"
"""How the names end of the inputs that tell a tower where its padding begins."""


def all_gather_rows(local: Tensor, counts: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Joins parts with these numbers of rows."""
    padded = torch.cat([local, local.new_zeros(max(counts) - len(local), *local.shape[1:])])
    pieces = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(pieces, padded, group)
    return torch.cat([part[:count] for part, count in zip(pieces, counts, strict=True)])


def _padded(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Pads each row with zeros to this shape, as a processor does that is given the whole batch."""
    ends = zip(shape[::-1], rows.shape[:0:-1], strict=True)
    pads = [pad for wanted, size in ends for pad in (0, wanted - size)]
    return torch.nn.functional.pad(rows, pads) if any(pads) else rows


def joined_tower_inputs(
    reading: Reading, groups: Groups, device: torch.device, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A collective: returns the whole batch's inputs that are not by token, in one order on all ranks."""
    plan, graph = reading.plan, reading.graph
    everyone = gathered({path: (tuple(tensor.shape), tensor.dtype) for path, tensor in tensors.items()})
    indices = [plan.data_shard(rank).index for rank in range(len(everyone))]
    holders = [indices.index(index) for index in range(max(indices) + 1)]
    tokens = next((path for path in everyone[0] if path.endswith(("input_ids", "inputs_embeds"))), None)
    if tokens is None or any(tokens not in theirs for theirs in everyone):
        return {}

    paths = sorted({path for theirs in everyone for path, (shape, _) in theirs.items() if shape})
    in_slots = {path for path in paths if path in graph.by_name and has_slots(graph.by_name[path], graph)}

    def is_by_token(path: str, start: int = 0) -> bool:
        if path in in_slots:  # its sizes may match by chance
            return False
        shapes = ((theirs[path][0], theirs[tokens][0]) for theirs in everyone if path in theirs)
        return all(own[start : start + 2] == text[:2] for own, text in shapes)

    def is_planned(path: str) -> bool:
        """Whether it is what the plan takes it for: an input with a row for each sample, or one that all share."""
        if path not in graph.by_name or path in in_slots:
            return False
        if not has_batch(reading, path):
            return bool(slot_symbols(graph))
        return all(path in theirs and theirs[path][0][0] == theirs[tokens][0][0] for theirs in everyone)

    whole: dict[str, Tensor] = {}
    knows_padding = any(path.endswith(_EXTENTS) and not is_by_token(path) for path in paths)
    for path in paths:
        dim = int(path.endswith(_POSITIONS) and is_by_token(path, 1) and not is_by_token(path))
        if not dim and (is_planned(path) or is_by_token(path) or _NOT_BY_IMAGE.search(path)):
            continue
        parts = [theirs.get(path, ((0,), None)) for theirs in everyone]
        counts = [shape[dim] if shape[0] else 0 for shape, _ in parts]
        first = next((rank for rank, count in enumerate(counts) if count), None)
        if first is None:  # as a collator gives that has met no image
            first = next(rank for rank, theirs in enumerate(everyone) if path in theirs)
        shape, dtype = parts[first]
        pads = knows_padding and not dim and (dtype.is_floating_point or path.endswith("_mask"))
        for rank, (own, kind) in enumerate(parts):
            twin = holders[indices[rank]]
            fits = len(own) == len(shape) if pads else own[dim + 1 :] == shape[dim + 1 :]
            is_odd = counts[rank] and not (fits and kind == dtype)
            if is_odd or counts[rank] != counts[twin]:
                other = first if is_odd else twin
                raise InputError(
                    f"'{path}' is {kind} {list(own)} on rank {rank}, and {parts[other][1]} {list(parts[other][0])} on "
                    f"rank {other}. Only its number of rows may differ, and only between ranks of another data_shard."
                )
        if pads:
            given = (own for (own, _), count in zip(parts, counts, strict=True) if count)
            shape = tuple(map(max, zip(shape, *given, strict=True)))
        if counts[dist.get_rank()]:
            local = tensors[path].to(device).movedim(dim, 0)
            local = _padded(local, shape[1:]) if pads else local
        else:
            local = torch.empty(0, *shape[1:], dtype=dtype, device=device)
        counts = [counts[rank] for rank in holders]
        if len(counts) == 1 or not any(counts):
            whole[path] = local.movedim(0, dim)
            continue
        gather = partial(all_gather_rows, local, counts, groups.group(plan.mesh.data_axes))
        is_large = local.is_floating_point() and local.dim() > 1 and not dim
        whole[path] = SplitRows.make(local, counts, gather) if is_large else gather().movedim(0, dim)
    return whole
