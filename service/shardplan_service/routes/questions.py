"""Questions about a plan, which workers answer in query jobs."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from starlette.concurrency import run_in_threadpool

from shardplan.reports.diff import Comparison
from shardplan.reports.explain import Explanation
from shardplan.reports.replay import Replay
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import NOT_MODIFIED, Call, Wait, found
from shardplan_workers.kinds.query_jobs import QueryRequest, query_id, submit_query
from shardplan_workers.store.job_model import Job

REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"model": Job, "description": "No worker has answered yet; send the request again"},
    **problems(500),
}

router = APIRouter(tags=["plans"], responses=REPLIES | NOT_MODIFIED)


@router.get("/v1/plans/{id}/replay", response_model=Replay)
async def read_replay(call: Call, id: str, wait: Wait = 0) -> Response:
    """The simulated step: its timeline, memory over it, and the paths of its reshards."""
    return await ask(call, QueryRequest(topic="replay", plan_ids=[id]), wait)


@router.get("/v1/plans/{id}/explanation", response_model=Explanation)
async def read_explanation(
    call: Call, id: str, module: Annotated[str, Query(min_length=1, max_length=1000)], wait: Wait = 0
) -> Response:
    """Why a module's or a parameter's layouts won, and what the next best would cost."""
    query = QueryRequest(topic="explanation", plan_ids=[id], arguments={"module": module})
    return await ask(call, query, wait)


@router.get("/v1/plans/{id}/comparison/{other}", response_model=Comparison)
async def read_comparison(call: Call, id: str, other: str, wait: Wait = 0) -> Response:
    """The two plans' figures side by side, and the parameters whose layouts differ."""
    return await ask(call, QueryRequest(topic="comparison", plan_ids=[id, other]), wait)


@router.get("/v1/plans/{id}/exports", response_model=list[dict[str, Any]])
async def read_exports(call: Call, id: str, wait: Wait = 0) -> Response:
    """For each launcher, its export, or as `refusal` why it cannot take the plan.

    `plannable` says whether it can run the model and workload at all.
    """
    return await ask(call, QueryRequest(topic="exports", plan_ids=[id]), wait)


async def ask(call: Call, query: QueryRequest, wait: float) -> Response:
    """Replies with the cached answer, or submits a query job and waits for it."""
    version = call.request.app.version
    identity = found(await run_in_threadpool(query_id, call.store, query, version), "plan")
    if (finding := await run_in_threadpool(call.store.finding, identity)) is None:
        await run_in_threadpool(submit_query, call.store, query, identity)
        job = await call.job_after(identity, wait)
        if not job.ended:
            return call.accepted(job, f"/v1/jobs/{job.id}")
        if job.error:
            raise job.error.error()
        finding = found(await run_in_threadpool(call.store.finding, identity), "answer")
    return call.zipped(identity, finding)
