"""Runs steps on plain local tensors. Nothing here checks shapes or records gradients."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.errors import InputError
from shardplan.resharding import LOCAL_KINDS, Layout, Step, chunk_sizes, shard_ranges
from shardplan.runtime.comm import pieces
from shardplan.runtime.comm.groups import Collective, Groups
from shardplan.runtime.comm.pairwise import Exchange
from shardplan.runtime.comm.pieces import PieceRoutes
from shardplan.runtime.comm.reducing import identity, reduce_local

# What gloo and NCCL both carry and add. Other dtypes travel as bytes and are reduced here.
_NATIVE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NATIVE |= {torch.int8, torch.uint8, torch.int32, torch.int64}


class Move(NamedTuple):
    """One tensor and its next step. `shape` is the whole tensor's, `source` the layout before the step."""

    local: Tensor
    shape: tuple[int, ...]
    source: Layout
    step: Step


class Transfer:
    """A collective under way. Its inputs must not change until `wait` returns."""

    def __init__(self, work: Any, finish: Callable[[], list[Tensor]], scratch: Sequence[Tensor] = ()) -> None:
        self._work, self._scratch = work, scratch
        self._finish: Callable[[], list[Tensor]] | None = finish
        self._results: list[Tensor] = []

    def wait(self) -> list[Tensor]:
        """The local tensors after the step, in the order of the moves."""
        if self._finish is not None:
            if self._work is not None:
                self._work.wait()
            with torch.no_grad():
                self._results = self._finish()
            # Gloo's thread may hold a finished collective's buffers a while longer, so free them now.
            for buffer in self._scratch:
                if type(buffer) is Tensor and buffer.device.type == "cpu":
                    buffer.untyped_storage().resize_(0)
            self._work, self._finish, self._scratch = None, None, ()
        return self._results


def run_steps(
    local: Tensor, shape: Sequence[int], source: Layout, steps: Sequence[Step], groups: Groups
) -> Tensor:
    """This rank's tensor after the steps. The input is never changed, and is returned if nothing moves."""
    for step in steps:
        (local,) = start_step([Move(local, tuple(shape), source, step)], groups).wait()
        source = step.layout
    return local


def bucket_key(move: Move) -> Hashable:
    """Moves with equal keys can share a collective."""
    reduces = move.step.kind in ("all_reduce", "reduce_scatter")
    return move.step.kind, move.step.axes, move.local.dtype, move.source.pending[0][0] if reduces else None


@torch.no_grad()
def start_step(moves: Sequence[Move], groups: Groups) -> Transfer:
    """Start one collective that takes all the moves a step further. Local steps are done at once."""
    if len({bucket_key(move) for move in moves}) != 1:
        raise InputError(
            "A bucket needs one or more moves, all of one kind, axes, dtype and reduction. "
            "Group them by bucket_key."
        )
    step = moves[0].step
    if step.kind in LOCAL_KINDS or groups.size(step.axes) == 1:
        results = [_local_step(move, groups) for move in moves]
        return Transfer(None, lambda: results)
    if step.kind == "all_reduce":
        return _all_reduce(moves, groups)
    routes = [pieces.routing(tuple(m.shape), m.source, m.step, groups.mesh_shape, groups.rank) for m in moves]
    start = _reduce_scatter if step.kind == "reduce_scatter" else _move_pieces
    return start(moves, routes, groups)


def _local_step(move: Move, groups: Groups) -> Tensor:
    local, shape, source, step = move
    old = shard_ranges(shape, source, groups.mesh_shape, groups.rank)
    new = shard_ranges(shape, step.layout, groups.mesh_shape, groups.rank)
    if step.kind != "make_partial":
        if step.kind != "exchange" and groups.size(step.axes) == 1:
            return local
        return local[pieces.slices_within(old, new)].clone(memory_format=torch.contiguous_format)
    # Of the replicas along the new pending axes only the first keeps its values.
    keeps = not any(groups.coords[axis] for axis in step.axes if axis not in source.sharded)
    if keeps and old == new:
        return local.clone(memory_format=torch.contiguous_format)
    fill = identity(step.layout.pending[0][0], local.dtype)
    padded = local.new_full([stop - start for start, stop in new], fill)
    if keeps and local.numel():
        padded[pieces.slices_within(new, old)] = local
    return padded


def _move_pieces(moves: Sequence[Move], routes: list[PieceRoutes], groups: Groups) -> Transfer:
    """All-gather, all-to-all, permute and exchange."""
    step, tensors = moves[0].step, [move.local for move in moves]
    sent, received = [route.sent for route in routes], [route.received for route in routes]
    outgoing, incoming = pieces.member_counts(sent), pieces.member_counts(received)
    own, group = incoming[routes[0].place], groups.group(step.axes)
    pitch = _pitch(routes, incoming) if step.kind == "all_gather" and _is_native(tensors[0], groups) else 0
    inbox = tensors[0].new_empty(pitch * len(incoming) or sum(incoming))
    if step.kind == "all_gather" and (pitch or all(route.even for route in routes)):
        padding = [inbox.new_zeros(pitch - own)] if pitch else []
        outbox, copied = pieces.flat(tensors + padding), len(moves) > 1
        work = _all_gather(_wire(inbox), _wire(outbox), group)
    else:
        if step.kind == "all_gather":
            outbox, copied = pieces.flat(tensors).repeat(len(outgoing)), True
        else:
            outbox, copied = pieces.pack(tensors, sent), pieces.needs_buffer(sent)
        work = start_all_to_all(inbox, outbox, incoming, outgoing, group)
    _record(groups, step, max(len(inbox), len(outbox)), len(inbox) - (pitch or own), inbox)
    scratch = [outbox] * copied + [inbox] * pieces.needs_buffer(received)
    return Transfer(work, lambda: pieces.unpack(inbox, received, pitch), scratch)


