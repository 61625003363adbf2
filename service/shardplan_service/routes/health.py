"""Probes and metrics. They need no key."""

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from shardplan.errors import InputError
from shardplan_service.openapi import problems

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers, whatever the store does."""
    return {"status": "ok"}


@router.get("/readyz", responses=problems(422, 503))
def readiness(request: Request, writes: bool = True) -> dict[str, str]:
    """The store's format is ours, and it takes writes. Without `writes`, one that is full is ready too."""
    if request.app.state.stopping:
        raise HTTPException(503, "The server is shutting down.")
    try:
        request.app.state.store.check_format()
    except InputError as error:
        raise HTTPException(503, str(error)) from error
    if writes:
        request.app.state.store.check_writable()
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> PlainTextResponse:
    text = generate_latest(request.app.state.metrics.registry)
    return PlainTextResponse(text, media_type=CONTENT_TYPE_LATEST)
