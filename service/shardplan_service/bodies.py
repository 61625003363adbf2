"""Reads request bodies.

`Bodies` unzips one, and refuses it before any route sees it unless it is plain JSON within the limits. It leaves the
value in `request.state.document`, from which `ParsingRoute` builds the route's model.
"""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardplan.inputs.units import format_bytes
from shardplan_service.problems import problem
from shardplan_workers.settings import Settings, variable

SMALL_BYTES = 1 << 10
"""A body up to this size is read on the event loop, in less time than handing it to a thread would take."""
_FREE_BYTES, _MAX_RATIO = 1 << 20, 200
"""Beyond the first, a body may unzip to this many times its size. Graphs reach 30, and sheer repetition 1,000."""
_JSON = re.compile(r"\s*application/([\w.-]+\+)?json\s*(;.*)?", re.IGNORECASE)


class Bodies:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("POST", "PUT") or not scope["path"].startswith("/v1"):
            await self.app(scope, receive, send)
            return
        try:
            body, scope["state"]["document"] = await self._read(Request(scope, receive))
        except HTTPException as error:
            await problem(error.status_code, error.detail)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send)

    async def _read(self, request: Request) -> tuple[bytes, Any]:
        zipped = _is_zipped(request.headers)
        if (stated := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(stated))
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                self._check_size(len(data))
        except ClientDisconnect:
            raise HTTPException(400, "The connection closed before the body's end.") from None
        if data and not _JSON.fullmatch(request.headers.get("content-type", "")):
            raise HTTPException(415, "Send the body as JSON, with the header Content-Type: application/json.")
        if zipped or len(data) > SMALL_BYTES:
            return await run_in_threadpool(self._checked, bytes(data), zipped)
        return self._checked(bytes(data), zipped)

    def _check_size(self, size: int, when: str = "") -> None:
        if size > self.settings.max_body_bytes:
            limit = f"{format_bytes(self.settings.max_body_bytes)} ({variable('max_body_bytes')})"
            raise HTTPException(413, f"The body is larger than the limit of {limit}{when}.")

    def _checked(self, body: bytes, zipped: bool) -> tuple[bytes, Any]:
        if zipped:
            body = self._unzipped(body)
        if not body:
            return body, None
        try:
            self._check_values(document := json.loads(body, object_pairs_hook=_unique))
        except RecursionError:
            raise self._too_deep() from None
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {str(error)[:200]}.") from None
        return body, document

    def _unzipped(self, body: bytes) -> bytes:
        reader = zlib.decompressobj(zlib.MAX_WBITS | 16)
        most = _FREE_BYTES + _MAX_RATIO * len(body)
        try:
            plain = reader.decompress(body, min(most, self.settings.max_body_bytes) + 1)
        except zlib.error:
            raise HTTPException(400, "The body is not gzip, though Content-Encoding says so.") from None
        self._check_size(len(plain), " once unzipped")
        if len(plain) > most:
            advice = "If it is meant so, send it unzipped."
            raise HTTPException(413, f"The body unzips to over {_MAX_RATIO} times its size. {advice}")
        if not reader.eof or reader.unused_data:
            raise HTTPException(400, "The gzipped body is cut off, or has more after its end.")
        return plain

    def _check_values(self, document: Any) -> None:
        level = [document]
        for _ in range(self.settings.max_nesting + 1):
            inner: list[Any] = []
            for value in level:
                if isinstance(value, str):
                    value.encode()  # raises for half a surrogate pair
                elif isinstance(value, dict):
                    inner += (*value, *value.values())
                elif isinstance(value, list):
                    inner += value
                elif isinstance(value, float) and not math.isfinite(value):
                    raise ValueError(f"{value} is not a finite number")
            if not (level := inner):
                return
        raise self._too_deep()

    def _too_deep(self) -> HTTPException:
        limit = f"{self.settings.max_nesting} levels ({variable('max_nesting')})"
        return HTTPException(422, f"The body nests deeper than the limit of {limit}.")


def _is_zipped(headers: Headers) -> bool:
    encoding = headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise HTTPException(415, "Content-Encoding must be gzip, or be left out.")
    return encoding == "gzip"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"it gives the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' twice")
    return found


class _ParsedRequest(Request):
    async def json(self) -> Any:
        """The model itself, which pydantic does not check a second time."""
        return self.state.form


class ParsingRoute(APIRoute):
    """Checks a large body's fields in a thread. FastAPI would do that on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        form: TypeAdapter[Any] = TypeAdapter(get_type_hints(self.endpoint)[self.body_field.name])

        def parse(request: Request) -> Any:
            try:
                return form.validate_python(request.state.document, context=request.app.state.store.settings)
            except ValidationError as error:
                problems = error.errors(include_url=False, include_input=False)
                located = [each | {"loc": ("body", *each["loc"])} for each in problems]
                raise RequestValidationError(located) from None

        async def handler(request: Request) -> Response:
            request = _ParsedRequest(request.scope, request.receive)
            if (size := len(await request.body())) > SMALL_BYTES:
                request.state.form = await run_in_threadpool(parse, request)
            elif size:
                request.state.form = parse(request)
            return await handle(request)

        return handler
