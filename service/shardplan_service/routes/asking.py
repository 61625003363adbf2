"""Hands a question to the workers, and replies with their finding."""

from typing import Any

from fastapi import Response
from starlette.concurrency import run_in_threadpool

from shardplan_service.openapi import problems
from shardplan_service.routes.calls import Call, found
from shardplan_workers.kinds.query_jobs import Inquiry, inquiry_id, submit_inquiry
from shardplan_workers.store.job_model import Job

REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"model": Job, "description": "No worker has answered yet; send the request again"},
    **problems(500),
}


async def ask(call: Call, inquiry: Inquiry, wait: float) -> Response:
    version = call.request.app.version
    identity = found(await run_in_threadpool(inquiry_id, call.store, inquiry, version), "plan")
    if (finding := await run_in_threadpool(call.store.finding, identity)) is None:
        await run_in_threadpool(submit_inquiry, call.store, inquiry, identity)
        job = await call.job_after(identity, wait)
        if not job.ended:
            return call.accepted(job, f"/v1/jobs/{job.id}")
        if job.error:
            raise job.error.error()
        finding = found(await run_in_threadpool(call.store.finding, identity), "answer")
    return call.zipped(identity, finding)
