"""Real `redistribute` calls on 4 gloo ranks beside DTensor's, taking turns on the same ranks.

    python benchmarks/reshard_runs.py [SHAPE ...]

Every pair of 2-D layouts on a 2x2 mesh that DTensor's public placements can spell, pending sums in the
source included. Exits with 1 if the checked call is slower in geometric mean over all pairs and sizes.
"""

import itertools
import logging
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardplan.inputs.shapes import parse_shape
from shardplan.resharding import LOCAL_KINDS, all_layouts, reshard
from shardplan.runtime import redistribute, run_on_ranks, shard_of

MESH, REPEATS = (2, 2), 5
LAYOUTS = [layout for layout in all_layouts(2, 2, ["sum"]) if (1, 0) not in layout.dims]
PAIRS = [(s, t) for s, t in itertools.product(LAYOUTS, repeat=2) if s != t and not t.pending]


def placements(layout):
    found = [Partial() if axis in layout.summed else Replicate() for axis in range(len(MESH))]
    for dim, axes in enumerate(layout.dims):
        for axis in axes:
            found[axis] = Shard(dim)
    return found


def time_pair(whole, mesh, source, target):
    """Seconds of each repeat, for: DTensor, shardplan, shardplan without its check."""
    local, path = shard_of(whole, MESH, source), reshard(whole.shape, MESH, source, target)
    theirs = DTensor.from_local(local, mesh, placements(source), shape=whole.shape, stride=whole.stride())
    wanted = placements(target)
    calls = [
        lambda: theirs.redistribute(mesh, wanted).to_local(),
        lambda: redistribute(local, path),
        lambda: redistribute(local, path, check=False),
    ]
    assert torch.equal(calls[0](), calls[1]())
    seconds = [[] for _ in calls]
    for _, (call, taken) in itertools.product(range(REPEATS), zip(calls, seconds, strict=True)):
        dist.barrier()
        started = time.perf_counter()
        call()
        taken.append(time.perf_counter() - started)
    return seconds


def time_pairs(shape):
    logging.disable(logging.WARNING)
    mesh = init_device_mesh("cpu", MESH)
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return [time_pair(whole, mesh, *pair) for pair in PAIRS]


def main(shapes) -> int:
    print(f"{len(PAIRS)} pairs; geometric mean of shardplan's time over DTensor's")
    print("shape      DTensor ms  checked  unchecked  checked, pairs that communicate")
    each = []
    for text in shapes:
        shape = parse_shape(text, "the shape")
        # A call lasts until its slowest rank is done; the median repeat stands for the pair.
        seconds = torch.tensor(run_on_ranks(time_pairs, 4, shape, timeout=3600)).amax(0).median(2).values
        steps = [reshard(shape, MESH, *pair).steps for pair in PAIRS]
        talks = torch.tensor([any(step.kind not in LOCAL_KINDS for step in path) for path in steps])
        theirs, checked, unchecked = map(statistics.geometric_mean, seconds.T.tolist())
        talking = statistics.geometric_mean((seconds[talks, 1] / seconds[talks, 0]).tolist())
        ratios = f"{checked / theirs:8.2f} {unchecked / theirs:10.2f} {talking:8.2f}"
        print(f"{text:10} {theirs * 1e3:10.2f} {ratios}", flush=True)
        each.append(checked / theirs)
    print(f"all sizes, checked: {statistics.geometric_mean(each):.2f}")
    return 0 if statistics.geometric_mean(each) <= 1 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["64x64", "512x512", "2048x2048"]))
