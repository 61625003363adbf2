import itertools
import pickle

import numpy as np
import pytest

from shardplan.cluster import Mesh, collective_seconds, kernel_seconds, load_cluster
from shardplan.cluster.collectives import COLLECTIVES, LINK_EFFICIENCY
from shardplan.errors import InputError


def test_a_mesh_must_fit_its_cluster():
    cluster = load_cluster("h100:8x8")
    with pytest.raises(InputError, match=r"32 devices.*has 64.*like 8x8"):
        Mesh((4, 8), cluster)
    with pytest.raises(InputError, match="limit is 4"):
        Mesh((2, 2, 2, 2, 4), cluster)
    assert pickle.loads(pickle.dumps(Mesh((1, 64), cluster))) in {Mesh((1, 64), cluster)}


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (4, 6), (2, 3, 4), (24, 1), (2, 2, 3, 2)])
def test_levels_and_all_to_all_equal_a_count_over_pairs_of_ranks(shape):
    mesh = Mesh(shape, load_cluster("h100:3x8"))
    coords = list(itertools.product(*map(range, shape)))
    for axis in range(len(shape)):
        rest = [at[:axis] + at[axis + 1 :] for at in coords]
        peers = [[b for b in range(24) if b != a and rest[a] == rest[b]] for a in range(24)]
        far = max(sum(a // 8 != b // 8 for b in group) for a, group in enumerate(peers))
        near = max(sum(a // 8 == b // 8 for b in group) for a, group in enumerate(peers))
        assert mesh.level_names(axis) == ("nodes",) * (far > 0) + ("gpus",) * (near > 0)
        expected = 1e9 / shape[axis] * max(far / 50e9, near / 450e9) / LINK_EFFICIENCY
        assert collective_seconds(mesh, "all_to_all", (axis,), 1e9, latency=False) == pytest.approx(expected)


def test_a_group_has_the_network_cards_of_its_members_in_a_node():
    mesh = Mesh((8, 8), load_cluster("h100:8x8"))
    for axes, members, speed in [((0,), 8, 50e9), ((1,), 8, 450e9), ((0, 1), 64, 400e9)]:
        expected = 1e9 * (members - 1) / members / speed / LINK_EFFICIENCY
        assert collective_seconds(mesh, "all_gather", axes, 1e9, latency=False) == pytest.approx(expected)
        assert collective_seconds(mesh, "all_reduce", axes, 1e9, latency=False) == pytest.approx(2 * expected)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_bandwidth_rises_with_size_towards_the_floor(kind):
    mesh, sizes = Mesh((4, 1, 8), load_cluster("h100:4x8")), np.logspace(2, 12, 11)
    floor, full = (collective_seconds(mesh, kind, (0, 2), sizes, latency=flag) for flag in (False, True))
    assert np.allclose(floor / sizes, floor[0] / sizes[0], rtol=1e-12, atol=0)
    assert (full > floor).all() and (np.diff(sizes / full) > 0).all() and full[-1] < 1.01 * floor[-1]
    assert collective_seconds(mesh, kind, (1,), 1e9) == 0


def test_a_kernel_is_bound_by_the_slower_of_compute_and_memory():
    device = load_cluster("h100").device

    def seconds(flops, moved, dtype="bfloat16"):
        return kernel_seconds(device, flops=flops, moved_bytes=moved, dtype=dtype, kind="matmul")

    assert seconds(0, 0) == device.launch_seconds
    assert 1 < seconds(989e12, 1e9) == seconds(989e12, 0) < 2
    assert 1 < seconds(1e9, 3.35e12) == seconds(0, 3.35e12) < 2
    assert seconds(1e15, 0, "float32") / seconds(1e15, 0) == pytest.approx(989 / 67, rel=1e-3)
