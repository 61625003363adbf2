"""Adds to FastAPI's OpenAPI document what happens outside the routes: keys, limits and problem documents."""

from typing import Any

from fastapi import FastAPI

from shardplan_service.problems import MEDIA_TYPE, Problem

_MEANINGS = {
    400: "The body is not valid JSON or gzip, or the Host is unknown",
    401: "The key is missing or unknown",
    403: "Another key owns it",
    404: "It does not exist, or has expired",
    409: "It does not suit the present state",
    413: "The body is too large",
    415: "The body's type or encoding is not JSON or gzip",
    422: "Bad input, a limit, or nothing fits",
    429: "Too many requests, or the queue is full",
    500: "The job kept crashing, or met a fault of ours",
    503: "The store is unavailable or full",
}


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def install(app: FastAPI, *, keyed: bool) -> None:
    generate = app.openapi

    def document() -> dict[str, Any]:
        return app.openapi_schema or _completed(generate(), keyed)

    app.openapi = document  # type: ignore[method-assign]


def _completed(document: dict[str, Any], keyed: bool) -> dict[str, Any]:
    components = document["components"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["schemas"]["Problem"] = Problem.model_json_schema()
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items() if path.startswith("/v1") else ():
            statuses = [
                401,
                422,
                429,
                503,
                *[404] * ("{" in path),
                *[400, 413, 415] * (method in ("post", "put")),
            ]
            replies = operation["responses"] | {str(key): value for key, value in problems(*statuses).items()}
            operation["responses"] = dict(sorted(replies.items()))
            operation["security"] = [{"key": []}] if keyed else []
    return document
