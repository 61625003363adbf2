"""Calibrations. Each is a job, with the same id, whose `report` holds the cluster."""

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from shardplan_service.forms import Checker
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import Call, Wait, found
from shardplan_service.routes.parsing import ParsingRoute
from shardplan_workers.kinds.calibration_jobs import CalibrationRequest, submit_calibration
from shardplan_workers.store.job_model import Job

router = APIRouter(tags=["calibrations"], route_class=ParsingRoute)


@router.post(
    "/v1/calibrations",
    response_model=Job,
    responses={202: {"model": Job, "description": "Not ended yet; Location names it"}, **problems(404, 409)},
)
async def create_calibration(call: Call, body: CalibrationRequest, wait: Wait = 0) -> Job | Response:
    """Has workers fit a cluster to logs, to their own measurements, or to an observed step."""

    def submit() -> Job | None:
        job_id = call.job_id(body.model_dump())
        if body.cluster is not None:
            body.cluster = Checker(call.store).cluster(body.cluster).to_dict()
        return submit_calibration(call.store, body, call.caller, job_id)

    job = await call.job_after(found(await run_in_threadpool(submit), "plan").id, wait)
    return job if job.ended else call.accepted(job, f"/v1/calibrations/{job.id}")


@router.get("/v1/calibrations/{id}")
async def read_calibration(call: Call, id: str, wait: Wait = 0) -> Job:
    job = await call.job_after(id, wait, "calibration")
    return found(job if job.kind == "calibration" else None, "calibration")
