"""Batches. An id is the hash of the rows, so sending the same batch again resumes it."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from shardplan.plans.writing import digest_of
from shardplan.request import Request
from shardplan_workers.store import listings
from shardplan_workers.store.job_model import BATCH_QUEUE, Figures, Job
from shardplan_workers.store.job_store import NotYoursError, Store, transaction
from shardplan_workers.store.payloads import pack_request
from shardplan_workers.store.records import Change

RowState = Literal["queued", "running", "done", "no_fit", "failed", "cancelled"]
_LOST = "Its result has expired. Send the batch again."


class Row(BaseModel):
    label: str | None = None
    model: str
    cluster: str
    options: dict[str, Any]
    state: RowState = "queued"
    job_id: str | None = None
    figures: Figures | None = None
    detail: str | None = Field(default=None, description="Why there is no plan")


class BatchHead(BaseModel):
    id: str
    owner: str
    created_at: float
    total: int


class Batch(BatchHead):
    state: Literal["queued", "running", "done", "cancelled"] = Field(
        default="queued", description="done: every row has its result, whatever that is"
    )
    finished: int = 0
    counts: dict[str, int] = Field(default={}, description="Rows in each state")
    rows: list[Row]

    @property
    def ended(self) -> bool:
        return self.state in ("done", "cancelled")

    @property
    def has_lost_rows(self) -> bool:
        """Whether the store lost a row's job, which says nothing about the row."""
        return any(row.detail == _LOST for row in self.rows)


def submit_batch(store: Store, entries: Sequence[tuple[Row, Request | None]], owner: str) -> Batch:
    """Starts or resumes a batch. A row with no request was refused already, and its `detail` says why."""
    batch_id = digest_of([owner, [(row.model_dump(), request and request.id) for row, request in entries]])
    old = read_batch(store, batch_id)
    unanswered = sum(store.answer_for(request, owner) is None for _, request in entries if request)
    must_retry = old and any(row.job_id and row.state in ("failed", "cancelled") for row in old.rows)
    if old and not must_retry and not (old.ended and unanswered):
        return old
    store.check_capacity(BATCH_QUEUE, unanswered)
    rows = []
    for number, (row, request) in enumerate(entries):
        if request:
            job = Job(id=digest_of([batch_id, number]), plan_id=request.id, owner=owner, queue=BATCH_QUEUE)
            row = row.model_copy(update={"job_id": store.submit(job, pack_request(request)).id})
        rows.append(row)
    created = old.created_at if old else store.records.now()
    batch = Batch(id=batch_id, owner=owner, created_at=created, total=len(rows), rows=rows)
    store.records.change(lambda change: _save(change, batch, None))
    return _with_results(store, batch)


def read_batch(store: Store, batch_id: str) -> Batch | None:
    batch = store.read(f"batch:{batch_id}", Batch)
    return batch and _with_results(store, batch)


@transaction
def follow_batch(store: Store, change: Change, batch_id: str, follower: str, leaving: bool = False) -> bool:
    """Notes that one command waits for the batch, or no longer does. Returns whether others wait for it."""
    seconds = store.settings.lease_seconds
    followers = json.loads(change.get(f"followers:{batch_id}") or "{}")
    others = {name: until for name, until in followers.items() if name != follower and until > change.now}
    followers = others if leaving else others | {follower: change.now + seconds}
    change.put(f"followers:{batch_id}", json.dumps(followers).encode(), seconds)
    return bool(others)


def cancel_batch(store: Store, batch_id: str, owner: str, follower: str | None = None) -> Batch | None:
    """Equal batches are one batch, so a `follower` stops it only if no other command waits for it."""
    if (batch := read_batch(store, batch_id)) is None:
        return None
    if batch.owner != owner:
        raise NotYoursError("The batch belongs to another key, which alone can cancel it.")
    if follower and follow_batch(store, batch_id, follower, leaving=True):
        return batch
    for row in reversed(batch.rows):  # last first, so that no freed slot starts another of its rows
        if row.job_id and row.state in ("queued", "running"):
            store.cancel(row.job_id, owner)
    return read_batch(store, batch_id)


def close_finished(store: Store) -> None:
    """A batch starts to expire once its last row has ended, and from then on holds its own results."""
    for batch_id in store.records.members("open-batches"):
        if (batch := read_batch(store, batch_id)) and batch.ended:
            _close(store, batch)


@transaction
def _close(store: Store, change: Change, batch: Batch) -> None:
    if all(not (job := change.read(f"job:{row.job_id}", Job)) or job.ended for row in batch.rows):
        _save(change, batch, store.settings.job_ttl_seconds)  # else it was resumed just now


def _save(change: Change, batch: Batch, seconds: float | None) -> None:
    change.put(f"batch:{batch.id}", batch, seconds)
    change.put(f"batch-head:{batch.id}", BatchHead(**dict(batch)), seconds)
    change.members["open-batches", batch.id] = seconds is None
    order = listings.newest_first(batch.created_at)
    listings.enlist(change, f"batches:{batch.owner}", order, f"batch-head:{batch.id}")


def _with_results(store: Store, batch: Batch) -> Batch:
    if batch.ended:
        return batch
    waiting = [row for row in batch.rows if row.job_id]
    for row, job in zip(waiting, store.jobs([row.job_id or "" for row in waiting]), strict=True):
        if job is None:
            row.state, row.detail = "failed", _LOST
            continue
        row.state, row.figures, row.detail = job.state, job.figures, job.error.detail if job.error else None
        if (job.error and job.error.cause == "no_fit") or (job.figures and not job.figures.fits):
            row.state = "no_fit"
    counts: Counter[str] = Counter(row.state for row in batch.rows)
    batch.counts, batch.finished = dict(counts), batch.total - counts["queued"] - counts["running"]
    if batch.finished == batch.total:
        batch.state = "cancelled" if counts["cancelled"] else "done"
    elif counts["queued"] < len(waiting):
        batch.state = "running"
    return batch
