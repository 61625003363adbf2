"""`/v1/plans` and `/v1/estimates`."""

from typing import Any

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from shardplan.plans.plan import Plan
from shardplan_service.forms import Checker, PlanRequest
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import NOT_MODIFIED, After, Call, Limit, Wait, found
from shardplan_workers.jobs import PLAN_QUEUE, Failure, Figures, Job
from shardplan_workers.listings import Page
from shardplan_workers.payloads import pack_request
from shardplan_workers.store import ConflictError

router = APIRouter(tags=["plans"])

_REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"model": Job, "description": "Not ready yet; Location names the job"},
    **problems(404, 409, 500),
}


@router.post("/v1/plans", response_model=Plan, responses=_REPLIES)
async def create_plan(call: Call, body: PlanRequest, wait: Wait = 0) -> Response:
    """The fastest sharding that fits; 422 if there is none."""
    return await _planned(call, body, wait, estimate=False)


@router.post("/v1/estimates", response_model=Plan, responses=_REPLIES)
async def create_estimate(call: Call, body: PlanRequest, wait: Wait = 0) -> Response:
    """The plan of one recipe, whether or not it fits."""
    return await _planned(call, body, wait, estimate=True)


@router.get("/v1/plans")
def list_plans(call: Call, after: After = "", limit: Limit = 100) -> Page[Figures]:
    """Cached plans, newest first."""
    return call.store.page("plans", Figures, after, limit)


@router.get("/v1/plans/{id}", response_model=Plan, responses=NOT_MODIFIED)
def read_plan(call: Call, id: str) -> Response:
    return call.plan(id, found(call.store.plan(id), "plan"))


async def _planned(call: Call, body: PlanRequest, wait: float, *, estimate: bool) -> Response:
    job = await run_in_threadpool(_cached_or_submitted, call, body, estimate)
    if not isinstance(job, Job):
        return job
    call.request.state.job = job.id
    if wait and not job.ended:
        job = await call.job_after(job.id, wait)
    if not job.ended:
        return call.accepted(job, f"/v1/jobs/{job.id}")
    if job.error:
        raise job.error.error()
    if job.state == "cancelled":
        raise ConflictError(f"The job {job.id} was cancelled while this request waited. Send it again.")
    return await run_in_threadpool(read_plan, call, job.plan_id)


def _cached_or_submitted(call: Call, body: PlanRequest, estimate: bool) -> Response | Job:
    request = Checker(call.store).request(
        {name: getattr(body, name) for name in body.model_fields_set}, estimate=estimate
    )
    answer = call.store.answer(request.id)
    call.request.app.state.metrics.lookups.labels("miss" if answer is None else "hit").inc()
    if isinstance(answer, Failure):
        raise answer.error()
    if answer is not None:
        return call.plan(request.id, answer)
    call.store.check_room(PLAN_QUEUE)
    return call.store.submit(
        Job(id=call.job_id(request.id), plan_id=request.id, owner=call.caller), pack_request(request)
    )
