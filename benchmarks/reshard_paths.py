"""Path quality and planning time beside DTensor's two planners, over all pairs of layouts.

    python benchmarks/reshard_paths.py [MESH ...]

The floor of a pair is what its worst device lacks. Exits with 1 if a target is missed.
"""

import itertools
import logging
import math
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor._redistribute import _gen_transform_infos_non_cached
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardplan.inputs.shapes import format_shape, parse_shape
from shardplan.resharding import Layout, all_layouts, reshard, shard_ranges

SHAPE = (512, 512, 512)
MAX_RATIO, MIN_SPEEDUP = 1.05, 10


def dtensor_spec(layout, mesh):
    placements = [Replicate()] * mesh.ndim
    for dim, axes in enumerate(layout.dims):
        for axis in axes:
            placements[axis] = Shard(dim)
    order = tuple(ShardOrderEntry(dim, axes) for dim, axes in enumerate(layout.dims) if axes)
    meta = TensorMeta(torch.Size(SHAPE), torch.empty(SHAPE, device="meta").stride(), torch.float32)
    return DTensorSpec(mesh, tuple(placements), meta, shard_order=order)


def dtensor_walk(source, transforms, mesh_shape):
    """Bytes received and the largest shard, with a true all-to-all for each shard-to-shard move."""
    shard = 4 * math.prod(SHAPE) / math.prod(mesh_shape[axis] for axis in source.sharded)
    received, largest = 0.0, shard
    for transform in transforms:
        members, (before, after) = mesh_shape[transform.mesh_dim], transform.src_dst_placements
        if before.is_shard() and after.is_shard():
            received += shard * (members - 1) / members
        elif before.is_shard():
            received, shard = received + shard * (members - 1), shard * members
        else:
            shard /= members
        largest = max(largest, shard)
    return received, largest


def volume(box):
    return 4 * math.prod(max(stop - start, 0) for start, stop in box)


def floor_bytes(held: list, wanted: list) -> int:
    return max(
        volume(new) - volume([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(old, new, strict=True)])
        for old, new in zip(held, wanted, strict=True)
    )


def compare(mesh_shape) -> bool:
    devices = math.prod(mesh_shape)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices)
    mesh = init_device_mesh("cpu", mesh_shape)
    layouts = all_layouts(len(SHAPE), len(mesh_shape))
    specs = {layout: dtensor_spec(layout, mesh) for layout in layouts}
    boxes = {
        layout: [shard_ranges(SHAPE, layout, mesh_shape, r) for r in range(devices)] for layout in layouts
    }

    def ours(source: Layout, target: Layout):
        path = reshard(SHAPE, mesh_shape, str(source), str(target))
        return path.received_bytes, path.peak_bytes

    def theirs(graph: bool):
        return lambda s, t: dtensor_walk(
            s, _gen_transform_infos_non_cached(specs[s], specs[t], graph), mesh_shape
        )

    planners = {"shardplan": ours, "DTensor graph": theirs(True), "DTensor default": theirs(False)}
    found = {name: {} for name in planners}
    seconds = dict.fromkeys(planners, 0.0)
    # Planners take turns, source by source, on CPU time. Every cache starts cold.
    for source, (name, plan) in itertools.product(layouts, planners.items()):
        started = time.process_time()
        found[name].update({(source, target): plan(source, target) for target in layouts if target != source})
        seconds[name] += time.process_time() - started
    dist.destroy_process_group()

    floors = {pair: floor_bytes(boxes[pair[0]], boxes[pair[1]]) for pair in found["shardplan"]}
    ratios, swollen = {}, {}
    for name, results in found.items():
        each = [received / floors[pair] for pair, (received, _) in results.items() if floors[pair]]
        ratios[name] = statistics.mean(each)
        swollen[name] = sum(
            peak > max(volume(boxes[end][0]) for end in pair) for pair, (_, peak) in results.items()
        )
        print(
            f"{format_shape(mesh_shape):6} {name:16} {len(floors):6} {ratios[name]:11.3f} {max(each):6.2f} "
            f"{swollen[name]:8} {seconds[name] / len(floors) * 1e3:10.3f}",
            flush=True,
        )
    speedup = seconds["DTensor graph"] / seconds["shardplan"]
    print(f"{'':6} shardplan plans {speedup:.0f} times faster than DTensor's graph planner")
    return ratios["shardplan"] <= MAX_RATIO and not swollen["shardplan"] and speedup >= MIN_SPEEDUP


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("mesh   planner           pairs  mean ratio  worst  swollen  ms a pair")
    met = [compare(parse_shape(mesh, "the mesh")) for mesh in sys.argv[1:] or ["2x4", "4x4", "2x4x8"]]
    sys.exit(0 if all(met) else 1)
