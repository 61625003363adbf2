"""A store that is full, evicts records or is flushed."""

import json
import os
import sys

import psutil
import pytest
import redis

from shardplan_workers.store import plan_records
from tests.service.asking import held, quick
from tests.workers.fixtures import needs_redis
from tests.workers.stack import SHARDPLAN, until

only_redis = pytest.mark.parametrize("backend", [pytest.param("redis", marks=needs_redis)], indirect=True)


def lose(store, *keys):
    store.records.change(lambda change: [change.delete(key) for key in keys])


@only_redis
def test_eviction_spares_the_request_of_a_plan_that_is_read(stack):
    plan_id = stack.start().http.post("/v1/plans?wait=60", json=quick()).json()["id"]
    with redis.Redis(port=stack.redis_port) as connection:
        connection.config_set("appendonly", "no")
        connection.config_set("maxmemory-policy", "volatile-ttl")  # evicts by expiry, so the order is ours
        connection.pexpire(f"shardplan:plan:{plan_id}", 10**11)
        connection.config_set("maxmemory", connection.info()["used_memory"] + (2 << 20))
        for number in range(400):
            connection.set(f"other{number}", os.urandom(20_000), px=10**10)
        assert connection.info()["evicted_keys"] > 200
        connection.config_set("maxmemory", 0)
    reply = stack.http.post(f"/v1/plans/{plan_id}/variants?wait=60", json={"batch": 8})
    assert reply.json()["workload"]["batch"] == 8


def test_a_request_sent_again_restores_its_plans_records_and_they_go_with_the_plan(stack):
    http, store, body = stack.start().http, stack.store(), quick()
    plan_id = http.post("/v1/plans?wait=60", json=body).json()["id"]
    records = [f"{kind}:{plan_id}" for kind in ("request", "figures", "askers")]
    for path, sent in (("/v1/plans", body), ("/v1/batches", [body])):
        lose(store, *records[:2])
        http.post(path, json=sent).raise_for_status()
        assert http.post(f"/v1/plans/{plan_id}/variants", json={}).json()["id"] == plan_id
        assert [item["plan_id"] for item in http.get("/v1/plans").json()["items"]] == [plan_id]
    plan_records.drop_orphans(store.records, "")
    assert all(store.records.get(records))
    lose(store, f"plan:{plan_id}")
    until(lambda: not any(store.records.get(records)))


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of another process's files")
def test_a_full_store_is_not_ready(stack):
    http = stack.start_api()
    assert http.get("/readyz").status_code == 200

    def fill(is_full):
        if stack.backend == "sqlite":
            size = (stack.folder / "store.sqlite3-wal").stat().st_size if is_full else psutil.RLIM_INFINITY
            psutil.Process(stack.api.pid).rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))
        else:
            with redis.Redis(port=stack.redis_port) as connection:
                connection.config_set("maxmemory", int(is_full))

    for is_full, statuses in ((True, [503, 503, 200]), (False, [202, 200, 200])):
        fill(is_full)
        replies = http.post("/v1/plans", json=quick()), http.get("/readyz"), http.get("/v1/plans")
        assert [reply.status_code for reply in replies] == statuses
        assert http.get("/readyz?writes=false").status_code == 200


@only_redis
@pytest.mark.parametrize("loss", ["everything", "an ended job"])
def test_a_batch_on_a_server_outlives_the_loss_of(stack, loss):
    rows = quick(), held(), quick()
    (file := stack.folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    store = stack.start().store()
    command = stack.spawn([*SHARDPLAN, "batch", file, "--server", stack.url, "-o", "results.csv"])
    until(lambda: store.records.counts().get("runs:plan") == 2)
    if loss == "everything":
        with redis.Redis(port=stack.redis_port) as connection:
            connection.flushall()
    else:
        lose(store, f"job:{stack.http.get('/v1/jobs').json()['items'][-1]['id']}")
    stack.release(*rows)
    assert command.wait(120) == 0, command.log.read_text()
    assert (stack.folder / "results.csv").read_text().count(",done,") == 3
