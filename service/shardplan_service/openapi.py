"""Completes FastAPI's OpenAPI document with keys, limits and problem documents, and holds queries to it."""

from typing import Any

from fastapi import FastAPI, Request

from shardplan.errors import InputError, suggestion
from shardplan_service.problems import MEDIA_TYPE, ProblemDocument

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
_ROW_SCHEMAS = {"Batch": "shardplan_workers__batches__Row", "Comparison": "shardplan__plans__comparing__Row"}
"""The published names of two schemas' rows. FastAPI would derive them from wherever the classes are now."""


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
    for parent, name in _ROW_SCHEMAS.items():
        row = components["schemas"][parent]["properties"]["rows"]["items"]
        folder, _, derived = row["$ref"].rpartition("/")
        components["schemas"][name] = components["schemas"].pop(derived) | {"title": "Row"}
        row["$ref"] = f"{folder}/{name}"
    components["schemas"] = dict(sorted(components["schemas"].items()))
    components["schemas"]["Problem"] = ProblemDocument.model_json_schema()
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items() if path.startswith("/v1") else ():
            statuses = [401, 422, 429, 503]
            if "{" in path:
                statuses.append(404)
            if method in ("post", "put"):
                statuses += [400, 413, 415]
            replies = operation["responses"] | {str(key): value for key, value in problems(*statuses).items()}
            operation["responses"] = dict(sorted(replies.items()))
            operation["security"] = [{"key": []}] if keyed else []
    return document


async def check_query(request: Request) -> None:
    """Refuses a query parameter that its route does not take, so that a misspelt one is not ignored."""
    if not request.scope["query_string"] or not request.scope["path"].startswith("/v1"):
        return
    operation = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    known = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
    seen = set()
    for name, _ in request.query_params.multi_items():
        if name not in known:
            raise InputError(
                f"{name[:60]}: there is no such query parameter.{suggestion(name[:60], known)} "
                f"This route takes {', '.join(known) or 'none'}."
            )
        if name in seen:
            raise InputError(f"{name}: the query gives it twice. Remove one.")
        seen.add(name)
