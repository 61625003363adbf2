"""The Store as callers see it: submit if absent, look, cancel. `leases.py` is the workers' side."""

import contextlib
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, Self

from shardplan.errors import InputError, ShardplanError
from shardplan.home import data_home, home
from shardplan.request import Request
from shardplan_workers.settings import Settings, variable
from shardplan_workers.store import listings, plan_records
from shardplan_workers.store.job_model import (
    PLAN_QUEUE,
    Failure,
    Figures,
    Job,
    JobResult,
    WorkerCard,
    WorkItem,
)
from shardplan_workers.store.payloads import pack_request, unpack_plan
from shardplan_workers.store.records import Change, Document, Records, Result, StoreUnavailableError, parsed
from shardplan_workers.store.sqlite_records import SqliteRecords

Rest = ParamSpec("Rest")

FORMAT = 1
REPORTS_KEPT = 50
"""For each named plan."""
_ANSWER_RECORDS = ("figures", "plan", "fresh", "names-of", "refusal")
_PROBE_BYTES = 64 << 10
"""About the size of a plan: a store that is nearly full may still take a few bytes."""


class QueueFullError(ShardplanError):
    """Too many jobs are in flight."""


class NotYoursError(ShardplanError):
    """Another key owns what was to be changed."""


class ConflictError(ShardplanError):
    """The request is sound, but does not suit the present state."""


def new_id() -> str:
    return secrets.token_hex(16)


