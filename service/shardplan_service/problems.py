"""Every error as an RFC 9457 problem document."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan_workers.store.job_store import ConflictError, NotYoursError, QueueFullError
from shardplan_workers.store.records import StoreUnavailableError

MEDIA_TYPE = "application/problem+json"
_STATUS = {
    InputError: 422,
    NotYoursError: 403,
    ConflictError: 409,
    QueueFullError: 429,
    StoreUnavailableError: 503,
}
_PLAINER = {
    "extra_forbidden": "there is no such field",
    "int_parsing": "Give a whole number.",
    "float_parsing": "Give a number.",
}


class ProblemDocument(BaseModel, title="Problem"):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def problem(
    status: int, detail: str, title: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    detail = detail.encode(errors="replace").decode()  # JSON can carry half a surrogate pair in; not out
    document = ProblemDocument(title=title or HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(ShardplanError)
    async def ours(request: Request, error: ShardplanError) -> JSONResponse:
        if isinstance(error, NoFitError):
            return problem(422, str(error), "Nothing fits")
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
        return problem(status, str(error), headers={"Retry-After": "1"} if status in (429, 503) else None)

    @app.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, str(error.detail), headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        cause = first.get("ctx", {}).get("error")
        parts = [str(part) for part in first["loc"][1:]]
        field = ".".join(part for part in parts if "[" not in part and part != "constrained-str")
        message = _PLAINER.get(first["type"]) or cause or first["msg"]
        hint = ". Did you mean 'launcher'?" if parts[-1:] == ["for"] else ""
        return problem(422, f"{field or 'The body'}: {message}{hint}")
