"""The Store as workers see it: claim delivered work, keep the lease, and finish only while holding it.

The queue may deliver an id twice, or to a second worker while the first still runs. So each claim writes a new
fencing token into the work, and only that token's holder can change it. Unfinished work always has an entry in its
queue, since the newest one is acknowledged only by a transaction that ends the work or queues it again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shardplan_workers.store import plan_records
from shardplan_workers.store.job_model import Failure, Figures, Job, JobResult, Progress, WorkItem
from shardplan_workers.store.job_store import Store, enqueue, figures_of, forget, new_id, retime, transaction
from shardplan_workers.store.records import Change, Delivery, Receipt

REFUSAL_SECONDS = 3600
"""How long 'nothing fits' and 'bad input' are cached."""


@dataclass(frozen=True)
class Lease:
    """One attempt at some work. Each method does nothing, and returns False, once the lease is lost."""

    store: Store
    work: WorkItem
    payload: bytes
    delivery: Delivery

    def renew(self, progress: Progress) -> bool:
        def edit(change: Change) -> bool:
            work = _held(change, self.work.id, self.work.token)
            if work is None or _end_if_leaderless(self.store, change, work):
                return False
            work.lease_until, work.progress = change.now + self.store.settings.lease_seconds, progress
            change.put(f"work:{work.id}", work)
            change.receipts[self.delivery] = Receipt.EXTEND
            return True

        return self.store.records.change(edit)

    def finish(self, outcome: JobResult) -> bool:
        def end(change: Change, work: WorkItem) -> None:
            _end(self.store, change, work, _cache(self.store, change, work, outcome))

        return self._close(end)

    def give_back(self, crash: str | None = None) -> bool:
        """Queues the work again. Too many crashes fail it instead."""
        return self._close(partial(_retry, self.store, crash=crash))

    def _close(self, conclude: Callable[[Change, WorkItem], None]) -> bool:
        def edit(change: Change) -> bool:
            # If Redis lost the claim in a restart, this is the work's only entry. So only the holder acknowledges.
            if work := _held(change, self.work.id, self.work.token):
                change.receipts[self.delivery] = Receipt.ACKNOWLEDGE
                conclude(change, work)
            return work is not None

        return self.store.records.change(edit)


@transaction
def claim(store: Store, change: Change, delivery: Delivery, worker: str) -> Lease | None:
    """Starts an attempt, unless the work has ended, is running or must wait."""
    token, work = new_id(), change.read(f"work:{delivery.work_id}", WorkItem)
    if work is None or (work.token is None and _end_if_leaderless(store, change, work)):
        change.receipts[delivery] = Receipt.ACKNOWLEDGE
        return None
    if work.token or (work.hosts > 1 and not _take_rendezvous(change, work, token)):
        change.receipts[delivery] = Receipt.RELEASE
        return None
    work.token, work.lease_until = token, change.now + store.settings.lease_seconds
    work.progress = Progress(stage="Starting", attempts=work.progress.attempts + 1, worker=worker)
    change.put(f"work:{work.id}", work)
    change.members[f"queued:{work.queue}", work.id] = False
    change.members["running", work.id] = True
    change.counts[f"runs:{work.kind}"] += 1
    change.receipts[delivery] = Receipt.EXTEND
    return Lease(store, work, change.get(f"payload:{work.id}") or b"", delivery)


def sweep(store: Store) -> None:
    """Queues overdue deliveries again, for any worker that is free. A silent worker's counts as a crash."""
    for delivery in store.records.overdue(store.settings.lease_seconds):
        _requeue(store, delivery)


@transaction
def _requeue(store: Store, change: Change, delivery: Delivery) -> None:
    work = change.read(f"work:{delivery.work_id}", WorkItem)
    if work and work.token:
        if work.lease_until >= change.now:
            return
        crash = f"its worker {work.progress.worker} stopped answering at the stage '{work.progress.stage}'"
        _retry(store, change, work, crash)
    elif work:
        enqueue(change, work)
    change.receipts[delivery] = Receipt.ACKNOWLEDGE