def transaction(
    edit: Callable[Concatenate["Store", Change, Rest], Result],
) -> Callable[Concatenate["Store", Rest], Result]:
    """Turns `edit(store, change, ...)` into a function of `(store, ...)` that runs it as one transaction."""

    def run(store: "Store", /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        return store.records.change(lambda change: edit(store, change, *args, **kwargs))

    return run


class Store:
    def __init__(self, records: Records, settings: Settings) -> None:
        self.records, self.settings = records, settings

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """The store that the settings name. It connects when first used."""
        if settings.redis_url is None:
            return cls(SqliteRecords(data_home() / "store.sqlite3", home() / "store.sqlite3"), settings)
        from shardplan_workers.store.redis_records import RedisRecords  # slow to import

        return cls(RedisRecords(settings.redis_url), settings)

    def check_format(self) -> None:
        stamp = str(FORMAT).encode()

        def edit(change: Change) -> bytes:
            if (found := change.get("format")) is None:
                change.put("format", stamp)
            return found or stamp

        if (found := self.records.get(["format"])[0] or self.records.change(edit)) != stamp:
            raise InputError(
                f"The store is in format {found.decode(errors='replace')}, and this shardplan reads format "
                f"{FORMAT}. Upgrade shardplan, or give it another store."
            )

    def check_writable(self) -> None:
        """A full store still answers reads. The bytes differ each time, or SQLite would skip the write."""
        self.records.change(lambda change: change.put("probe", secrets.token_bytes(_PROBE_BYTES), 1))

    def read(self, key: str, kind: type[Document]) -> Document | None:
        return parsed(self.records.get([key])[0], kind)

    def plans(self, owner: str, after: str = "", limit: int = 100) -> listings.Page[Figures]:
        """The cached plans that this key asked for."""
        plan_records.split_shared_list(self.records)
        return listings.page(self.records, f"plans:{owner}", Figures, after, limit)

    def plan(self, plan_id: str) -> bytes | None:
        """The cached plan, as gzipped JSON."""
        return self.records.get([f"plan:{plan_id}"])[0]

    def answer(self, plan_id: str) -> bytes | Failure | None:
        """The cached plan, or the cached reason why there is none."""
        return _answer(*self.records.get([f"{kind}:{plan_id}" for kind in _ANSWER_RECORDS]))

    def answer_for(self, request: Request, owner: str) -> bytes | Failure | None:
        """As `answer`. A plan joins this key's list, and gets back the records that the store has lost."""
        keys = [f"{kind}:{request.id}" for kind in ("askers", "request", *_ANSWER_RECORDS)]
        askers, asked, figures, *others = self.records.get(keys)
        if not isinstance(plan := _answer(figures, *others), bytes):
            return plan

        def restore(change: Change) -> None:
            if not asked:
                plan_records.keep_request(change, request.id, pack_request(request))
            if change.get(f"figures:{request.id}") is None:
                seconds = None if change.get(f"names-of:{request.id}") else self.settings.plan_ttl_seconds
                change.put(f"figures:{request.id}", figures_of(plan), seconds)
            plan_records.list_plan(change, request.id, owner, listings.newest_first(change.now))

        if not (figures and asked and owner in json.loads(askers or "{}")):
            with contextlib.suppress(StoreUnavailableError):  # a full store still serves what it holds
                self.records.change(restore)
        return plan

    def request(self, plan_id: str) -> bytes | None:
        """What was asked for, as `pack_request` wrote it."""
        return self.records.get([f"request:{plan_id}"])[0]

    def finding(self, query_id: str) -> bytes | None:
        """A query job's answer, as gzipped JSON."""
        return self.records.get([f"finding:{query_id}"])[0]

    def workers(self) -> list[WorkerCard]:
        return listings.page(self.records, "workers", WorkerCard, limit=100_000).items

    def job(self, job_id: str) -> Job | None:
        return self.jobs([job_id])[0]

    def jobs(self, job_ids: Sequence[str]) -> list[Job | None]:
        found = [parsed(value, Job) for value in self.records.get([f"job:{each}" for each in job_ids])]
        live = {job.id: job for job in self.with_progress([job for job in found if job])}
        return [live.get(each) for each in job_ids]

    def with_progress(self, jobs: Sequence[Job]) -> list[Job]:
        """Gives each unfinished job the state and progress of its work."""
        unfinished = [job for job in jobs if not job.ended]
        works = self.records.get([f"work:{job.work_id}" for job in unfinished])
        live = {}
        for job, value in zip(unfinished, works, strict=True):
            if work := parsed(value, WorkItem):
                state = "running" if work.token else "queued"
                live[job.id] = job.model_copy(update={**dict(work.progress), "state": state})
            else:  # it ended between the two reads
                live[job.id] = self.read(f"job:{job.id}", Job) or job
        return [live.get(job.id, job) for job in jobs]

    def check_capacity(self, queue: str, count: int = 1) -> None:
        """Each queue has its own limit, so a full batch queue turns no single request away."""
        if self.records.size(f"open:{queue}") + count > self.settings.max_queued_jobs:
            raise QueueFullError(
                f"The {queue} queue has no room for {count:,} more; it holds {self.settings.max_queued_jobs:,} "
                f"jobs ({variable('max_queued_jobs')}). Try again when some have ended."
            )

    def submit(
        self, job: Job, payload: bytes, *, hosts: int = 1, leader: tuple[str, str] | None = None
    ) -> Job:
        """Joins equal work in flight, or ends at once if the answer is cached.

        A job id that is known already is taken again only if its job ended without an answer.
        """
        job = job.model_copy()

        def edit(change: Change) -> Job:
            old = change.read(f"job:{job.id}", Job)
            if old and (not old.ended or _is_answered(change, old)):
                return old
            if old:
                _list_job(change, old, listed=False)
            job.created_at = change.now
            _list_job(change, job)
            if job.kind == "plan" and (cached := _cached(change, job.plan_id)):
                return self.end_job(change, job, cached)
            work = change.read(f"work:{job.work_id}", WorkItem)
            if work is None:
                work = WorkItem(id=job.work_id, kind=job.kind, queue=job.queue, hosts=hosts, leader=leader)
                change.put(f"payload:{work.id}", payload)
                enqueue(change, work)
            elif job.queue == PLAN_QUEUE != work.queue:  # a single request now waits for a batch's row
                change.members[f"queued:{work.queue}", work.id] = False
                work.queue = PLAN_QUEUE
                if work.token is None:
                    enqueue(change, work)
            work.jobs.append(job.id)
            change.put(f"work:{work.id}", work)
            change.put(f"job:{job.id}", job)
            change.members[f"open:{job.queue}", job.id] = True
            return job

        return self.with_progress([self.records.change(edit)])[0]

    @transaction
    def cancel(self, change: Change, job_id: str, owner: str) -> Job | None:
        """The work stops when the last job that shares it is cancelled."""
        job = change.read(f"job:{job_id}", Job)
        if job and job.owner != owner:
            raise NotYoursError("The job belongs to another key, which alone can cancel it.")
        if job is None or job.ended:
            return job
        if work := change.read(f"work:{job.work_id}", WorkItem):
            work.jobs.remove(job.id)
            if work.jobs:
                change.put(f"work:{work.id}", work)
            else:
                forget(change, work)
        return self.end_job(change, job, None)

    def end_job(self, change: Change, job: Job, outcome: JobResult | None) -> Job:
        """Records the job's outcome, or with none its cancellation."""
        job = job.model_copy(update={"state": "cancelled", "ended_at": change.now, "stage": None})
        seconds: float | None = self.settings.job_ttl_seconds
        if outcome:
            job.state = "failed" if outcome.error else "done"
            job.plan_id = outcome.plan_id or job.plan_id
            job.error, job.figures, job.report = outcome.error, outcome.figures, outcome.report
        if job.figures:
            plan_records.list_plan(change, job.plan_id, job.owner, listings.newest_first(change.now))
        if job.kind == "validation" and job.report:
            seconds = self._keep_report(change, job)
        change.put(f"job:{job.id}", job, seconds)
        change.members[f"open:{job.queue}", job.id] = False
        change.counts[f"jobs:{job.kind}:{job.state}"] += 1
        return job

    def _keep_report(self, change: Change, job: Job) -> float | None:
        """Keeps a validation's report for as long as its plan, and returns that time."""
        seconds = None if change.get(f"names-of:{job.plan_id}") else self.settings.plan_ttl_seconds
        keys = [*plan_records.report_keys(change, job.plan_id), f"job:{job.id}"]
        for key in keys[:-REPORTS_KEPT]:
            retime(change, key, self.settings.job_ttl_seconds)
        change.put(f"reports:{job.plan_id}", " ".join(keys[-REPORTS_KEPT:]).encode(), seconds)
        return seconds


def figures_of(packed: bytes) -> Figures:
    return Figures.of(unpack_plan(packed))


def retime(change: Change, key: str, seconds: float | None) -> None:
    if (value := change.get(key)) is not None:
        change.put(key, value, seconds)


def enqueue(change: Change, work: WorkItem) -> None:
    change.members["queues", work.queue] = True
    change.members[f"queued:{work.queue}", work.id] = True
    change.tickets.append((work.queue, work.id))


def forget(change: Change, work: WorkItem) -> None:
    change.delete(f"work:{work.id}")
    change.delete(f"payload:{work.id}")
    change.members[f"queued:{work.queue}", work.id] = change.members["running", work.id] = False


def _is_answered(change: Change, job: Job) -> bool:
    """A plan job's answer stands only while the cache holds its plan or its refusal."""
    answered = job.state == "done" or bool(job.error and job.error.is_answer)
    if job.kind == "inquiry" and job.state == "done":
        return change.get(f"finding:{job.id}") is not None
    return answered and (job.kind != "plan" or _cached(change, job.plan_id) is not None)


def _answer(
    figures: bytes | None, plan: bytes | None, fresh: bytes | None, named: bytes | None, refusal: bytes | None
) -> bytes | Failure | None:
    if plan and _is_reusable(parsed(figures, Figures) or figures_of(plan), fresh, named):
        return plan
    return parsed(refusal, Failure)


def _is_reusable(figures: Figures, fresh: bytes | None, named: bytes | None) -> bool:
    """A plan whose search timed out answers its request only for a while, unless it has a name."""
    return bool(fresh or named or not figures.timed_out)


def _cached(change: Change, plan_id: str) -> JobResult | None:
    figures = change.read(f"figures:{plan_id}", Figures)
    fresh, named = change.get(f"fresh:{plan_id}"), change.get(f"names-of:{plan_id}")
    if figures and _is_reusable(figures, fresh, named) and change.get(f"plan:{plan_id}"):
        return JobResult(figures=figures)
    refusal = change.read(f"refusal:{plan_id}", Failure)
    return JobResult(error=refusal) if refusal else None


def _list_job(change: Change, job: Job, *, listed: bool = True) -> None:
    names = [f"jobs:{job.owner}"]
    if job.kind == "validation":
        names.append(f"validations:{job.plan_id}")
    for name in names:
        listings.enlist(change, name, listings.newest_first(job.created_at), f"job:{job.id}", listed=listed)
