"""Every error as an RFC 9457 problem document."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from shardplan.errors import InputError, NoFitError, ShardplanError

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def problem(
    status: int, detail: str, title: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    detail = detail.encode(errors="replace").decode()  # JSON can carry half a surrogate pair in; not out
    document = Problem(title=title or HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(ShardplanError)
    def ours(request: Request, error: ShardplanError) -> JSONResponse:
        if isinstance(error, NoFitError):
            return problem(422, str(error), "Nothing fits")
        return problem(422 if isinstance(error, InputError) else 500, str(error))

    @app.exception_handler(HTTPException)
    def http(request: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, str(error.detail), headers=error.headers)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        cause = first.get("ctx", {}).get("error")
        if first["type"] == "json_invalid":
            return problem(400, f"The body is not valid JSON: {cause}, at character {first['loc'][-1]}.")
        if isinstance(first.get("input"), bytes):
            return problem(415, "Send the body as JSON, with the header Content-Type: application/json.")
        field = ".".join(str(part) for part in first["loc"][1:] if "[" not in str(part)) or "The body"
        message = "there is no such field" if first["type"] == "extra_forbidden" else cause or first["msg"]
        return problem(422, f"{field}: {message}")