def _take_rendezvous(change: Change, work: WorkItem, token: str) -> bool:
    """Only one job over several hosts runs at a time. Two could each hold some of the workers that both need."""
    if (holder := change.get("rendezvous")) and _held(change, *holder.decode().split()):
        return False
    change.put("rendezvous", f"{work.id} {token}".encode())
    return True


def _end_if_leaderless(store: Store, change: Change, work: WorkItem) -> bool:
    """Cancels one host's part of a job whose leading host has lost its lease."""
    if work.leader is None or _held(change, *work.leader):
        return False
    _end(store, change, work, None)
    return True


def _held(change: Change, work_id: str, token: str | None) -> WorkItem | None:
    work = change.read(f"work:{work_id}", WorkItem)
    return work if work and work.token == token else None


def _retry(store: Store, change: Change, work: WorkItem, crash: str | None) -> None:
    work.crashes += crash is not None
    change.counts[f"crashes:{work.kind}"] += crash is not None
    if work.leader:  # one host cannot start again alone, so the leader starts them all again
        detail = crash or f"its worker {work.progress.worker} shut down"
    elif work.crashes >= store.settings.attempts:
        detail = (
            f"The job crashed {work.crashes} times and was given up. The last time, {crash}. "
            "See that worker's log and memory, or try a smaller request."
        )
    else:
        work.token, work.progress = None, Progress(attempts=work.progress.attempts)
        change.put(f"work:{work.id}", work)
        change.members["running", work.id] = False
        enqueue(change, work)
        return
    _end(store, change, work, JobResult(error=Failure(cause="crashed", detail=detail)))


def _cache(store: Store, change: Change, work: WorkItem, outcome: JobResult) -> JobResult:
    identity, seconds = outcome.plan_id, store.settings.plan_ttl_seconds
    if outcome.finding:
        change.put(f"finding:{work.id}", outcome.finding, store.settings.job_ttl_seconds)
    if identity is None or (outcome.error and not outcome.error.is_answer):
        return outcome
    kept = change.get(f"plan:{identity}")
    old = (change.read(f"figures:{identity}", Figures) or figures_of(kept)) if kept else None
    new, named = outcome.figures, change.get(f"names-of:{identity}")
    if old and not (new and old.timed_out and new.step_seconds < old.step_seconds and not named):
        # Someone may hold that plan already, so it stays. A full search that found none faster makes it final.
        if old.timed_out and new and not new.timed_out:
            old = old.model_copy(update={"timed_out": False})
            retime(change, f"plan:{identity}", None if named else seconds)
        change.put(f"figures:{identity}", old, None if named else seconds)
        outcome = JobResult(plan_id=identity, figures=old)
    elif outcome.plan and new:
        if old:  # its reports prove nothing about the plan that takes its place
            for key in (*plan_records.report_keys(change, identity), f"reports:{identity}"):
                change.delete(key)
        change.put(f"plan:{identity}", outcome.plan, seconds)
        change.put(f"figures:{identity}", new, seconds)
    elif outcome.error:
        change.put(f"refusal:{identity}", outcome.error, min(seconds, REFUSAL_SECONDS))
    if outcome.figures:
        plan_records.keep_request(change, identity, change.get(f"payload:{work.id}") or b"")
    if outcome.figures and outcome.figures.timed_out:
        change.put(f"fresh:{identity}", b"1", store.settings.provisional_seconds)
    return outcome


def _end(store: Store, change: Change, work: WorkItem, outcome: JobResult | None) -> None:
    forget(change, work)
    ran = {"attempts": work.progress.attempts, "worker": work.progress.worker}
    for job_id in work.jobs:
        if job := change.read(f"job:{job_id}", Job):
            store.end_job(change, job.model_copy(update=ran), outcome)
