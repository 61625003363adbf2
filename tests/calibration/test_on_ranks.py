"""Real ranks: a worker's calibration, and the bytes that a plan sends between two hosts."""

import contextlib
import sys
from functools import partial

import pytest
from torch.distributed.device_mesh import init_device_mesh

import shardplan
from benchmarks.slow_network.contenders import Kind, Setting
from benchmarks.slow_network.link import UnavailableError, slow_link
from benchmarks.slow_network.link_ranks import LinkRanks
from benchmarks.slow_network.models import Job, decoder
from benchmarks.slow_network.sharded_rivals import fsdp
from benchmarks.slow_network.turns import in_turns, plain_losses
from shardplan.cluster import load_cluster
from tests.calibration.printed import nccl_log
from tests.service.asking import quick
from tests.workers.stack import QUICK, Stack

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SLOW = {
    "device": "cpu",
    "levels": [
        {"name": "nodes", "size": 2, "bandwidth": "25 Mb/s", "latency": "200 us"},
        {"name": "processes", "size": 2, "bandwidth": "1 GB/s", "latency": "100 us"},
    ],
}


@pytest.fixture
def link():
    """Not slowed down, since only bytes are counted."""
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(slow_link())
        except UnavailableError as error:
            pytest.skip(str(error))
        yield made


def hsdp(model, inputs):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fsdp(Setting(Kind.FSDP), model, inputs, mesh)


def test_the_plan_sends_fewer_bytes_over_the_slow_link_than_any_of_torchs_ways(link):
    job = Job(partial(decoder, batch=16, vocab=4096, layers=2))
    graph = shardplan.capture(*job.build())
    plans = {
        "planner": shardplan.plan(graph, SLOW, precision="fp32"),
        "flat": shardplan.plan(graph, SLOW, precision="fp32", stages=1),
        "ours": shardplan.estimate(graph, SLOW, precision="fp32", recipe="replicate=2,shard=2,zero=1"),
    }
    baselines = {"DDP": Setting(Kind.DDP), "HSDP": hsdp}  # FSDP2 and tensor parallelism send more
    with LinkRanks(link, per_host=2) as ranks:
        results = ranks.call(in_turns, job, plans | baselines, 1, timeout=900)
    crossed = {name: result.crossed_bytes for name, result in results.items()}

    # Each host must get the other's sum once. A ring of four crosses with one and a half times that.
    gradients = 4 * plans["ours"].workload.parameter_count
    for name, least in (("ours", gradients), ("HSDP", gradients), ("DDP", 1.5 * gradients)):
        assert least <= crossed[name] <= 1.12 * least, crossed
    assert 1.2 * crossed["flat"] < min(crossed[name] for name in baselines), crossed

    # With a stage on each host, only the hidden states cross one way, and their gradients the other.
    hidden_states = 4 * 16 * 128 * 128
    assert len(plans["planner"].stages) == 2 and len(plans["flat"].stages) == 1
    assert hidden_states <= crossed["planner"] <= 1.12 * hidden_states, crossed
    assert crossed["planner"] < crossed["flat"], crossed
    expected = plain_losses(job, 2)
    for name, result in results.items():
        assert result.losses[:2] == pytest.approx(expected, rel=1e-5), name


def test_workers_calibrate_from_logs_a_step_and_their_own_ranks(tmp_path):
    with Stack(tmp_path, "sqlite", **QUICK | {"lease_seconds": 60}) as stack:
        http = stack.start_api()
        for _ in range(2):
            stack.start_worker("--address", "127.0.0.1", environment={"GLOO_SOCKET_IFNAME": LOOPBACK})

        def report(**body):
            job = http.post("/v1/calibrations?wait=280", json=body).raise_for_status().json()
            assert job["state"] == "done" and http.get(f"/v1/calibrations/{job['id']}").json() == job, job
            return job["report"]

        fitted = report(logs=[nccl_log("all_gather", 2, 8)], nodes=16)["cluster"]
        assert load_cluster(fitted).devices == 128
        http.put("/v1/names/clusters/ours", json={"cluster": fitted}).raise_for_status()
        plan = http.post(
            "/v1/estimates?wait=60", json=quick(cluster="saved:ours", batch=128, recipe="shard=128")
        ).json()
        corrected = report(cluster="saved:ours", plan_id=plan["id"], step_seconds=2 * plan["step_seconds"])
        assert corrected["cluster"]["device"]["correction"] == 2

        measured = report(measure={"devices": "cpu", "hosts": 2, "ranks": 1, "quick": True})
        assert [level["size"] for level in measured["cluster"]["levels"]] == [2, 1]
        assert len(set(measured["workers"])) == 2
        assert {"matmul kernels", "collectives over 'nodes'"} <= {fit["what"] for fit in measured["fits"]}

        (tmp_path / "cluster.yaml").write_text("device: h100\nlevels: []")
        for body, status, words in (
            ({"logs": ["one\n1024 256 float sum -1"]}, 422, "logs[0], line 2: the row is cut off"),
            ({"logs": ["cluster.yaml"]}, 422, "no table of nccl-tests"),
            ({"cluster": "cluster.yaml", "measure": {}}, 422, "files are not read"),
            ({}, 422, "Give logs"),
            ({"plan_id": "gone", "step_seconds": 1}, 404, "no such plan"),
            ({"measure": {"hosts": 3}}, 409, "needs 3 worker"),
        ):
            reply = http.post("/v1/calibrations", json=body)
            assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
