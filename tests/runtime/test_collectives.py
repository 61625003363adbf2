"""Buckets, the native reduce-scatter, fake ranks, and bytes and memory as the kernel counts them."""

import ctypes
import itertools
import math
import os
import random
import re
import socket
import struct
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardplan.cluster import Mesh, load_cluster
from shardplan.resharding import LOCAL_KINDS, PathTable, all_layouts, neighbours, reshard, shard_shape
from shardplan.runtime import Groups, Move, bucket_key, redistribute, run_steps, start_step
from tests.ranks import on_ranks
from tests.sweeps import share


def buckets_equal_single_moves(native):
    mesh = (2, 2)
    groups, plain = Groups(mesh, native_reduce_scatter=native), Groups(mesh)
    torch.manual_seed(dist.get_rank())
    for shapes in ([(4, 8), (8, 4)], [(4, 8), (5, 3), (1, 2), ()]):
        buckets = defaultdict(list)
        for shape in shapes:
            for layout in all_layouts(len(shape), 2, ["sum", "max"]):
                local = torch.randint(99, shard_shape(shape, layout, mesh, groups.rank)).float()
                for step in neighbours(shape, mesh, layout, exchanges=True)[:: 1 + (len(shapes) > 2)]:
                    move = Move(local, shape, layout, step)
                    buckets[bucket_key(move)].append(move)
        with (
            groups.recording() as log,
            mock.patch.object(dist, "reduce_scatter_single", wraps=dist.reduce_scatter_single) as spy,
        ):
            started = [(moves, start_step(moves, groups)) for moves in buckets.values()]
            finished = [(moves, transfer.wait()) for moves, transfer in started]
        assert [(c.kind, c.axes) for c in log] == [key[:2] for key in buckets if key[0] not in LOCAL_KINDS]
        assert len(shapes) > 2 or spy.called == native
        for moves, results in finished:
            for (local, shape, layout, step), result in zip(moves, results, strict=True):
                assert torch.equal(result, run_steps(local, shape, layout, [step], plain)), (layout, step)


@pytest.mark.parametrize("native", [False, True])
def test_a_bucket_is_one_collective_with_the_results_of_single_moves(native):
    on_ranks(buckets_equal_single_moves, 4, native)


def test_fake_tensors_on_256_fake_ranks():
    mesh, chance = Mesh((8, 4, 8), load_cluster("h100:32x8")), random.Random(0)
    dist.init_process_group("fake", store=FakeStore(), rank=77, world_size=256)
    try:
        groups = Groups.of(mesh.shape)
        for shape, _ in itertools.product([(8192, 28672), (50257, 12)], range(12)):
            source, target = chance.sample(all_layouts(2, 3, ["sum"]), 2)
            steps = PathTable(shape, 2, mesh).steps(source, target)
            with FakeTensorMode(), groups.recording() as log:
                local = torch.empty(shard_shape(shape, source, mesh.shape, 77), dtype=torch.bfloat16)
                assert run_steps(local, shape, source, steps, groups).shape == shard_shape(
                    shape, target, mesh.shape, 77
                )
            assert shape[1] == 12 or [c.nbytes for c in log] == [step.nbytes for step in steps if step.nbytes]
    finally:
        dist.destroy_process_group()


def socket_bytes():
    """What the kernel has delivered to this process's own TCP sockets."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        link = Path("/proc/self/fd", name)
        if link.is_socket():
            with socket.socket(fileno=os.dup(int(name))) as own:
                if own.family in (socket.AF_INET, socket.AF_INET6):
                    total += struct.unpack_from(
                        "Q", own.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256), 128
                    )[0]
    return total


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(paths):
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors go back to the kernel at once.
    found = []
    for path in paths:
        local = torch.ones(shard_shape(path.shape, path.source, path.mesh.shape, dist.get_rank()))
        redistribute(local, path)  # Makes the groups and loads the kernels.
        dist.barrier()
        received = socket_bytes()
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
        resident = resident_bytes("VmRSS")
        result = redistribute(local, path, check=False)
        found.append((socket_bytes() - received, resident_bytes("VmHWM") - resident + local.nbytes))
        del result
        dist.barrier()
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
@pytest.mark.parametrize("mesh", [(2, 2), (2, 4), (2, 2, 2)])
def test_the_kernel_counts_the_predicted_bytes_and_no_more_than_the_predicted_memory(mesh):
    chance, layouts = random.Random(1), all_layouts(2, len(mesh), ["sum", "max"])
    by_kind = defaultdict(list)
    for shape, _ in itertools.product([(2048, 2048), (2047, 2051)], range(300)):
        path = reshard(shape, mesh, *chance.sample(layouts, 2))
        for step in path.steps:
            by_kind[step.kind, shape].append(path)
    paths = [found[0] for found in by_kind.values()]
    if math.prod(mesh) == 8:
        paths = share(paths, len(mesh), 2)
    by_rank = on_ranks(measure, math.prod(mesh), paths)
    for path, outcomes in zip(paths, zip(*by_rank, strict=True), strict=True):
        received, peak = map(max, zip(*outcomes, strict=True))
        assert 0 <= received - path.received_bytes < 8192, path  # Gloo's headers, and the barriers.
        assert path.forward_memory.peak_bytes / 3 < peak < path.forward_memory.peak_bytes + 2**19, path
