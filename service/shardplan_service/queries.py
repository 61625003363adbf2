"""Refuses a query parameter that its route does not take, so that a misspelt one is not ignored."""

from fastapi import Request

from shardplan.errors import InputError, suggestion


async def check_query(request: Request) -> None:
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
