"""The rules of the Store, on each back end, with the test in the workers' place."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardplan.errors import InputError
from shardplan_workers.store import leases, listings
from shardplan_workers.store import named_records as names
from shardplan_workers.store.job_model import Failure, Figures, Job, JobResult, Progress
from shardplan_workers.store.job_store import ConflictError, NotYoursError, new_id
from shardplan_workers.store.named_records import Named
from tests.workers.stack import until

BRIEF = {"lease_seconds": 0.1, "heartbeat_seconds": 0.05}


def submit(store, plan_id="p", owner="ann", **fields):
    return store.submit(Job(id=new_id(), plan_id=plan_id, owner=owner, **fields), b"payload")


def take(store, queues=("plan", "batch")):
    return leases.claim(store, store.records.receive(queues), "worker")


def made(plan_id="p", content=b"plan"):
    numbers = dict.fromkeys(
        ["step_seconds", "tokens_per_second", "mfu", "peak_bytes", "micro_batch", "passes"], 1
    )
    figures = Figures(
        plan_id=plan_id, model="m", summary="s", fits=True, mesh=[1], recompute="none", **numbers
    )
    return JobResult(plan_id=plan_id, plan=content, figures=figures)


def test_racing_submissions_share_one_work_and_racing_claims_have_one_winner(stack):
    stores = [stack.store() for _ in range(4)]
    stores[0].check_format()
    with ThreadPoolExecutor(16) as pool:
        jobs = list(pool.map(lambda n: submit(stores[n % 4]), range(40)))
        delivery = stores[0].records.receive(["plan"])
        assert delivery.work_id == "p" and stores[0].records.receive(["plan"]) is None
        (lease,) = filter(
            None, pool.map(lambda n: leases.claim(stores[n % 4], delivery, "worker"), range(16))
        )
    assert lease.payload == b"payload" and lease.finish(made())
    assert [job.state for job in stores[0].jobs([job.id for job in jobs])] == ["done"] * 40
    assert submit(stores[0]).state == "done"


def test_only_the_newest_lease_can_finish(stack):
    store = stack.store(**BRIEF)
    job, old = submit(store), take(store)
    time.sleep(0.15)
    leases.sweep(store)
    new = take(store)
    assert not old.renew(Progress()) and not old.finish(made(content=b"old")) and not old.give_back()
    assert new.finish(made(content=b"new")) and not new.finish(made(content=b"again"))
    assert (store.plan("p"), store.job(job.id).attempts, store.records.counts()["jobs:plan:done"]) == (
        b"new",
        2,
        1,
    )


def test_work_stops_with_its_last_job_and_a_late_result_is_not_taken_for_the_next(stack):
    store = stack.store()
    first, second, lease = submit(store), submit(store, owner="bo"), take(store)
    with pytest.raises(NotYoursError):
        store.cancel(second.id, "ann")
    assert store.cancel(first.id, "ann").state == "cancelled"
    assert lease.renew(Progress(stage="Searching")) and store.job(second.id).stage == "Searching"
    store.cancel(second.id, "bo")
    third = submit(store)
    assert not lease.renew(Progress()) and not lease.finish(made())
    assert store.job(third.id).state == "queued"


def test_an_id_that_was_received_but_never_claimed_is_delivered_again_and_no_other(stack):
    store = stack.store(lease_seconds=0.5, heartbeat_seconds=0.1)
    submit(store, "lost"), submit(store, "waiting")
    store.records.receive(["plan"])
    time.sleep(0.55)
    leases.sweep(store), leases.sweep(store)
    received = [store.records.receive(["plan"]) for _ in range(3)]
    assert [each and each.work_id for each in received] == ["waiting", "lost", None]


def test_work_that_is_claimed_through_an_old_delivery_still_outlives_its_worker(stack):
    store = stack.store(**BRIEF)
    job, old = submit(store), store.records.receive(["plan"])
    time.sleep(0.15)
    leases.sweep(store)
    assert leases.claim(store, old, "slow") and take(store) is None
    until(lambda: leases.sweep(store) or store.job(job.id).state == "queued", 5)
    assert take(store).finish(made())


def test_launchers_go_before_batches_even_for_a_row_that_is_queued_already(stack):
    store = stack.store()
    for row in "abc":
        submit(store, row, queue="batch")
    submit(store, "launcher"), submit(store, "c")
    assert [take(store).work.id for _ in range(4)] == ["launcher", "c", "a", "b"]


def test_a_shutdown_is_no_crash_and_a_crash_is_not_cached(stack):
    store = stack.store(attempts=2)
    job = submit(store)
    for crash in (None, None, "one", "it was killed"):
        assert store.job(job.id).state == "queued"
        take(store).give_back(crash)
    assert "2 times" in store.job(job.id).error.detail and "it was killed" in store.job(job.id).error.detail
    assert submit(store).state == "queued"
    take(store).finish(JobResult(plan_id="p", error=Failure(cause="no_fit", detail="Too large.")))
    assert submit(store).error.cause == "no_fit"


def test_plans_and_ended_jobs_expire_but_not_jobs_in_flight_or_named_plans_with_their_reports(stack):
    store = stack.store(plan_ttl_seconds=1.5, job_ttl_seconds=1.5)
    for plan_id in ("named", "plain"):
        ended = submit(store, plan_id)
        take(store).finish(made(plan_id))
        if plan_id == "named":
            validation = submit(store, plan_id, kind="validation")
            take(store).finish(JobResult(report={"ok": True}))
            assert names.save(store, "plans", Named(name="run", owner="ann", plan_id=plan_id), replace=False)
    flying = submit(store, "flying")
    until(lambda: store.plan("plain") is None and store.job(ended.id) is None)
    store.records.drop_expired()
    listings.prune(store.records, "")
    assert [figures.plan_id for figures in store.plans("ann", limit=1).items] == ["named"]
    assert store.job(flying.id).state == "queued" and take(store).payload == b"payload"
    assert store.plan("named") and store.job(validation.id).report == {"ok": True}
    names.remove(store, "plans", "run", "ann")
    until(lambda: store.plan("named") is None and store.job(validation.id) is None)


def test_a_name_changes_only_when_its_owner_says_so(stack):
    store = stack.store()
    names.save(store, "clusters", Named(name="c", owner="ann", cluster={"a": 1}), replace=False)
    for owner, replace, error in (("ann", False, ConflictError), ("bo", True, NotYoursError)):
        with pytest.raises(error):
            names.save(store, "clusters", Named(name="c", owner=owner, cluster={"a": 2}), replace=replace)
    names.save(store, "clusters", Named(name="c", owner="ann", cluster={"a": 3}), replace=True)
    assert names.find(store, "clusters", "c").cluster == {"a": 3}


def test_a_plan_is_cached_under_the_id_that_its_worker_gives_it(stack):
    store = stack.store()
    job = submit(store, "before-the-upgrade")
    take(store).finish(made("after"))
    assert (store.plan("before-the-upgrade"), store.job(job.id).plan_id) == (None, "after")


def test_validations_over_several_hosts_take_turns(stack):
    store = stack.store()
    for name in "ab":
        store.submit(Job(id=name, kind="validation", plan_id="p", owner="ann"), b"", hosts=2)
    first = take(store)
    assert take(store) is None
    first.finish(JobResult(report={"ok": True}))
    leases.sweep(store)
    assert take(store).work.id == "b"


def test_a_store_of_a_later_format_is_refused(stack):
    store = stack.store()
    store.check_format()
    store.records.change(lambda change: change.put("format", b"2"))
    with pytest.raises(InputError, match="format 2"):
        store.check_format()


def test_a_job_sent_again_is_the_same_job_until_its_plan_has_left_the_cache(stack):
    store, job = stack.store(), Job(id="same", plan_id="p", owner="ann")
    store.submit(job, b"payload")
    assert take(store).finish(made())
    assert store.submit(job, b"payload").state == "done"
    store.records.change(lambda change: change.delete("plan:p"))
    assert store.submit(job, b"payload").state == "queued"
