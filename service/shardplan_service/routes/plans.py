"""`/v1/plans` and `/v1/estimates`."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from shardplan.plans.plan import Plan
from shardplan.request import Request
from shardplan_service.bodies import ParsingRoute
from shardplan_service.forms import Checker, OptionsRequest, PlanRequest
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import NOT_MODIFIED, After, Call, Limit, Wait, found
from shardplan_workers.store.job_model import PLAN_QUEUE, Failure, Figures, Job
from shardplan_workers.store.job_store import ConflictError
from shardplan_workers.store.listings import Page
from shardplan_workers.store.payloads import pack_request, unpack

router = APIRouter(tags=["plans"], route_class=ParsingRoute)

_REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"model": Job, "description": "Not ready yet; Location names the job"},
    **problems(404, 409, 500),
}


@router.post("/v1/plans", response_model=Plan, responses=_REPLIES)
async def create_plan(call: Call, body: PlanRequest, wait: Wait = 0) -> Response:
    """The fastest sharding that fits; 422 if there is none."""
    return await _planned(call, lambda: Checker(call.store).request(body.given(), estimate=False), wait)


@router.post("/v1/estimates", response_model=Plan, responses=_REPLIES)
async def create_estimate(call: Call, body: PlanRequest, wait: Wait = 0) -> Response:
    """The plan of one recipe, whether or not it fits."""
    return await _planned(call, lambda: Checker(call.store).request(body.given(), estimate=True), wait)


@router.get("/v1/plans")
def list_plans(call: Call, after: After = "", limit: Limit = 100) -> Page[Figures]:
    """The cached plans that the caller asked for, newest first."""
    return call.store.plans(call.caller, after, limit)


@router.get("/v1/plans/{id}", response_model=Plan, responses=NOT_MODIFIED)
def read_plan(call: Call, id: str) -> Response:
    return call.plan(id, found(call.store.plan(id), "plan"))


@router.post("/v1/plans/{id}/variants", response_model=Plan, responses=_REPLIES)
async def create_variant(
    call: Call, id: str, body: OptionsRequest, wait: Wait = 0, estimate: bool = False
) -> Response:
    """Plans this plan's model and cluster again. The options given replace its own; null clears one.

    With `estimate` it prices the recipe, as /v1/estimates does.
    """
    return await _planned(call, lambda: _varied(call, id, body, estimate), wait)


def _varied(call: Call, plan_id: str, changes: OptionsRequest, estimate: bool) -> Request:
    earlier = unpack(found(call.store.request(plan_id), "plan"))
    fields = {"model": earlier["model"], "cluster": earlier["cluster"], **earlier["options"]}
    if changes.model_fields_set & {"batch", "batch_tokens"}:
        fields |= {"batch": None, "batch_tokens": None}  # two spellings of one option
    return Checker(call.store).request(fields | changes.given(), estimate=estimate)


async def _planned(call: Call, read: Callable[[], Request], wait: float) -> Response:
    job = await run_in_threadpool(lambda: _cached_or_submitted(call, read()))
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


def _cached_or_submitted(call: Call, request: Request) -> Response | Job:
    answer = call.store.answer_for(request, call.caller)
    call.request.app.state.metrics.lookups.labels("miss" if answer is None else "hit").inc()
    if isinstance(answer, Failure):
        raise answer.error()
    if answer is not None:
        return call.plan(request.id, answer)
    call.store.check_capacity(PLAN_QUEUE)
    job = Job(id=call.job_id(request.id), plan_id=request.id, owner=call.caller)
    return call.store.submit(job, pack_request(request))