def _is_native(local: Tensor, groups: Groups) -> bool:
    native = groups.native_reduce_scatter
    return groups.backend == "fake" or local.device.type != "cpu" if native is None else native


def _pitch(routes: list[PieceRoutes], counts: list[int]) -> int:
    """What an uneven bucket pads each member's part to, or 0.

    Otherwise one small tensor, such as a router, would turn a whole layer's collective into an all-to-all.
    """
    return max(counts) if len(routes) > 1 and not all(route.even for route in routes) else 0


def _reduce_scatter(moves: Sequence[Move], routes: list[PieceRoutes], groups: Groups) -> Transfer:
    step, kind = moves[0].step, moves[0].source.pending[0][0]
    sent, shapes = [route.sent for route in routes], [route.received.shape for route in routes]
    outgoing, first = pieces.member_counts(sent), moves[0].local
    native = _is_native(first, groups) and kind == "sum" and first.dtype in _NATIVE
    pitch = _pitch(routes, outgoing) if native else 0
    outbox = pieces.pack([move.local for move in moves], sent, pitch)
    members, own, group = len(outgoing), outgoing[routes[0].place], groups.group(step.axes)
    _record(groups, step, len(outbox), (pitch or own) * (members - 1), outbox)
    scratch = [outbox] * pieces.needs_buffer(sent)
    if native and (pitch or all(route.even for route in routes)):
        result = outbox.new_empty(pitch or own)
        work = dist.reduce_scatter_single(result, outbox, group=group, async_op=True)
        return Transfer(work, lambda: _split(result[:own], shapes), scratch)
    inbox = outbox.new_empty(members * own)
    work = start_all_to_all(inbox, outbox, [own] * members, outgoing, group)
    return Transfer(work, lambda: _split(_fold(kind, inbox, members), shapes), [*scratch, inbox])


def _all_reduce(moves: Sequence[Move], groups: Groups) -> Transfer:
    step, kind = moves[0].step, moves[0].source.pending[0][0]
    shapes = [tuple(move.local.shape) for move in moves]
    group, members = groups.group(step.axes), groups.size(step.axes)
    values = pieces.flat([move.local for move in moves])
    chunks = list(chunk_sizes(len(values), (members,)))
    own = chunks[dist.get_rank(group)]
    _record(groups, step, len(values), own * (members - 2) + len(values), values)
    if kind == "sum" and values.dtype in _NATIVE:
        total = values if len(moves) > 1 else values.clone()
        return Transfer(dist.all_reduce(total, group=group, async_op=True), lambda: _split(total, shapes))

    # Gloo's MAX and MIN drop NaN. Scattering, reducing here and gathering moves the same bytes and keeps it.
    inbox = values.new_empty(members * own)

    def gather() -> list[Tensor]:
        inbox.view(members, own).copy_(_fold(kind, inbox, members))
        result = values.new_empty(len(values))
        start_all_to_all(result, inbox, chunks, [own] * members, group).wait()
        return _split(result, shapes)

    return Transfer(start_all_to_all(inbox, values, [own] * members, chunks, group), gather, [inbox])


def _all_gather(inbox: Tensor, outbox: Tensor, group: dist.ProcessGroup) -> Any:
    if group.size() == 2 and _is_gloo(inbox, group):  # with more members, a ring crosses a slow link less
        return Exchange(inbox, [len(outbox)] * 2, [outbox.contiguous()] * 2, group)
    return dist.all_gather_single(inbox, outbox, group, async_op=True)


def start_all_to_all(
    inbox: Tensor, outbox: Tensor, incoming: list[int], outgoing: list[int], group: dist.ProcessGroup
) -> Any:
    if inbox.dtype not in _NATIVE:
        incoming, outgoing = ([count * inbox.itemsize for count in counts] for counts in (incoming, outgoing))
    if _is_gloo(inbox, group):
        return Exchange(_wire(inbox), incoming, _wire(outbox).contiguous().split(outgoing), group)
    return dist.all_to_all_single(_wire(inbox), _wire(outbox), incoming, outgoing, group, async_op=True)


def _is_gloo(buffer: Tensor, group: dist.ProcessGroup) -> bool:
    return buffer.device.type == "cpu" and "gloo" in dist.get_backend(group)


def _wire(buffer: Tensor) -> Tensor:
    if buffer.dtype in _NATIVE:
        return buffer
    return buffer.resolve_conj().as_strided((len(buffer),), (1,)).view(torch.uint8)


def _fold(kind: str, terms: Tensor, members: int) -> Tensor:
    return reduce_local(kind, terms.view(members, len(terms) // members), (0,), terms.dtype).view(-1)


def _split(buffer: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    if len(shapes) == 1:
        return [buffer.view(shapes[0])]
    parts = buffer.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _record(groups: Groups, step: Step, elements: int, received: int, like: Tensor) -> None:
    for log in groups.logs:
        log.append(Collective(step.kind, step.axes, elements * like.itemsize, received * like.itemsize))
