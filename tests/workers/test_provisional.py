"""A plan whose search timed out is not the last word on its request."""

import pytest

from shardplan_workers.store import named_records as names
from shardplan_workers.store.job_model import Failure, JobResult
from shardplan_workers.store.named_records import Named
from tests.workers.stack import until
from tests.workers.test_store import made, submit, take


def found(content, seconds, *, timed_out):
    outcome = made(content=content)
    outcome.figures = outcome.figures.model_copy(update={"step_seconds": seconds, "timed_out": timed_out})
    return outcome


@pytest.fixture
def store(stack):
    """It holds a validated plan of 2 s that has stopped answering its request."""
    store = stack.store(provisional_seconds=0.05)
    submit(store)
    take(store).finish(found(b"rough", 2, timed_out=True))
    submit(store, kind="validation")
    take(store).finish(JobResult(report={"ok": True}))
    until(lambda: store.answer("p") is None)
    assert store.plan("p") == b"rough"
    return stack.store()


@pytest.mark.parametrize(
    ("second", "kept", "final"),
    [
        (found(b"faster", 1, timed_out=False), b"faster", True),
        (found(b"faster", 1, timed_out=True), b"faster", False),
        (found(b"equal", 2, timed_out=False), b"rough", True),
        (found(b"slower", 3, timed_out=True), b"rough", False),
        (JobResult(plan_id="p", error=Failure(cause="no_fit", detail="No.")), b"rough", False),
    ],
)
def test_it_is_searched_again_and_replaced_only_by_a_faster_plan(store, second, kept, final):
    job = submit(store)
    assert job.state == "queued"
    take(store).finish(second)
    assert store.answer("p") == kept and submit(store).state == "done"
    (listed,) = store.plans("ann").items
    assert listed == store.job(job.id).figures and listed.timed_out != final
    assert bool(store.records.get(["reports:p"])[0]) == (kept == b"rough")


def test_a_named_one_stays(store):
    submit(store)
    names.save(store, "plans", Named(name="run", owner="ann", plan_id="p"), replace=False)
    assert store.answer("p") == b"rough"
    take(store).finish(found(b"faster", 1, timed_out=False))
    assert store.answer("p") == b"rough"
