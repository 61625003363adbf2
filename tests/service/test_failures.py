"""Every accepted job ends, once, whatever is killed or restarted."""

import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardplan_service.client import Client
from tests.models import ROOT
from tests.service.asking import held, quick
from tests.sweeps import share
from tests.workers.fixtures import needs_redis
from tests.workers.stack import QUICK, Stack, is_alive, job_processes, said, until

DONE = 'shardplan_jobs_total{kind="plan",state="done"}'


def accept(stack, body):
    reply = stack.http.post("/v1/plans", json=body)
    assert reply.status_code == 202
    return reply.json()["id"]


def running(stack, job_id, attempt=1):
    until(
        lambda: (job := stack.job(job_id))["attempts"] == attempt and job["stage"] not in (None, "Starting")
    )


def test_another_worker_takes_up_a_killed_workers_job(stack):
    stack.start_api()
    first = stack.start_worker()
    running(stack, job_id := accept(stack, body := held()))
    (process,) = job_processes(first)
    first.kill()
    until(lambda: not is_alive(process), 5)
    stack.release(body)
    second = stack.start_worker()
    job = stack.job(job_id, wait=60)
    assert (job["state"], job["attempts"], job["worker"], stack.metric(DONE)) == ("done", 2, second.id, 1)


def test_a_job_that_keeps_killing_its_process_or_its_worker_fails_with_the_cause(stack):
    stack.start_api()
    worker = stack.start_worker()
    job_id = accept(stack, held())
    running(stack, job_id)
    job_processes(worker)[0].kill()
    assert "killed by SIGKILL" in said(worker, ".*job crashed.*")[0]
    for attempt in (2, 3):
        running(stack, job_id, attempt)
        worker.kill()
        killed, worker = worker, stack.start_worker()
    error = stack.job(job_id, wait=60)["error"]
    assert error["cause"] == "crashed" and "3 times" in error["detail"] and killed.id in error["detail"]
    assert stack.http.post("/v1/plans?wait=60", json=quick()).status_code == 200


def test_jobs_outlive_a_killed_api_and_a_client_rides_it_out(stack):
    stack.start()
    running(stack, job_id := accept(stack, first := held()))
    body, local = held(), psutil.Process(stack.api.pid).children(recursive=True)
    with ThreadPoolExecutor() as pool, Client(stack.url, deadline=120) as client:
        asked = pool.submit(client.plan, **body)
        until(lambda: len(stack.http.get("/v1/jobs").json()["items"]) == 2)
        stack.api.kill()
        until(lambda: not any(map(is_alive, local)), 10)
        stack.release(first, body)
        stack.start_api(*("--jobs", "1") * (stack.backend == "sqlite"))
        assert asked.result().fits and stack.job(job_id, wait=60)["state"] == "done"
    assert stack.metric('shardplan_jobs_total{kind="plan",state="failed"}') == 0
    assert stack.metric(DONE) == len(stack.http.get("/v1/jobs").json()["items"])


@needs_redis
def test_with_redis_down_the_api_says_so_at_once_and_its_jobs_end_after_a_restart(tmp_path):
    with Stack(tmp_path, "redis", **QUICK) as stack:
        stack.start()
        bodies = held(), held(), quick(), quick()
        job_ids = [accept(stack, body) for body in bodies]
        running(stack, job_ids[0])
        stack.redis.kill()
        stack.redis.wait()
        stack.release(*bodies)
        for reply in (stack.http.post("/v1/plans", json=quick()), stack.http.get("/readyz")):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            assert reply.elapsed.total_seconds() < 2  # less than one time-out, so nothing was waited for
        assert stack.http.get("/healthz").status_code == 200 and stack.metric("shardplan_store_up") == 0
        time.sleep(QUICK["lease_seconds"])
        stack.start_redis()
        assert [stack.job(job_id, wait=60)["state"] for job_id in job_ids] == ["done"] * 4
        assert stack.metric(DONE) == 4 and stack.http.get("/readyz").status_code == 200

        stack.redis.send_signal(signal.SIGSTOP)
        assert stack.http.get("/readyz").status_code == 503
        stack.redis.send_signal(signal.SIGCONT)
        until(lambda: stack.http.get("/readyz").status_code == 200)
        assert stack.http.post("/v1/plans?wait=60", json=quick()).status_code == 200


def test_a_shutdown_answers_those_who_wait_and_hands_work_back(stack):
    stack.start_api()
    worker = stack.start_worker()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(stack.http.post, "/v1/plans?wait=200", json=held())
        running(stack, job_id := until(lambda: stack.http.get("/v1/jobs").json()["items"])[0]["id"])
        stack.api.terminate()
        worker.terminate()
        assert (waiting.result().status_code, stack.api.wait(30), worker.wait(30)) == (202, 0, 0)
    store = stack.store()
    assert (
        store.job(job_id).state == "queued"
        and not store.records.counts()["crashes:plan"]
        and not store.workers()
    )


def test_the_last_cancel_kills_the_process_and_so_does_a_limit(stack):
    stack.start_api()
    worker = stack.start_worker()
    running(stack, job_id := accept(stack, held()))
    stack.http.delete(f"/v1/jobs/{job_id}")
    said(worker, "job left")
    assert not job_processes(worker)
    for limit in ({"max_job_seconds": 0.3}, {"max_job_bytes": "10MiB"}):
        worker.terminate()
        worker.wait()
        worker = stack.start_worker(**limit)
        reply = stack.http.post("/v1/plans?wait=60", json=held())
        assert reply.status_code == 422 and next(iter(limit)).upper() in reply.json()["detail"]
        assert not job_processes(worker)


def test_a_changed_cost_table_or_planner_misses_the_cache_but_a_name_lasts(stack):
    stack.forks = False
    copy = stack.folder / "shardplan"  # the stack's processes start in its folder, so they import this
    shutil.copytree(ROOT / "planner" / "shardplan", copy)
    where = [sys.executable, "-c", "import shardplan; print(shardplan.__file__)"]
    assert str(copy) in subprocess.check_output(where, cwd=stack.folder, text=True)
    stack.start_api()
    stack.start_worker()
    body = quick(cluster="h100:2")
    plan = stack.http.post("/v1/plans?wait=60", json=body).json()
    stack.http.put("/v1/names/plans/run-1", json={"plan_id": plan["id"]}).raise_for_status()
    changes = [
        ("version.py", "", 200),
        ("cluster/devices.toml", None, 202),
        ("version.py", '__version__ = "99.0"\n', 202),
        ("search/bounds/lower_bounds.py", "# changed\n", 202),
    ]
    for name, added, status in share(changes, stack.backend == "redis", 2):
        text = (copy / name).read_text()
        (copy / name).write_text(text.replace("3.35 TB/s", "3 TB/s") if added is None else text + added)
        stack.api.kill()
        stack.api.wait()
        assert stack.start_api().post("/v1/plans", json=body).status_code == status, name
        assert stack.http.get("/v1/names/plans/run-1").json() == plan
        (copy / name).write_text(text)


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_serve_replaces_its_own_worker(stack):
    stack.start()
    until(lambda: stack.http.get("/v1/workers").json()["items"])
    psutil.Process(stack.api.pid).children()[0].kill()
    assert stack.http.post("/v1/plans?wait=60", json=quick()).status_code == 200
