"""A route that checks its body's fields in a thread. FastAPI would do that on the event loop."""

from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from shardplan_service.bodies import SMALL_BYTES


class _ParsedRequest(Request):
    async def json(self) -> Any:
        """The model itself, which pydantic does not check a second time."""
        return self.state.form


class ParsingRoute(APIRoute):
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
                raise RequestValidationError(
                    [each | {"loc": ("body", *each["loc"])} for each in problems]
                ) from None

        async def handler(request: Request) -> Response:
            request = _ParsedRequest(request.scope, request.receive)
            if size := len(await request.body()):
                request.state.form = (
                    await run_in_threadpool(parse, request) if size > SMALL_BYTES else parse(request)
                )
            return await handle(request)

        return handler
