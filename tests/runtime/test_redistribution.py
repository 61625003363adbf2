"""Any path, run on real ranks, gives each rank the slice of the whole tensor that the target layout names."""

import itertools
import math
import random
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardplan.errors import InputError
from shardplan.resharding import Layout, all_layouts, reshard
from shardplan.resharding.steps import STEP_KINDS
from shardplan.runtime import Groups, gather_whole, redistribute, shard_of
from tests.ranks import all_coords, chunk_of, on_ranks, settle
from tests.sweeps import share


def terms_of(shape, mesh, layout, dtype=torch.float32):
    """A whole tensor for each rank: equal among replicas, different along pending axes."""
    base = torch.arange(math.prod(shape)).view(shape)
    terms = {}
    for at in all_coords(mesh):
        salt = sum((axis + 1) * (at[axis] + 1) ** 2 for axis in layout.partial)
        small = any(kind == "prod" for kind, _ in layout.pending)
        terms[at] = ((base * 7 + salt * (base + 3)) % (3 if small else 1009) - 1).to(dtype)
    return terms


@contextmanager
def counting_received():
    """Bytes from other ranks, read off the arguments of torch's own collectives."""
    total = Counter()
    real = {name: getattr(dist, name) for name in ("irecv", "all_gather_single", "all_reduce")}

    def irecv(out, **options):
        total["bytes"] += out.nbytes
        return real["irecv"](out, **options)

    def all_gather_single(out, given, group, **options):
        total["bytes"] += out.nbytes - given.nbytes
        return real["all_gather_single"](out, given, group, **options)

    def all_reduce(tensor, group, **options):
        chunks = [*map(len, tensor.chunk(group.size())), *[0] * group.size()]
        own = chunks[dist.get_rank(group)]
        total["bytes"] += (own * (group.size() - 1) + len(tensor) - own) * tensor.itemsize
        return real["all_reduce"](tensor, group=group, **options)

    with mock.patch.multiple(dist, irecv=irecv, all_gather_single=all_gather_single, all_reduce=all_reduce):
        yield total


def run_paths(paths):
    found = []
    with counting_received() as received:
        for path in paths:
            mesh, shape = path.mesh.shape, path.shape
            at = all_coords(mesh)[dist.get_rank()]
            base = (
                terms_of(shape, mesh, path.source)[at]
                if path.source.pending
                else terms_of(shape, (), path.source)[()]
            )
            local = (
                chunk_of(base, path.source, mesh, at).clone().requires_grad_(path.backward_steps is not None)
            )
            received.clear()
            result = redistribute(local, path, check=False)
            forward = received.pop("bytes", 0)
            assert torch.equal(local, chunk_of(base, path.source, mesh, at)), "the input changed"
            if path.backward_steps is not None:
                weights = torch.arange(math.prod(shape), dtype=torch.float32).view(shape) + 0.5
                (result * chunk_of(weights, path.target, mesh, at)).sum().backward()
                assert torch.equal(local.grad, chunk_of(weights, path.source, mesh, at)), path
            found.append((result.detach().numpy(), forward, received["bytes"]))
    return found


def assert_paths_exact(paths):
    """Returns how often each kind of step ran."""
    by_rank = on_ranks(run_paths, paths[0].mesh.devices, paths, timeout=120 + len(paths) / 5)
    for path, outcomes in zip(paths, zip(*by_rank, strict=True), strict=True):
        mesh = path.mesh.shape
        results, forward, backward = zip(*outcomes, strict=True)
        whole = settle(terms_of(path.shape, mesh, path.source), path.source)[all_coords(mesh)[0]]
        held = settle(dict(zip(all_coords(mesh), map(torch.from_numpy, results), strict=True)), path.target)
        for at, local in held.items():
            assert torch.equal(local, chunk_of(whole, path.target, mesh, at)), (path, at)
        assert (max(forward), max(backward)) == (path.received_bytes, path.backward_received_bytes), path
    return Counter(step.kind for path in paths for step in path.steps)


def sampled_paths(mesh, shapes, count, kinds=("sum",), **options):
    chance = random.Random(f"{mesh}{shapes}")
    paths = []
    for shape in shapes:
        layouts = all_layouts(len(shape), len(mesh), kinds)
        paths += [
            reshard(shape, mesh, chance.choice(layouts), chance.choice(layouts), **options)
            for _ in range(count)
        ]
    return paths


# Even; uneven; with empty shards.
SHAPES_2D = [(8, 16), (11, 13), (1, 3)]
SHAPES_3D = [(8, 8, 8), (5, 9, 7), (2, 1, 3), (4, 0, 3)]


@pytest.mark.parametrize("mesh", [(2, 2), (2, 4)])
def test_all_pairs_of_2d_layouts_on_two_axes(mesh):
    pairs = list(itertools.product(all_layouts(2, 2, ["sum"]), repeat=2))
    random.Random(str(mesh)).shuffle(pairs)  # each pair runs, on one of the shapes
    ran = assert_paths_exact(
        [
            reshard(shape, mesh, *pair)
            for turn, shape in enumerate(SHAPES_2D)
            for pair in share(pairs, turn, 3)
        ]
    )
    assert set(ran) == set(STEP_KINDS)


def test_2d_layouts_on_three_axes():
    """A sample; benchmarks/reshard_exhaustive.py runs every pair."""
    assert set(assert_paths_exact(sampled_paths((2, 2, 2), SHAPES_2D, 50))) == set(STEP_KINDS)


@pytest.mark.parametrize("mesh", [(2, 2), (2, 4), (2, 2, 2)])
def test_a_sample_of_3d_layouts(mesh):
    assert_paths_exact(sampled_paths(mesh, SHAPES_3D, 15))


