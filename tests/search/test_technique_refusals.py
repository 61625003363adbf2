"""Options that cannot do what they ask for are refused with the cause."""

import pytest

import shardplan
from tests.models import cluster, llama

NO_MEMORY = cluster(2) | {"device": cluster(2)["device"] | {"host_bandwidth": "20 GB/s"}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host_memory": "256"}, "seems to lack a unit"),
        ({"host_memory": "2048"}, "seems to lack a unit"),
        ({"host_memory": 0, "offload": "activations"}, "no memory"),
        ({"cluster": NO_MEMORY, "offload": "activations"}, "no memory"),
        (
            {"schedule": "dualpipe-v", "cluster": "h100:4", "stages": 4},
            "dualpipe-v needs two chunks for each stage",
        ),
    ],
)
def test_the_cause_is_named(options, cause):
    with pytest.raises(shardplan.InputError, match=cause):
        shardplan.plan(llama(), **{"cluster": "h100:2"} | options)
