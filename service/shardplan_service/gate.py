"""What every request passes: it gets an id, shows its key, keeps to its rate, and is logged and counted."""

import logging
import math
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardplan_service.access import Hosts, Keys, RateLimiter
from shardplan_service.metrics import Metrics
from shardplan_service.problems import problem
from shardplan_workers.logs import log
from shardplan_workers.settings import Settings, variable

_PLAIN_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_UNLOGGED = ("/healthz", "/readyz", "/metrics")
_QUIET = "quiet-problems"
"""A browser logs each 4xx as an error, even one that a page expects. This `Prefer` gets the problem under 200."""


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, keys: Keys, metrics: Metrics) -> None:
        self.app, self.keys, self.metrics = app, keys, metrics
        self.hosts, self.rates = Hosts(settings.allowed_hosts), RateLimiter(settings.max_requests_per_second)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started, headers, status = time.perf_counter(), Headers(scope=scope), 0
        given = headers.get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
        state = scope.setdefault("state", {})
        state["caller"] = self.keys.caller(headers.get("authorization", ""))

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                stamps = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
                if 400 <= status < 500 and _QUIET in headers.get("prefer", ""):
                    message["status"] = 200
                    stamps.append((b"preference-applied", _QUIET.encode()))
                if scope["path"].startswith("/v1"):  # no cache may give one key's reply to another
                    stamps.append((b"vary", b"Authorization"))
                if "cache-control" not in Headers(raw=message["headers"]):
                    stamps.append((b"cache-control", b"no-store"))
                message["headers"] = [*message["headers"], *stamps]
            await send(message)

        try:
            await (self._refusal(scope, headers, state["caller"]) or self.app)(scope, receive, stamped)
        except Exception:
            log("request fault", logging.ERROR, trace=True, request_id=request_id)
            if not status:
                detail = f"shardplan met a fault of its own. The server's log has it under {request_id}."
                await problem(500, detail)(scope, receive, stamped)
        seconds = time.perf_counter() - started
        self.metrics.observe(scope["method"], getattr(scope.get("route"), "path", None), status, seconds)
        if scope["path"] not in _UNLOGGED:
            asked = {"method": scope["method"], "path": scope["path"][:200], "caller": state["caller"]}
            job = {"job": state["job"]} if "job" in state else {}
            log("request", request_id=request_id, **asked, status=status, seconds=round(seconds, 4), **job)

    def _refusal(self, scope: Scope, headers: Headers, caller: str | None) -> ASGIApp | None:
        host, (bound, _) = headers.get("host"), scope.get("server") or (None, None)
        if not (self.keys or host is None or self.hosts.admits(host, bound)):  # a browser always sends one
            detail = (
                f"This server has no keys, so it does not answer to the name '{host[:100]}'. Use its address, "
                f"or list the name in {variable('allowed_hosts')}."
            )
            return problem(400, detail)
        if not scope["path"].startswith("/v1"):
            return None
        if caller is None:
            detail = "This server needs an API key that it knows. Send the header Authorization: Bearer KEY."
            return problem(401, detail, headers={"WWW-Authenticate": "Bearer"})
        if seconds := self.rates.wait_seconds(caller):
            detail = (
                f"'{caller}' is over the limit of {self.rates.per_second:g} requests a second "
                f"({variable('max_requests_per_second')}). Slow down."
            )
            return problem(429, detail, headers={"Retry-After": str(math.ceil(seconds))})
        return None
