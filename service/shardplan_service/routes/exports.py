"""`/v1/plans/{id}/export/{launcher}`."""

import io
import zipfile
from pathlib import PurePath
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Response

from shardplan.launchers import LAUNCHERS, Export, export, launcher_named
from shardplan_service.routes.calls import JSON, NOT_MODIFIED, Call, found
from shardplan_workers.store.payloads import unpack_plan

router = APIRouter(tags=["plans"])

_TEXT, _ZIP = "text/plain", "application/zip"
_MEDIA_TYPES = {".json": JSON, ".yaml": "application/yaml"}
_FORMATS = "The launcher's config alone, or all files and notes as JSON, or all files as an archive"
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"content": {kind: {} for kind in (*_MEDIA_TYPES.values(), _TEXT, _ZIP)}},
    **NOT_MODIFIED,
}


@router.get("/v1/plans/{id}/export/{launcher}", response_class=Response, responses=_REPLIES)
def export_plan(
    call: Call,
    id: str,
    launcher: Annotated[str, Path(description=f"One of {', '.join(LAUNCHERS)}", examples=["torch"])],
    format: Annotated[Literal["config", "json", "zip"], Query(description=_FORMATS)] = "config",
) -> Response:
    """The plan as a launcher reads it; 422, with the command that plans for it, if it cannot express the plan."""
    zipped = found(call.store.plan(id), "plan")
    name = launcher_named(launcher).name
    exported = export(unpack_plan(zipped), name)
    headers = {"Launcher-Version": exported.version, "X-Content-Type-Options": "nosniff"}
    if format == "json":
        return call.tagged(exported.model_dump_json().encode(), JSON, headers)
    if format == "zip":
        headers["Content-Disposition"] = f'attachment; filename="{name}.zip"'
        return call.tagged(_archive(exported), _ZIP, headers)
    headers["Content-Disposition"] = f'inline; filename="{exported.config_name}"'
    media_type = _MEDIA_TYPES.get(PurePath(exported.config_name).suffix, _TEXT)
    return call.tagged(exported.config.encode(), media_type, headers)


def _archive(exported: Export) -> bytes:
    """Its members have no date, so that equal exports have equal tags."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in exported.files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if text.startswith("#!") else 0o100644) << 16
            archive.writestr(member, text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
