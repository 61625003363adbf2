"""`/v1/batches`."""

import contextlib
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Response

from shardplan_service.batch_results import as_csv
from shardplan_service.bodies import ParsingRoute
from shardplan_service.forms import BatchRequest, Checker
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import JSON, NOT_MODIFIED, After, Call, Limit, found
from shardplan_workers.kinds import batch_jobs as batches
from shardplan_workers.kinds.batch_jobs import Batch, BatchHead
from shardplan_workers.store.listings import Page, page
from shardplan_workers.store.records import StoreUnavailableError

router = APIRouter(tags=["batches"], route_class=ParsingRoute)

_CSV = {"content": {"text/csv": {"schema": {"type": "string"}}}}
Follower = Annotated[
    str | None,
    Header(
        alias="Batch-Follower",
        pattern=r"^[\w-]{1,64}$",
        description="Names a program that waits for the batch. Its DELETE stops nothing while another still polls",
    ),
]


@router.post("/v1/batches", status_code=202, response_model=Batch)
def create_batch(call: Call, body: BatchRequest) -> Response:
    """Sending the same batch again resumes it: only rows with no answer run."""
    batch = batches.submit_batch(call.store, Checker(call.store).entries(body), call.caller)
    return Response(batch.model_dump_json(), 202, {"Location": f"/v1/batches/{batch.id}"}, JSON)


@router.get("/v1/batches")
def list_batches(call: Call, after: After = "", limit: Limit = 100) -> Page[BatchHead]:
    """The caller's batches, newest first."""
    return page(call.store.records, f"batches:{call.caller}", BatchHead, after, limit)


@router.get("/v1/batches/{id}", response_model=Batch, responses={200: _CSV, **NOT_MODIFIED})
def read_batch(
    call: Call, id: str, format: Literal["json", "csv"] = "json", follower: Follower = None
) -> Response:
    stored = batches.read_batch(call.store, id)
    batch = found(stored if stored and call.owns(stored) else None, "batch")
    if follower and not batch.ended:
        with contextlib.suppress(StoreUnavailableError):  # a full store can still be read
            batches.follow_batch(call.store, id, follower)
    if format == "json":
        return call.tagged(batch.model_dump_json().encode())
    saved_as = {"Content-Disposition": f'attachment; filename="batch-{batch.id}.csv"'}
    return call.tagged(as_csv(batch).encode(), "text/csv", saved_as)


@router.delete("/v1/batches/{id}", responses=problems(403))
def cancel_batch(call: Call, id: str, follower: Follower = None) -> Batch:
    """Stops the rows that have not ended. The others keep their results."""
    return found(batches.cancel_batch(call.store, id, call.caller, follower), "batch")
