"""What routes share: the store and the caller, parameters, waiting, and replies with an ETag."""

import asyncio
import gzip
import hashlib
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from shardplan.plans.writing import digest_of
from shardplan_workers.kinds.batch_jobs import BatchHead
from shardplan_workers.store.job_model import Job
from shardplan_workers.store.job_store import Store, new_id
from shardplan_workers.store.named_records import Named

Found = TypeVar("Found")

MAX_WAIT_SECONDS = 600
JSON = "application/json"
NOT_MODIFIED: dict[int | str, dict[str, Any]] = {304: {"description": "It is as If-None-Match says"}}
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))")

Wait = Annotated[
    float, Query(ge=0, description=f"Seconds to wait for the end; at most {MAX_WAIT_SECONDS} count")
]
After = Annotated[str, Query(pattern=r"^[ -~]*$", max_length=400, description="The previous page's `next`")]
Limit = Annotated[int, Query(ge=1, le=1000)]


@dataclass(frozen=True)
class _RouteCall:
    request: Request
    store: Store
    caller: str

    async def watch(self, look: Callable[[], Found], seconds: float) -> AsyncIterator[Found]:
        """Yields `look()` at once, and then at growing intervals. No thread is held in between."""
        deadline, pause = time.monotonic() + seconds, 0.02
        while True:
            yield await run_in_threadpool(look)
            left = deadline - time.monotonic()
            if left <= 0 or self.request.app.state.stopping or await self.request.is_disconnected():
                return
            await asyncio.sleep(min(pause, left))
            pause = min(pause * 1.3, 0.25)

    def owns(self, record: Job | BatchHead | Named) -> bool:
        return record.owner == self.caller

    def job(self, job_id: str) -> Job | None:
        """The job, unless another key owns it. A query job is shared by all who ask its question."""
        job = self.store.job(job_id)
        return job if job and (self.owns(job) or job.kind == "inquiry") else None

    async def job_after(self, job_id: str, seconds: float, what: str = "job") -> Job:
        """The job once it has ended, or as it is when the time is up."""
        async for job in self.watch(lambda: found(self.job(job_id), what), min(seconds, MAX_WAIT_SECONDS)):
            if job.ended:
                break
        return job

    def accepted(self, job: Job, location: str) -> Response:
        self.request.state.job = job.id
        return Response(job.model_dump_json(), 202, {"Location": location, "Retry-After": "1"}, JSON)

    def job_id(self, asked: object) -> str:
        """A request sent again with the same `Idempotency-Key` finds its job instead of making another."""
        key = self.request.headers.get("idempotency-key")
        return digest_of([self.caller, key, asked]) if key else new_id()

    def plan(self, plan_id: str, zipped: bytes) -> Response:
        return self.zipped(plan_id, zipped, {"Content-Location": f"/v1/plans/{plan_id}"})

    def zipped(
        self, name: str, zipped: bytes, headers: dict[str, str] | None = None, media_type: str = JSON
    ) -> Response:
        """Sends a gzipped record as it is, if the caller accepts gzip. The checksum in its trailer is the ETag."""
        headers = {**(headers or {}), "Vary": "Accept-Encoding"}
        if _ACCEPTS_GZIP.search(self.request.headers.get("accept-encoding", "")):
            body, headers["Content-Encoding"] = zipped, "gzip"
        else:
            body = gzip.decompress(zipped)
        return self.tagged(body, media_type, headers, f"{name}-{zipped[-8:].hex()}")

    def tagged(
        self, body: bytes, media_type: str = JSON, headers: dict[str, str] | None = None, tag: str = ""
    ) -> Response:
        quoted = f'"{tag or hashlib.sha256(body).hexdigest()[:32]}"'
        caching = {"ETag": f"W/{quoted}", "Cache-Control": "private, no-cache"}
        known = self.request.headers.get("if-none-match", "")
        if self.request.method == "GET" and (quoted in known or known.strip() == "*"):
            return Response(status_code=304, headers=caching)
        return Response(body, 200, (headers or {}) | caching, media_type)


async def _call(request: Request) -> _RouteCall:
    return _RouteCall(request, request.app.state.store, request.state.caller)


Call = Annotated[_RouteCall, Depends(_call)]


def found(value: Found | None, what: str) -> Found:
    if value is None:
        raise HTTPException(404, f"There is no such {what}. It may have expired; send its request again.")
    return value
