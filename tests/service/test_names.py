"""A name gives its plan only to a request that the plan answers."""

import pytest

from shardplan.api import make_request
from shardplan.errors import InputError
from shardplan_service.client import Client
from shardplan_workers.kinds import mismatches
from shardplan_workers.store.payloads import pack
from tests.models import MLP, cluster, llama_config, mlp_document
from tests.workers.stack import QUICK, Stack

ASKED = {"model": mlp_document(), "cluster": cluster(2), "batch": 64, "recipe": "shard=2"}
TANH = mlp_document()
TANH["nodes"][1]["op"] = "tanh"
SLOWER = cluster(2) | {"levels": [{"name": "gpus", "size": 2, "bandwidth": "1 GB/s"}]}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("names"), "sqlite", **QUICK | {"lease_seconds": 30})
    with stack, Client(stack.start().url) as client:
        client.plan(**ASKED, name="run")
        yield client


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": TANH}, "its model differs"),
        ({"model": "gpt2"}, "its model is mlp, and this one's is gpt2"),
        ({"cluster": "h100:2"}, "its cluster is .* this one's is h100:2"),
        ({"cluster": SLOWER}, "its cluster differs"),
        ({"batch": 32}, "its batch is 64, and this one's is 32"),
        ({"batch": None}, "its batch is 64, and this one's is left out"),
        ({"precision": "fp32"}, "its precision is bf16-mixed, and this one's is fp32"),
        ({"optimizer": "sgd", "compile": True}, "its optimizer .*; its compile"),
        ({"freeze": "fc1.*"}, "its freeze is left out"),
        ({"inference": True}, "its inference"),
        ({"micro_batch": 1}, "its micro_batch"),
        ({"recipe": "tp=2"}, "its recipe"),
        ({"pins": {"fc1.weight": "R,R"}}, "its pins"),
        ({"memory_limit": "1MiB"}, "its memory_limit"),
    ],
)
def test_another_request_is_refused_with_what_differs(client, changes, message):
    with pytest.raises(InputError, match=f"named 'run' is for another request: {message}"):
        client.plan(**ASKED | changes, name="run")


def test_a_request_that_the_plan_meets_gets_it(client):
    saved = client.named_plan("run")
    for changes in (
        {},
        {"time_limit": 5},
        {"recipe": None},
        {"recipe": "shard=2,tp=1", "mesh": saved.mesh.shape, "micro_batch": saved.micro_batch},
        {"memory_limit": "8GiB", "stages": 1, "recompute": saved.recompute},
    ):
        assert client.plan(**ASKED | changes, name="run") == saved


def test_an_estimate_that_does_not_fit_is_no_plan(client):
    asked = ASKED | {"memory_limit": "1MiB", "name": "tight"}
    assert not client.estimate(**asked).fits
    with pytest.raises(InputError, match="does not fit"):
        client.plan(**asked)


def test_an_estimate_with_stages_gets_its_own_plan_again(client):
    asked = {
        "model": llama_config(),
        "cluster": "h100:4",
        "batch": 8,
        "seq": 64,
        "recipe": "shard=2",
        "stages": 2,
    }
    assert client.estimate(**asked, name="staged") == client.estimate(**asked, time_limit=5, name="staged")


def test_an_upgrade_of_a_preset_does_not_part_a_cluster_built_on_it_from_its_plan():
    def request(**device):
        return make_request(MLP, cluster(2) | {"device": {"preset": "h100", "correction": 1.1} | device}, {})

    released = pack(request(memory="80 GiB").run().to_dict())
    assert mismatches.between(request(), "an earlier id", released, None) == []
    assert "its cluster" in mismatches.between(request(memory="94 GiB"), "an earlier id", released, None)[0]
