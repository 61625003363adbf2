"""The routes of a real `shardplan serve` with real workers, on each back end."""

import gzip
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardplan
from tests.denoisers import CONFIGS
from tests.models import MLP, cluster, llama_config, mlp_document
from tests.service.asking import held, quick
from tests.workers.fixtures import any_backend
from tests.workers.stack import until

JSON = {"content-type": "application/json"}
RUNS = 'shardplan_runs_total{kind="plan"}'


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(item, chance) for item in value] if isinstance(value, list) else value


def test_a_posted_graph_gets_the_plan_that_python_gives_and_it_can_be_read_again(service):
    body = quick(
        cluster=cluster(2, 2), pins={"fc*": "S0,R", "fc1.weight": "R,R"}, memory_limit="8GiB", mesh="2x2"
    )
    accepted = service.http.post("/v1/plans", json=body)
    assert (accepted.status_code, accepted.headers["location"]) == (202, f"/v1/jobs/{accepted.json()['id']}")
    job = service.job(accepted.json()["id"], wait=60)
    plan = service.http.get(f"/v1/plans/{job['plan_id']}").json()
    local = shardplan.plan(body.pop("model")["graph"], **body)
    assert (job["state"], job["plan_id"]) == ("done", accepted.json()["plan_id"])
    assert [plan[key] for key in ("id", "digest", "step_seconds")] == [
        local.id,
        local.digest,
        local.step_seconds,
    ]
    assert service.http.get(f"/v1/plans/{'0' * 32}").status_code == 404


def jobs_of(service):
    return {job["id"] for job in service.http.get("/v1/jobs?limit=100").json()["items"]}


def test_fifty_equal_requests_at_once_solve_once(service):
    body, before = held(), service.metric(RUNS)
    bodies = [json.dumps(shuffled(body, random.Random(seed))) for seed in range(50)]
    assert len(set(bodies)) == 50
    with ThreadPoolExecutor(50) as pool:
        earlier = jobs_of(service)
        asked = pool.map(
            lambda text: service.http.post("/v1/plans?wait=120", content=text, headers=JSON), bodies
        )
        until(lambda: len(jobs_of(service) - earlier) == 50)
        service.release(body)
        replies = list(asked)
    assert {(reply.status_code, reply.content) for reply in replies} == {(200, replies[0].content)}
    assert service.metric(RUNS) == before + 1


def test_one_callers_cancel_does_not_end_anothers_job_whose_events_show_progress(service):
    body = held()
    first, second = (service.http.post("/v1/plans", json=body).json() for _ in range(2))
    with service.http.stream("GET", f"/v1/jobs/{second['id']}/events") as stream:
        until(lambda: service.job(first["id"])["state"] != "queued")
        assert service.http.delete(f"/v1/jobs/{first['id']}").json()["state"] == "cancelled"
        events = []
        for line in filter(lambda line: line.startswith("data:"), stream.iter_lines()):
            events.append(json.loads(line[5:]))
            if events[-1]["best_seconds"]:
                service.release(body)
    assert (events[-1]["state"], events[-1]["attempts"], service.job(first["id"])["state"]) == (
        "done",
        1,
        "cancelled",
    )
    assert any(event["stage"] and event["best_seconds"] and event["best_summary"] for event in events)


def test_gzip_goes_both_ways_and_an_etag_saves_the_body(service):
    zipped = gzip.compress(json.dumps(quick(recipe="shard=2")).encode())
    reply = service.http.post(
        "/v1/estimates?wait=60", content=zipped, headers=JSON | {"content-encoding": "gzip"}
    )
    path = reply.headers["content-location"]
    plain = service.http.get(path, headers={"accept-encoding": "identity"})
    assert (reply.headers["content-encoding"], plain.headers.get("content-encoding")) == ("gzip", None)
    assert plain.json() == reply.json() and plain.json()["recipe"]["shard"] == 2
    assert service.http.get(path, headers={"if-none-match": reply.headers["etag"]}).status_code == 304
    assert service.http.get(path, headers={"if-none-match": '"other"'}).status_code == 200


def test_a_saved_cluster_is_the_cluster_and_lists_come_in_pages(service):
    saved = ["a", "a.1", "a1", "b", "c"]
    for name in saved:
        service.http.put(f"/v1/names/clusters/{name}", json={"cluster": cluster(2)}).raise_for_status()
    assert service.http.put("/v1/names/clusters/a", json={"cluster": "h100:8"}).status_code == 409
    listed, after = [], ""
    while after is not None:
        page = service.http.get("/v1/names/clusters", params={"after": after, "limit": 2}).json()
        listed, after = [*listed, [item["name"] for item in page["items"]]], page["next"]
    assert listed == [saved[:2], saved[2:4], saved[4:]]
    body = quick()
    jobs = [
        service.http.post("/v1/plans", json=each).json() for each in (body, body | {"cluster": "saved:a"})
    ]
    assert len({job.get("plan_id", job["id"]) for job in jobs}) == 1
    assert service.http.delete("/v1/names/clusters/a").status_code == 200
    assert (
        "saved as 'a'" in service.http.post("/v1/plans", json=body | {"cluster": "saved:a"}).json()["detail"]
    )


