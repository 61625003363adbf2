"""A cluster states its hosts' memory and link."""

import pytest

from shardplan.cluster import load_cluster
from shardplan.errors import InputError

LEVELS = [{"size": 4, "bandwidth": "100 GB/s"}]
NUMBERS = {"memory": "80 GiB", "compute": "900 TFLOP/s", "memory_bandwidth": "3 TB/s"}


def test_a_file_states_the_host_and_a_saved_cluster_keeps_it():
    device = NUMBERS | {"host_memory": "1 TB", "host_bandwidth": "20 GB/s"}
    cluster = load_cluster({"device": device, "levels": LEVELS})
    assert cluster.device.host_bytes_per_second == 20e9
    assert cluster.host_share_bytes() == 250e9
    assert cluster.host_share_bytes(400) == 100
    assert load_cluster(cluster.to_dict()) == cluster


def test_there_is_no_link_to_the_host_unless_one_is_stated():
    assert load_cluster("cpu:2").device.host_bytes_per_second == 0
    assert load_cluster({"device": NUMBERS, "levels": LEVELS}).device.host_bytes_per_second == 0
    without = {"device": {"preset": "h100", "host_bandwidth": 0, "host_memory": 0}, "levels": LEVELS}
    assert load_cluster(load_cluster(without).to_dict()).device.host_bytes_per_second == 0


def test_part_of_a_presets_node_has_part_of_its_memory():
    assert load_cluster("h100:2").host_share_bytes() == load_cluster("h100:4x8").host_share_bytes() == 250e9


def test_a_preset_that_was_saved_without_its_host_keeps_its_name():
    saved = load_cluster("h100:2x8").to_dict()
    del saved["device"]["host_memory"], saved["device"]["host_bandwidth"]
    assert load_cluster(saved).spelling == "h100:2x8"


def test_a_forgotten_unit_is_refused():
    with pytest.raises(InputError, match="host memory"):
        load_cluster({"device": NUMBERS | {"host_memory": 512}, "levels": LEVELS})
