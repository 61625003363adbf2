"""Validations and calibrations. Each is a job, with the same id, whose `report` holds the result."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from shardplan_service.bodies import ParsingRoute
from shardplan_service.forms import Checker
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import After, Call, Limit, Wait, found
from shardplan_workers.kinds.calibration_jobs import CalibrationRequest, submit_calibration
from shardplan_workers.kinds.validation_jobs import ValidationRequest, submit_validation
from shardplan_workers.store.job_model import Job, Kind
from shardplan_workers.store.listings import Page, page

router = APIRouter(route_class=ParsingRoute)

_REPLIES = problems(409) | {202: {"model": Job, "description": "Not ended yet; Location names it"}}


@router.post("/v1/plans/{id}/validations", tags=["validations"], response_model=Job, responses=_REPLIES)
async def create_validation(
    call: Call, id: str, body: ValidationRequest | None = None, wait: Wait = 0
) -> Job | Response:
    """Has workers run the plan on real ranks. `report.ok` says whether it matched the unsharded model."""
    asked = body or ValidationRequest()
    job_id = call.job_id([id, asked.model_dump()])
    return await _started(call, partial(submit_validation, call.store, id, asked, call.caller, job_id), wait)


@router.get("/v1/plans/{id}/validations", tags=["validations"])
def list_validations(call: Call, id: str, after: After = "", limit: Limit = 100) -> Page[Job]:
    """The caller's, newest first."""
    found(call.store.plan(id), "plan")
    listed = page(call.store.records, f"validations:{id}", Job, after, limit, call.owns)
    return Page(items=call.store.with_progress(listed.items), next=listed.next)


@router.get("/v1/validations/{id}", tags=["validations"])
async def read_validation(call: Call, id: str, wait: Wait = 0) -> Job:
    return await _job_of_kind(call, "validation", id, wait)


@router.post(
    "/v1/calibrations", tags=["calibrations"], response_model=Job, responses=_REPLIES | problems(404)
)
async def create_calibration(call: Call, body: CalibrationRequest, wait: Wait = 0) -> Job | Response:
    """Has workers fit a cluster to logs, to their own measurements, or to an observed step."""

    def submit() -> Job | None:
        job_id = call.job_id(body.model_dump())
        if body.cluster is not None:
            body.cluster = Checker(call.store).cluster(body.cluster).to_dict()
        return submit_calibration(call.store, body, call.caller, job_id)

    return await _started(call, submit, wait)


@router.get("/v1/calibrations/{id}", tags=["calibrations"])
async def read_calibration(call: Call, id: str, wait: Wait = 0) -> Job:
    return await _job_of_kind(call, "calibration", id, wait)


async def _started(call: Call, submit: Callable[[], Job | None], wait: float) -> Job | Response:
    job = await call.job_after(found(await run_in_threadpool(submit), "plan").id, wait)
    return job if job.ended else call.accepted(job, f"/v1/{job.kind}s/{job.id}")


async def _job_of_kind(call: Call, kind: Kind, job_id: str, wait: float) -> Job:
    job = await call.job_after(job_id, wait, kind)
    return found(job if job.kind == kind else None, kind)
