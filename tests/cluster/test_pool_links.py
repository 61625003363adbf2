"""No link of a pool is lost in the cluster that stands for all of them."""

import json
from itertools import combinations

import pytest

from shardplan.cluster import load_cluster
from shardplan.cluster.presets import all_presets
from shardplan.errors import InputError

SLOW = {"device": "h100", "levels": [{"size": 2, "bandwidth": "1 GB/s"}]}


def test_a_slow_link_inside_a_node_counts_beside_a_pool_of_smaller_nodes():
    mixed = load_cluster({"pools": [SLOW, "h100:1"], "network": {"bandwidth": "50 GB/s"}})
    assert [level.bytes_per_second for level in mixed.levels if level.size > 1] == [1e9]


def test_a_pool_whose_only_level_is_a_network_is_joined_by_that():
    assert load_cluster({"pools": [SLOW, "h100:2"]}).network.bytes_per_second == 1e9


def test_any_two_presets_survive_saving():
    for first, second in combinations(all_presets(), 2):
        mixed = load_cluster(f"{first}:2x4+{second}:2")
        assert load_cluster(json.loads(json.dumps(mixed.to_dict()))) == mixed


@pytest.mark.parametrize("spec", ["h100:8+ours.yaml", "a.yaml+b.yaml", {"pools": ["a.yaml", "h100:8"]}])
def test_a_file_is_no_pool(spec):
    with pytest.raises(InputError, match="pool cannot be a file"):
        load_cluster(spec)
