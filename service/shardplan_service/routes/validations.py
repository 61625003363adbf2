"""Validations of a plan. Each is a job, with the same id, whose `report` is kept with the plan."""

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from shardplan_service.openapi import problems
from shardplan_service.routes.calls import After, Call, Limit, Wait, found
from shardplan_service.routes.parsing import ParsingRoute
from shardplan_workers.kinds.validation_jobs import ValidationRequest, submit_validation
from shardplan_workers.store.job_model import Job
from shardplan_workers.store.listings import Page

router = APIRouter(tags=["validations"], route_class=ParsingRoute)


@router.post(
    "/v1/plans/{id}/validations",
    response_model=Job,
    responses={202: {"model": Job, "description": "Not ended yet; Location names it"}, **problems(409)},
)
async def create_validation(
    call: Call, id: str, body: ValidationRequest | None = None, wait: Wait = 0
) -> Job | Response:
    """Has workers run the plan on real ranks. `report.ok` says whether it matched the unsharded model."""
    asked = body or ValidationRequest()
    job_id = call.job_id([id, asked.model_dump()])
    submitted = await run_in_threadpool(submit_validation, call.store, id, asked, call.caller, job_id)
    job = await call.job_after(found(submitted, "plan").id, wait)
    return job if job.ended else call.accepted(job, f"/v1/validations/{job.id}")


@router.get("/v1/plans/{id}/validations")
def list_validations(call: Call, id: str, after: After = "", limit: Limit = 100) -> Page[Job]:
    """The caller's, newest first."""
    found(call.store.plan(id), "plan")
    page = call.store.page(f"validations:{id}", Job, after, limit, call.owns)
    return Page(items=call.store.with_progress(page.items), next=page.next)


@router.get("/v1/validations/{id}")
async def read_validation(call: Call, id: str, wait: Wait = 0) -> Job:
    job = await call.job_after(id, wait, "validation")
    return found(job if job.kind == "validation" else None, "validation")
