"""The Store as workers see it: claim work, keep the lease, and finish only while holding it."""

from dataclasses import dataclass
from functools import partial

from shardplan_workers.store import plan_records
from shardplan_workers.store.job_model import Failure, Figures, Job, Outcome, Progress, Work
from shardplan_workers.store.job_store import Store, enqueue, figures_of, forget, new_id, retime
from shardplan_workers.store.records import Change, parsed

REFUSAL_SECONDS = 3600
"""How long 'nothing fits' and 'bad input' are cached."""


@dataclass(frozen=True)
class Lease:
    """One attempt at some work. Each method does nothing, and returns False, once the lease is lost."""

    store: Store
    work: Work
    payload: bytes

    def renew(self, progress: Progress) -> bool:
        until = self.store.records.now() + self.store.settings.lease_seconds

        def edit(change: Change) -> bool:
            if (work := _held(change, self.work.id, self.work.token)) is None:
                return False
            if work.leader and not _held(change, *work.leader):
                _end(self.store, change, work, until - self.store.settings.lease_seconds, None)
                return False
            work.lease_until, work.progress = until, progress
            change.put(f"work:{work.id}", work)
            return True

        return self.store.records.change(edit)

    def finish(self, outcome: Outcome) -> bool:
        now = self.store.records.now()

        def edit(change: Change) -> bool:
            if work := _held(change, self.work.id, self.work.token):
                _end(self.store, change, work, now, _cache(self.store, change, work, outcome))
            return work is not None

        return self.store.records.change(edit)

    def give_back(self, crash: str | None = None) -> bool:
        """Queues the work again. Too many crashes fail it instead."""
        now = self.store.records.now()

        def edit(change: Change) -> bool:
            if work := _held(change, self.work.id, self.work.token):
                _retry(self.store, change, work, now, crash)
            return work is not None

        return self.store.records.change(edit)


def claim(store: Store, work_id: str, worker: str) -> Lease | None:
    """An id may be delivered twice, or after its work has ended; only one claim succeeds."""
    token, now = new_id(), store.records.now()

    def edit(change: Change) -> Lease | None:
        work = change.read(f"work:{work_id}", Work)
        if work is None or work.token is not None:
            return None
        if work.leader and not _held(change, *work.leader):
            _end(store, change, work, now, None)
            return None
        if work.hosts > 1:
            # Two at once could each hold some of the workers that both need. A sweep delivers it again.
            if (turn := change.get("rendezvous")) and _held(change, *turn.decode().split()):
                return None
            change.put("rendezvous", f"{work.id} {token}".encode())
        work.token, work.lease_until = token, now + store.settings.lease_seconds
        work.progress = Progress(stage="Starting", attempts=work.progress.attempts + 1, worker=worker)
        change.put(f"work:{work.id}", work)
        change.members[f"queued:{work.queue}", work.id] = False
        change.members["running", work.id] = True
        change.counts[f"runs:{work.kind}"] += 1
        return Lease(store, work, change.get(f"payload:{work.id}") or b"")

    return store.records.change(edit)


def sweep(store: Store) -> None:
    """Takes work back from workers that fell silent, and delivers again what one received but never claimed."""
    records, now = store.records, store.records.now()

    def reclaim(work_id: str, change: Change) -> None:
        work = change.read(f"work:{work_id}", Work)
        if work and work.token and work.lease_until < now:
            crash = (
                f"its worker {work.progress.worker} stopped answering at the stage '{work.progress.stage}'"
            )
            _retry(store, change, work, now, crash)

    def deliver(work_id: str, change: Change) -> None:
        if (work := change.read(f"work:{work_id}", Work)) and work.token is None:
            enqueue(change, work)

    for value in records.get([f"work:{work_id}" for work_id in records.members("running")]):
        if (running := parsed(value, Work)) and running.lease_until < now:
            records.change(partial(reclaim, running.id))
    for queue in records.members("queues"):
        for lost in set(records.members(f"queued:{queue}")) - records.undelivered(queue):
            records.change(partial(deliver, lost))


def _held(change: Change, work_id: str, token: str | None) -> Work | None:
    work = change.read(f"work:{work_id}", Work)
    return work if work and work.token == token else None


def _retry(store: Store, change: Change, work: Work, now: float, crash: str | None) -> None:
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
    _end(store, change, work, now, Outcome(error=Failure(cause="crashed", detail=detail)))


def _cache(store: Store, change: Change, work: Work, outcome: Outcome) -> Outcome:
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
        outcome = Outcome(plan_id=identity, figures=old)
    elif outcome.plan and new:
        if old:
            _drop_reports(change, identity)
        change.put(f"plan:{identity}", outcome.plan, seconds)
        change.put(f"figures:{identity}", new, seconds)
    elif outcome.error:
        change.put(f"refusal:{identity}", outcome.error, min(seconds, REFUSAL_SECONDS))
    if outcome.figures:
        plan_records.keep_request(change, identity, change.get(f"payload:{work.id}") or b"")
    if outcome.figures and outcome.figures.timed_out:
        change.put(f"fresh:{identity}", b"1", store.settings.provisional_seconds)
    return outcome


def _drop_reports(change: Change, plan_id: str) -> None:
    """They prove nothing about the plan that takes this one's place."""
    for key in (change.get(f"reports:{plan_id}") or b"").decode().split():
        change.delete(key)
    change.delete(f"reports:{plan_id}")


def _end(store: Store, change: Change, work: Work, now: float, outcome: Outcome | None) -> None:
    forget(change, work)
    ran = {"attempts": work.progress.attempts, "worker": work.progress.worker}
    for job_id in work.jobs:
        if job := change.read(f"job:{job_id}", Job):
            store.end_job(change, job.model_copy(update=ran), now, outcome)
