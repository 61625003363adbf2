"""Mixed clusters: how they are read, and the devices and links of their stages."""

import json
import pickle
from itertools import combinations

import pytest

from shardplan.cluster import Mesh, load_cluster
from shardplan.cluster.blending import fastest_device, slowest_device
from shardplan.cluster.growth import growing
from shardplan.cluster.presets import all_presets
from shardplan.costs.kernel_time import kernel_seconds
from shardplan.errors import InputError

MIXED = "h100:4x8+a100-80gb:4x8"
FILE = """
pools:
  - h100:2x8
  - device: {preset: a100-40gb}
    levels:
      - {name: gpus, size: 8, bandwidth: 300 GB/s}
network: {bandwidth: 25 Gb/s, latency: 50 us}
"""
BARE = {
    "device": {"memory": "8 GiB", "compute": "1 TFLOP/s", "memory_bandwidth": "1 TB/s"},
    "levels": [{"size": 2, "bandwidth": "1 GB/s"}],
}


@pytest.mark.parametrize("name", [MIXED, "h100:8+a100-40gb:2x8+l40s:8", "cpu:1+cpu:1"])
def test_a_name_survives_saving_and_pickling(name):
    cluster = load_cluster(name.replace("+", " + "))
    assert cluster.name == name and cluster.devices == sum(
        load_cluster(each).devices for each in name.split("+")
    )
    assert (
        load_cluster(json.loads(json.dumps(cluster.to_dict())))
        == pickle.loads(pickle.dumps(cluster))
        == cluster
    )


def test_stages_take_their_pools_devices_and_links_in_order(tmp_path):
    (path := tmp_path / "h100+a100.yaml").write_text(FILE)
    mesh = Mesh.of_stage((6, 4), load_cluster(str(path)))
    assert [device.name for device in mesh.stage_devices] == ["h100"] * 4 + ["a100-40gb"] * 2
    rates = [mesh.link(stage, stage + 1).cluster.levels[0].bytes_per_second for stage in range(5)]
    assert rates == [450e9, 50e9, 450e9, 25e9 / 8, 300e9]
    assert mesh.on_stage(5).cluster.levels[-1].bytes_per_second == 300e9


def test_the_link_between_pools_is_the_slower_network():
    assert Mesh.of_stage((2, 32), load_cluster(MIXED)).link(0, 1).cluster.levels[0].bytes_per_second == 25e9


def test_devices_count_as_the_slowest_and_smallest_where_a_stage_would_straddle_pools():
    cluster = load_cluster("h100:2x8+a100-40gb:8")
    weak = load_cluster("a100-40gb").device
    for device in (cluster.device, *Mesh.of_stage((2, 12), cluster).stage_devices):
        assert (device.memory_bytes, device.flops) == (weak.memory_bytes, weak.flops)


@pytest.mark.parametrize("kind", ["matmul", "attention", "attention_backward", "memory"])
def test_blends_bracket_the_large_kernels_of_any_two_presets(kind):
    work = {"flops": 0, "moved_bytes": 1e12} if kind == "memory" else {"flops": 1e15, "moved_bytes": 0}
    for pair in combinations([preset.device for preset in all_presets().values()], 2):
        least, *own, most = (
            kernel_seconds(device, dtype="bfloat16", kind=kind, **work)
            for device in (fastest_device(pair), *pair, slowest_device(pair))
        )
        assert (least, most) == pytest.approx((min(own), max(own)), rel=1e-3)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("h100:8+", "lacks a pool"),
        ("h100:8+a100:8", "a100-40gb"),
        ({"pools": ["h100:8"]}, "list of 2"),
        ({"pools": "h100:8"}, "list of 2"),
        ({"pools": ["h100:8", MIXED]}, "one kind of device"),
        ({"pools": ["h100:8", 8]}, "pool 2"),
        ({"pools": [BARE, BARE]}, "network"),
        ({"pools": ["h100:8", "l40s:8"], "device": "h100"}, "its own device"),
        ({"pools": ["h100:8", "l40s:8"], "network": {"size": 3, "bandwidth": "1 GB/s"}}, "joins 2 pools"),
        (BARE | {"network": {"bandwidth": "1 GB/s"}}, "between pools"),
    ],
)
def test_bad_pools_are_refused_with_the_cause(spec, cause):
    with pytest.raises(InputError, match=cause):
        load_cluster(spec)


def test_sizing_refuses_a_mixed_cluster():
    with pytest.raises(InputError, match="one of its pools"):
        growing(MIXED)
