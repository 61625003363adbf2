"""Redis's own view of the queues, and the move from RQ's lists."""

import threading
import time
from dataclasses import replace

import pytest
import redis

from shardplan_workers.store import leases
from shardplan_workers.store.job_model import Progress
from tests.workers.fixtures import needs_redis
from tests.workers.test_store import made, submit, take

pytestmark = [needs_redis, pytest.mark.parametrize("backend", ["redis"], indirect=True)]
PLANS = "shardplan:stream:plan"
HOUR = 3_600_000


@pytest.fixture
def server(stack):
    with redis.Redis(port=stack.redis_port, decode_responses=True) as connection:
        yield connection


def pending(server):
    return server.xpending_range(PLANS, "workers", "-", "+", 10)


def as_an_earlier_release_has_it(server, lists):
    """The keys are those of `released/redis-dump.json.gz`."""
    server.delete(*server.keys("shardplan:stream:*"))
    for queue, ids in lists.items():
        server.sadd("rq:queues", f"rq:queue:shardplan-{queue}")
        for each in ids:
            server.rpush(f"rq:queue:shardplan-{queue}", each)
            server.hset(f"rq:job:{each}", "status", "queued")


@pytest.mark.parametrize("query", ["", "?protocol=2", "?protocol=3"])
def test_an_entry_is_pending_while_its_work_runs_and_is_gone_when_it_ends(stack, server, query):
    store = stack.store(redis_url=stack.settings["redis_url"] + query, lease_seconds=600)
    submit(store)
    lease = take(store)
    (entry,) = pending(server)
    server.xclaim(PLANS, "workers", "worker", 0, [entry["message_id"]], idle=HOUR)
    assert lease.renew(Progress()) and store.records.overdue(600) == []
    server.xclaim(PLANS, "workers", "worker", 0, [entry["message_id"]], idle=HOUR)
    assert store.records.overdue(600) == [lease.delivery]
    assert lease.finish(made()) and (pending(server), server.xlen(PLANS)) == ([], 0)


def test_cancelled_and_promoted_work_leaves_no_entry(stack, server):
    store = stack.store()
    store.cancel(submit(store, "cancelled").id, "ann")
    submit(store, queue="batch"), submit(store)
    assert take(store) is None
    lease = take(store)
    assert take(store) is None and lease.finish(made())
    leases.sweep(store)
    assert [server.xlen(f"shardplan:stream:{queue}") for queue in ("plan", "batch")] == [0, 0]


def test_work_runs_again_after_redis_lost_its_claim_in_a_restart(stack, server):
    store = stack.store()
    job = submit(store)
    server.save()
    forgotten = take(store)
    server.close()
    stack.redis.kill()
    stack.redis.wait()
    stack.start_redis("--appendonly", "no")  # from the snapshot
    store = stack.store()
    forgotten = replace(forgotten, store=store)
    assert not forgotten.renew(Progress()) and not forgotten.give_back()
    assert server.xlen(PLANS) == 1
    assert take(store).finish(made()) and store.job(job.id).state == "done"


def test_a_waiting_worker_wakes_for_new_work_and_takes_one_entry(stack, server):
    store = stack.store()
    both = [("batch", "row"), ("plan", "single")]
    sender = threading.Timer(0.1, store.records.change, [lambda change: change.tickets.extend(both)])
    sender.start()
    first = store.records.receive(["plan", "batch"])
    sender.join()
    assert (first.work_id, store.records.receive(["batch"]).work_id) == ("single", "row")


def test_work_in_rqs_lists_keeps_its_order_and_work_taken_from_them_is_not_lost(stack, server):
    store = stack.store(lease_seconds=0.1, heartbeat_seconds=0.05)
    running = submit(store, "running")
    take(store)
    for name in ("received", "z", "a"):
        submit(store, name)
    submit(store, "row", queue="batch")
    as_an_earlier_release_has_it(server, {"plan": ["z", "cancelled", "a"], "batch": ["row"]})
    server.sadd("rq:queues", "rq:queue:of-another-program")
    leases.sweep(store)
    server.rpush("rq:queue:shardplan-plan", "z")  # an earlier worker that still runs puts it back
    server.sadd("rq:queues", "rq:queue:shardplan-plan")
    leases.sweep(store)
    assert server.keys("rq:*") == ["rq:queues"] and server.smembers("rq:queues") == {
        "rq:queue:of-another-program"
    }
    assert server.xlen(PLANS) == 4 and take(store) is None  # it still counts as running

    time.sleep(0.15)
    leases.sweep(store)
    assert [take(store).work.id for _ in range(5)] == ["z", "a", "received", "running", "row"]
    assert store.job(running.id).attempts == 2
