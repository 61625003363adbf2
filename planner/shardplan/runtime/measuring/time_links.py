"""Times the runtime's own collectives: over each level with all its groups at once, and over all ranks."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from shardplan.calibration.timings import CollectiveTiming
from shardplan.resharding import Layout, Step, shard_shape
from shardplan.resharding.steps import StepKind
from shardplan.runtime.comm.collectives import Move, start_step
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.measuring.stopwatch import Stopwatch

KINDS: tuple[StepKind, ...] = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
_MOST_BYTES = {"cuda": 1 << 30, "cpu": 1 << 24}
_TENSORS = {"cuda": 1, "cpu": 4}
"""In a collective. On a CPU, packing a bucket takes a notable share of its time."""
_LEAST_BYTES = 1 << 8
_STREAMING = 16  # a message that takes this many times as long as the smallest shows the bandwidth


def time_collectives(watch: Stopwatch, groups: Groups) -> Iterator[CollectiveTiming]:
    """Times each kind at rising sizes. The mesh must have an axis for each level."""
    shape, count = groups.mesh_shape, _TENSORS[watch.device.type]
    live = tuple(axis for axis, size in enumerate(shape) if size > 1)
    for axes in [(axis,) for axis in live] + ([live] if len(live) > 1 else []):
        units = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        for kind in KINDS:
            nbytes, times = _LEAST_BYTES, []
            while nbytes <= _MOST_BYTES[watch.device.type]:
                moves = [_move(kind, axes, nbytes // count, groups, watch.device) for _ in range(count)]
                times.append(watch.seconds(partial(_run, watch, moves, groups)))
                yield CollectiveTiming(kind, units, count * moves[0].step.nbytes, times[-1])
                if watch.is_long(times[-1]) and times[-1] > _STREAMING * times[0]:
                    break
                nbytes *= 16 if nbytes < 1 << 16 else 4


def time_overlap(watch: Stopwatch, groups: Groups, timings: list[CollectiveTiming]) -> float:
    """Returns the compute time lost to each second of an all-reduce beside it, over the outermost level."""
    axis = next(axis for axis, size in enumerate(groups.mesh_shape) if size > 1)
    alone = [t for t in timings if t.kind == "all_reduce" and math.prod(t.units) == t.units[axis]][-1]
    move = _move("all_reduce", (axis,), alone.nbytes, groups, watch.device)
    gpu = watch.device.type == "cuda"
    width, dtype = (4096, torch.bfloat16) if gpu else (256, torch.float32)
    square = torch.randn(width, width, device=watch.device).to(dtype)
    products = math.ceil(1.5 * alone.seconds / watch.seconds(partial(torch.mm, square, square)))

    def compute() -> None:
        for _ in range(products):
            torch.mm(square, square)

    def both() -> None:
        transfer = start_step([move], groups)
        compute()
        transfer.wait()

    return min(max((watch.seconds(both) - watch.seconds(compute)) / alone.seconds, 0), 1)


def _run(watch: Stopwatch, moves: list[Move], groups: Groups) -> None:
    watch.cool()
    start_step(moves, groups).wait()


def _move(kind: StepKind, axes: tuple[int, ...], nbytes: int, groups: Groups, device: torch.device) -> Move:
    """Returns a collective of about `nbytes`, in even shards."""
    members, whole = groups.size(axes), Layout.replicated(2)
    rows, columns, pending = Layout((axes, ())), Layout(((), axes)), Layout(whole.dims, (("sum", axes),))
    source, target = {
        "all_gather": (rows, whole),
        "reduce_scatter": (pending, rows),
        "all_reduce": (pending, whole),
        "all_to_all": (columns, rows),
    }[kind]
    length = math.ceil(nbytes / 4 / members)
    shape = (members, length * members if kind == "all_to_all" else length)
    local = torch.zeros(shard_shape(shape, source, groups.mesh_shape, groups.rank), device=device)
    return Move(local, shape, source, Step(kind, axes, target, 0.0, 4 * members * length, 0, 0))
