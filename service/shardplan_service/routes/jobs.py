"""`/v1/jobs`, and the workers that run them."""

import contextlib
import math
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from shardplan_service.openapi import problems
from shardplan_service.routes.calls import After, Call, Limit, Wait, found
from shardplan_workers.store.job_model import Job, WorkerCard
from shardplan_workers.store.listings import Page, page
from shardplan_workers.store.records import StoreUnavailableError

router = APIRouter(tags=["jobs"])

_KEEP_ALIVE_SECONDS = 15
_STREAM = "text/event-stream"
_DATA = {
    "type": "string",
    "contentMediaType": "application/json",
    "contentSchema": {"$ref": "#/components/schemas/Job"},
}
_EVENTS = {"content": {_STREAM: {"schema": {"type": "object", "properties": {"data": _DATA}}}}}


@router.get("/v1/jobs")
def list_jobs(call: Call, after: After = "", limit: Limit = 100) -> Page[Job]:
    """The caller's jobs, newest first."""
    listed = page(call.store.records, f"jobs:{call.caller}", Job, after, limit)
    return Page(items=call.store.with_progress(listed.items), next=listed.next)


@router.get("/v1/jobs/{id}")
async def read_job(call: Call, id: str, wait: Wait = 0) -> Job:
    return await call.job_after(id, wait)


@router.delete("/v1/jobs/{id}", responses=problems(403))
def cancel_job(call: Call, id: str) -> Job:
    """Others who asked for the same plan still get it. A job that has ended stays as it is."""
    return found(call.store.cancel(id, call.caller), "job")


@router.get("/v1/jobs/{id}/events", response_class=StreamingResponse, responses={200: _EVENTS})
async def follow_job(call: Call, id: str) -> StreamingResponse:
    """Server-sent events: the job as JSON each time it changes, until it ends."""
    await call.job_after(id, 0)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(call, id), media_type=_STREAM, headers=headers)


@router.get("/v1/workers")
def list_workers(call: Call, after: After = "", limit: Limit = 100) -> Page[WorkerCard]:
    return page(call.store.records, "workers", WorkerCard, after, limit)


async def _events(call: Call, job_id: str) -> AsyncIterator[str]:
    shown, sent = None, 0.0
    with contextlib.suppress(StoreUnavailableError):  # the stream ends, and an EventSource connects again
        async for job in call.watch(lambda: call.job(job_id), math.inf):
            if job is None:
                return
            if job != shown or time.monotonic() - sent > _KEEP_ALIVE_SECONDS:
                yield f"data: {job.model_dump_json()}\n\n" if job != shown else ":\n\n"
                shown, sent = job, time.monotonic()
            if job.ended:
                return