@any_backend
def test_a_config_is_captured_by_a_worker_once_and_its_code_is_never_imported(service):
    (service.folder / "own.py").write_text("open('imported', 'w')")
    config = llama_config(1, 64) | {
        "auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"},
        "_name_or_path": ".",
    }
    body = {"model": {"config": config}, "cluster": "cpu:2", "recipe": "tp=2", "seq": 16}
    assert service.http.post("/v1/estimates?wait=200", json=body).json()["recipe"]["tp"] == 2
    assert not (service.folder / "imported").exists() and not (service.folder / "graphs").exists()
    (blocker := service.folder / "torch.py").write_text("raise ImportError")  # first on a job's path
    again = service.http.post("/v1/estimates?wait=200", json=body | {"recipe": "shard=2"})
    blocker.unlink()
    assert again.json()["recipe"]["shard"] == 2


def test_reshard_is_served(service):
    body = {"shape": [512, 512, 512], "mesh": [4, 4], "source": "R,S01,R", "target": "S01,R,R"}
    assert [step["kind"] for step in service.http.post("/v1/reshard", json=body).json()["steps"]] == [
        "all_to_all"
    ]


def test_nothing_fits_is_remembered(service):
    body = quick(memory_limit="1 MiB")
    for path in ("/v1/plans?wait=60", "/v1/plans"):
        reply = service.http.post(path, json=body)
        assert (reply.status_code, reply.json()["title"]) == (422, "Nothing fits")


FILE_READER = mlp_document()
FILE_READER["nodes"][1] |= {"op": "aten.from_file", "inputs": [], "attrs": {"filename": str(MLP)}}
BAD = {
    "cluster: .*h100": {"cluster": "h10:8"},
    "cluster: .*not read here": {"cluster": str(MLP)},
    "131,072 devices; .*MAX_DEVICES": {"cluster": "h100:16384x8"},
    "has 9 devices": {"mesh": [3, 3]},
    "bacth: there is no such field": {"bacth": 2},
    "Did you mean 'launcher'": {"for": "torch"},
    "^batch: ": {"batch": -1},
    "time_limit: .*MAX_JOB_SECONDS": {"time_limit": 5000},
    "recipe: .*whole number": {"recipe": "tp=x"},
    "matches no parameter": {"pins": {"nothing": "R"}},
    "model: .*nothing defines": {"model": {"graph": mlp_document() | {"nodes": []}}},
    "100,00. nodes; .*MAX_NODES": {"model": {"graph": mlp_document() | {"nodes": [0] * 100_000}}},
    "from_file.*allow-list": {"model": {"graph": FILE_READER}},
    "600 layers; .*MAX_LAYERS": {"model": {"config": llama_config(600)}},
    "^model: ": {"model": {"config": llama_config(10**400)}},
    "There is no model '/": {"model": str(MLP)},
    "There is no model 'ex": {"model": "examples/small_transformer.py:build"},
    "must be a preset": {"model": {"file": "x"}},
    "nests deeper": {"model": json.loads('{"a":' * 40 + "1" + "}" * 40)},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_request_gets_a_problem_document(service, message):
    reply = service.http.post("/v1/plans?wait=60", json=quick(**BAD[message]))
    assert (reply.status_code, reply.headers["content-type"]) == (422, "application/problem+json")
    assert re.search(message, reply.json()["detail"])


def test_a_body_that_is_broken_or_too_large_is_refused(service):
    def status(content, **headers):
        return service.http.post("/v1/plans", content=content, headers=JSON | headers).status_code

    zipped = {"content-encoding": "gzip"}
    for broken in (
        b'{"model": ',
        b'{"batch": NaN}',
        b'{"batch": 1, "batch": 2}',
        rb'{"model": "\ud800"}',
        b"\xff",
    ):
        assert status(broken) == 400
    assert status(b"[" * 100_000) == 422
    assert status(b"{}", **zipped) == status(gzip.compress(b"{}")[:-4], **zipped) == 400
    assert (
        status(b"{}", **{"content-encoding": "br"}) == status(b"{}", **{"content-type": "text/plain"}) == 415
    )
    assert (
        status(iter([b" " * (1 << 20)] * 33)) == status(gzip.compress(b" " * (33 << 20), 1), **zipped) == 413
    )


def test_a_diffusers_config_is_planned_at_its_latent_size(service):
    body = {"model": {"config": CONFIGS["wan"]}, "cluster": "h100:2", "recipe": "ulysses=2", "batch": 2}
    plan = service.http.post("/v1/estimates?wait=120", json=body | {"latent_size": "3x4x10", "seq": 5}).json()
    assert (plan["workload"]["model"], plan["workload"]["seq"]) == ("WanTransformer3DModel", 3 * 2 * 5)
