"""`/v1/batches`."""

from typing import Literal

from fastapi import APIRouter, Response

from shardplan_service.batch_results import as_csv
from shardplan_service.forms import BatchRequest, Checker
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import JSON, NOT_MODIFIED, After, Call, Limit, found
from shardplan_workers import batches
from shardplan_workers.batches import Batch, BatchHead
from shardplan_workers.listings import Page

router = APIRouter(tags=["batches"])


@router.post("/v1/batches", status_code=202, response_model=Batch)
def create_batch(call: Call, body: BatchRequest) -> Response:
    """Sending the same batch again resumes it: only rows with no answer run."""
    batch = batches.submit_batch(call.store, Checker(call.store).entries(body), call.caller)
    return Response(batch.model_dump_json(), 202, {"Location": f"/v1/batches/{batch.id}"}, JSON)


@router.get("/v1/batches")
def list_batches(call: Call, after: After = "", limit: Limit = 100) -> Page[BatchHead]:
    """The caller's batches, newest first."""
    return call.store.page(f"batches:{call.caller}", BatchHead, after, limit)


@router.get(
    "/v1/batches/{id}",
    response_model=Batch,
    responses={200: {"content": {"text/csv": {"schema": {"type": "string"}}}}, **NOT_MODIFIED},
)
def read_batch(call: Call, id: str, format: Literal["json", "csv"] = "json") -> Response:
    batch = found(batches.read_batch(call.store, id), "batch")
    if format == "json":
        return call.tagged(batch.model_dump_json().encode())
    saved_as = {"Content-Disposition": f'attachment; filename="batch-{batch.id}.csv"'}
    return call.tagged(as_csv(batch).encode(), "text/csv", saved_as)


@router.delete("/v1/batches/{id}", responses=problems(403))
def cancel_batch(call: Call, id: str) -> Batch:
    """Stops the rows that have not ended. The others keep their results."""
    return found(batches.cancel_batch(call.store, id, call.caller), "batch")