@pytest.mark.parametrize("mesh", [(3,), (2, 3), (2, 1, 2), (2, 2, 1, 2)])
def test_odd_meshes_and_every_pending_kind(mesh):
    assert_paths_exact(sampled_paths(mesh, [(), (10,), (6, 12)], 30, kinds=("sum", "prod", "max", "min")))


def test_paths_chosen_for_slow_links_and_under_a_memory_limit():
    paths = sampled_paths((4, 2), [(8, 16), (11, 13)], 20, cluster="h100:2x4")
    free = {
        "device": "h100",
        "levels": [{"size": 2, "bandwidth": "1 GB/s"}, {"size": 4, "bandwidth": "100 GB/s"}],
    }
    paths += sampled_paths((4, 2), [(8, 16), (11, 13)], 20, cluster=free)
    paths.append(reshard((8, 16), (4, 2), "S01,R", "R,R", memory_limit=1100))
    assert_paths_exact(paths)


def test_stacked_reductions_are_done_in_written_order():
    texts = ["R+sum0+max1", "R+max1+sum0", "S2+min0+prod1", "R+sum0+max1+sum2", "S1+max02", "S20", "R+sum012"]
    assert_paths_exact([reshard((5,), (2, 2, 2), *pair) for pair in itertools.product(texts, repeat=2)])


def move_every_dtype():
    mesh, at = (2, 2), all_coords((2, 2))[dist.get_rank()]
    dtypes = [
        torch.bool,
        torch.uint8,
        torch.int16,
        torch.int64,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.complex64,
    ]
    for dtype, shape in itertools.product(dtypes, [(4, 8), (3, 1)]):
        whole = (torch.arange(math.prod(shape)).view(shape) % 5).to(dtype)
        for source, target in [("S01,R", "R,R"), ("S0,S1", "S1,S0"), ("S10,R", "R,S01"), ("S0,R", "S1,S0")]:
            path = reshard(shape, mesh, source, target, dtype=dtype)
            strided = chunk_of(whole, path.source, mesh, at).t().contiguous().t()
            with torch.inference_mode(dtype == torch.int64):
                result = redistribute(strided, path)
            assert result.dtype == dtype
            assert result.tolist() == chunk_of(whole, path.target, mesh, at).tolist()
            assert strided.tolist() == chunk_of(whole, path.source, mesh, at).tolist()


def test_every_dtype_and_strided_inputs():
    on_ranks(move_every_dtype, 4)


def cut_and_gather():
    whole = torch.tensor([[-0.0, math.inf, 2.0], [math.nan, -math.inf, -5.0]])
    stacked = Layout.parse("R,R+prod1+sum0", 2, 2)
    for layout in (
        *all_layouts(2, 2, ["prod", "max", "min", "sum"]),
        Layout.parse("R,R+sum1+max0", 2, 2),
        stacked,
    ):
        back = gather_whole(shard_of(whole, (2, 2), layout), whole.shape, (2, 2), layout)
        torch.testing.assert_close(back, whole, rtol=0, atol=0, equal_nan=True, msg=str(layout))


def test_cutting_then_gathering_gives_the_tensor_back():
    on_ranks(cut_and_gather, 4)


def misuse():
    rank, messages = dist.get_rank(), {}
    path = reshard(
        (8, 8), (2, 2), "S0,R", "S01,R"
    )  # It needs no communication, and must still fail everywhere.
    good = torch.zeros(4, 8)
    cases = {
        "shape": (torch.zeros(3, 8) if rank == 2 else good, path),
        "none": (None if rank == 1 else good, path),
        "dtype": (good.double() if rank == 3 else good, path),
        "path": (good, reshard((8, 8), (2, 2), "S0,R", "R,R") if rank == 1 else path),
        "mesh": (good, reshard((8, 8), (2, 4), "S0,R", "R,R")),
        "max": (good.clone().requires_grad_(), reshard((8, 8), (2, 2), "S0,R+max1", "R,R")),
        "forward": (good.clone().requires_grad_(), reshard((8, 8), (2, 2), "S0,R", "R,R", forward_only=True)),
    }
    for name, arguments in cases.items():
        with pytest.raises(InputError) as caught:
            redistribute(*arguments)
        messages[name] = str(caught.value)
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as made:
        for _ in range(3):
            result = redistribute(good.clone().requires_grad_(), reshard((8, 8), (2, 2), "S0,R", "R,R"))
            result.add_(1).sum().backward()
    assert made.call_count == 2 and Groups.of((2, 2)) is Groups.of([2, 2])
    return messages


def test_misuse_is_the_same_error_on_every_rank_and_the_group_lives_on():
    first, *others = on_ranks(misuse, 4)
    assert all(other == first for other in others)
    assert "Rank 2 gave a tensor of shape (3, 8)" in first["shape"] and "(4, 8)" in first["shape"]
    assert "Rank 1 gave something that is not a tensor" in first["none"]
    assert "0 and 3 differ in the dtype" in first["dtype"]
    assert "0 and 1 differ in the path" in first["path"]
    assert "8 devices, but the process group has 4" in first["mesh"]
    assert "pending max" in first["max"]
    assert "forward_only" in first["forward"]


def test_without_a_process_group_the_message_says_how_to_start_one():
    with pytest.raises(InputError, match="init_process_group"):
        redistribute(torch.zeros(2), reshard((4,), (2,), "S0", "R"))
    assert shard_of(torch.arange(5), 2, "S0", rank=1).tolist() == [3, 4]
