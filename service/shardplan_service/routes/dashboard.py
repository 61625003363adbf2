"""The dashboard's pages and files. They hold no data and need no key; their scripts call `/v1`."""

import gzip
from functools import cache
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from shardplan.cluster.presets import device_presets, preset
from shardplan.frontend.huggingface.configs import model_presets
from shardplan.launchers import LAUNCHERS
from shardplan.sharding.options import DEFAULT_IMBALANCE
from shardplan_service.dashboard.assets import PLOTLY, files, plotly_script
from shardplan_service.dashboard.pages import SERVED_POLICY, served_page
from shardplan_service.routes.calls import Call

router = APIRouter(include_in_schema=False)

_PAGES = (
    "/",
    "/plans",
    "/plans/{id}",
    "/plans/{id}/compare/{other}",
    "/jobs",
    "/jobs/{id}",
    "/batches",
    "/batches/{id}",
    "/workers",
    "/reshard",
)
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}


def page(call: Call) -> Response:
    request = call.request
    route = request.scope["route"].path
    most = call.store.settings.max_body_bytes * 3 // 4  # a file travels as base64
    given = {"page": route, "params": request.path_params, "max_upload_bytes": most, **_presets()}
    html = served_page("../" * (route.count("/") - 1) or "./", given)
    headers = {"Content-Security-Policy": SERVED_POLICY, "Referrer-Policy": "no-referrer"}
    return Response(html, media_type="text/html", headers=headers | {"Cache-Control": "no-cache"})


def without_slash(request: Request) -> Response:
    """The address is relative, so that it holds under a proxy's prefix."""
    last = quote(request.scope["path"].split("/")[-2], safe="")
    query = request.scope["query_string"].decode("latin-1")
    return RedirectResponse(f"../{last}?{query}" if query else f"../{last}")


for _path in _PAGES:
    router.get(_path)(page)
    if _path != "/":
        router.get(f"{_path}/")(without_slash)


@router.get("/static/{name:path}")
def static(call: Call, name: str) -> Response:
    """A name is looked up in a table, and never on the disk."""
    if name != PLOTLY and name not in files("scripts") and name not in files("styles"):
        raise HTTPException(404, "The dashboard has no such file.")
    return call.zipped("static", _zipped(name), media_type=_MEDIA_TYPES[name.rpartition(".")[2]])


@cache
def _zipped(name: str) -> bytes:
    text = plotly_script() if name == PLOTLY else files(name.partition("/")[0])[name]
    return gzip.compress(text.encode(), compresslevel=3, mtime=0)


@cache
def _presets() -> dict[str, Any]:
    devices = {name: preset(name).node.size for name in device_presets()}
    return {
        "models": list(model_presets()),
        "devices": devices,
        "launchers": list(LAUNCHERS),
        "imbalance": DEFAULT_IMBALANCE,
    }
