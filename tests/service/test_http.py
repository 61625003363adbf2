"""Against a real `shardplan serve`, on loopback."""

import re
import subprocess
import sys

import httpx
import pytest

import shardplan
from tests.models import MLP, cluster, llama_config, mlp_document

REQUEST = {"model": {"graph": mlp_document()}, "cluster": cluster(2, 2), "batch": 64}


@pytest.fixture(scope="module")
def client():
    command = [sys.executable, "-m", "shardplan_service", "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as session:
                yield session
        finally:
            server.terminate()


def test_a_posted_graph_gets_the_plan_that_python_gives_and_it_can_be_read_again(client):
    assert client.get("/healthz").status_code == 200
    posted = client.post("/v1/plans?wait=60", json=REQUEST)
    local = shardplan.plan(MLP, REQUEST["cluster"], batch=64)
    assert posted.status_code == 200
    assert [posted.json()[key] for key in ("id", "digest", "step_seconds")] == [
        local.id,
        local.digest,
        local.step_seconds,
    ]
    assert client.get(f"/v1/plans/{local.id}").json() == posted.json()
    assert client.get(f"/v1/plans/{'0' * 32}").status_code == 404


def test_a_config_is_captured_by_the_worker(client):
    body = {"model": {"config": llama_config(1, 64)}, "cluster": "cpu:2", "recipe": "tp=2", "seq": 16}
    assert client.post("/v1/estimates", json=body).json()["recipe"]["tp"] == 2


def test_reshard_is_served(client):
    body = {"shape": [512, 512, 512], "mesh": [4, 4], "source": "R,S01,R", "target": "S01,R,R"}
    assert [step["kind"] for step in client.post("/v1/reshard", json=body).json()["steps"]] == ["all_to_all"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cluster": "h10:8"}, "h100"),
        ({"mesh": [3, 3]}, "has 9 devices"),
        ({"bacth": 2}, "bacth: there is no such field"),
        ({"batch": -1}, "batch"),
        ({"recipe": "tp=x"}, "recipe: .*whole number"),
        ({"pins": {"nothing": "R"}}, "matches no parameter"),
        ({"memory_limit": "1 MiB"}, "No plan fits"),
        ({"model": {"graph": mlp_document() | {"nodes": []}}}, "nothing defines"),
        ({"model": str(MLP)}, "There is no model"),
        ({"model": "examples/small_transformer.py:build"}, "There is no model"),
        ({"model": {"file": "x"}}, "must be a preset"),
    ],
)
def test_a_bad_request_gets_a_problem_document(client, change, message):
    reply = client.post("/v1/plans", json=REQUEST | change)
    assert (reply.status_code, reply.headers["content-type"]) == (422, "application/problem+json")
    assert re.search(message, reply.json()["detail"])


def test_a_body_that_is_cut_off_or_too_large_is_refused(client):
    headers = {"content-type": "application/json"}
    assert client.post("/v1/plans", content=b'{"model": ', headers=headers).status_code == 400
    assert client.post("/v1/plans", content=iter([b" " * (1 << 20)] * 65), headers=headers).status_code == 413
