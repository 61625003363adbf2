"""Workers prove posted plans on real ranks."""

import gzip
import json
import os
import secrets
import shutil
import subprocess

import pytest

from shardplan_service.client import Client
from shardplan_workers.store.payloads import pack
from tests.models import mlp
from tests.workers.fixtures import any_backend, needs_redis
from tests.workers.stack import QUICK, Stack, said, until

BODY = {
    "model": {"graph": mlp(16, 32, 8).to_dict()},
    "cluster": "cpu:2",
    "recipe": "tp=2",
    "precision": "fp32",
}
PATIENT = QUICK | {"lease_seconds": 10}


def planned(stack):
    return stack.http.post("/v1/estimates?wait=60", json=BODY).raise_for_status().json()["id"]


@any_backend
def test_a_posted_plan_is_validated_on_real_ranks_and_keeps_its_report(service):
    with Client(service.url) as client:
        report = client.validate(plan_id := planned(service), steps=1, devices="cpu")
    assert (report["ok"], report["backend"], report["ranks"]) == (True, "gloo", 2), report
    (kept,) = service.http.get(f"/v1/plans/{plan_id}/validations").json()["items"]
    assert kept["report"] == service.http.get(f"/v1/validations/{kept['id']}").json()["report"] == report
    assert service.http.post(f"/v1/plans/{plan_id}/validations", json={"hosts": 2}).status_code == 409


def test_a_cached_plan_with_a_forbidden_operator_is_not_run(service):
    """`shardplan batch` can put one there, since it trusts its user's graphs."""
    store = service.store()
    plan = json.loads(gzip.decompress(store.plan(planned(service))))
    next(node for node in plan["graph"]["nodes"] if "relu" in node["op"])["op"] = "aten.from_file"
    store.records.change(lambda change: change.put("plan:own", pack(plan)))
    reply = service.http.post("/v1/plans/own/validations")
    assert reply.status_code == 422 and "allow-list" in reply.json()["detail"]


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable: for each, the command that enters it and its address."""
    names = [f"shardplan-{secrets.token_hex(4)}" for _ in range(2)]
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        lines = [
            f"netns add {names[1]}",
            f"link add cable netns {names[0]} type veth peer cable netns {names[1]}",
        ]
        for number, name in enumerate(names, 1):
            steps = (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up")
            lines += [f"-n {name} {step}" for step in steps]
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield [(["ip", "netns", "exec", name], f"192.0.2.{number}") for number, name in enumerate(names, 1)]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@needs_redis
def test_workers_on_two_hosts_join_one_validation_and_start_again_when_one_is_lost(hosts, tmp_path):
    with Stack(tmp_path, "sqlite", **PATIENT) as stack:
        (inside, address), socket = hosts[0], tmp_path / "s"
        options = ["--bind", address, "--protected-mode", "no", "--unixsocket", socket, "--save", ""]
        said(stack.spawn([*inside, "redis-server", *options]), "(?i)ready to accept")
        stack.start_api(redis_url=f"unix://{socket}")

        def start(prefix, own):
            cable = {"GLOO_SOCKET_IFNAME": "cable"}
            return stack.start_worker(
                "--address", own, prefix=prefix, environment=cable, redis_url=f"redis://{address}"
            )

        workers = [start(*host) for host in hosts]
        asked = {"hosts": 2, "steps": 1, "devices": "cpu"}
        path = f"/v1/plans/{planned(stack)}/validations"
        job_id = stack.http.post(path, json=asked).json()["id"]
        until(lambda: stack.job(job_id)["stage"] == "Validating")
        other = int(stack.job(job_id)["worker"] == workers[0].id)
        workers[other].terminate()
        workers[other] = start(*hosts[other])

        job = stack.job(job_id, wait=200)
        assert (job["state"], job["attempts"]) == ("done", 2), job
        assert (job["report"]["ok"], job["report"]["ranks"]) == (True, 2), job["report"]
        assert set(job["report"]["workers"]) == {worker.id for worker in workers}
        assert job["report"] in [kept["report"] for kept in stack.http.get(path).json()["items"]]
