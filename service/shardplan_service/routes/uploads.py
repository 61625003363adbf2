"""`POST /v1/uploads`: a file as its user saved it, to the JSON that a request takes. Nothing is stored."""

import json
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import Base64Bytes, BaseModel

from shardplan.cluster.loading import parse_cluster_file
from shardplan.errors import InputError
from shardplan.frontend.models import from_document
from shardplan.inputs.documents import parse_json, text_of
from shardplan.inputs.units import format_bytes
from shardplan_service.bodies import ParsingRoute
from shardplan_service.forms import Checker, Text
from shardplan_service.routes.calls import JSON, Call
from shardplan_workers.store.payloads import model_document

router = APIRouter(tags=["plans"], route_class=ParsingRoute)

_MAX_CLUSTER_BYTES = 32 << 10  # YAML is slow to read


class Upload(BaseModel, extra="forbid"):
    field: Literal["model", "cluster"]
    name: Text
    content: Base64Bytes


@router.post("/v1/uploads", response_model=dict[str, object])
def read_upload(call: Call, body: Upload) -> Response:
    """The value for a request's `model` or `cluster`, from a config.json, a saved graph or a cluster file."""
    text, subject = text_of(body.content, body.name), f"{body.field} file {body.name}"
    if body.field == "model":
        name = None if body.name == "config.json" else body.name.removesuffix(".json")
        value = model_document(from_document(parse_json(text, subject), name))
    elif len(body.content) > _MAX_CLUSTER_BYTES:
        limit = format_bytes(_MAX_CLUSTER_BYTES)
        raise InputError(f"The {subject} is over the limit of {limit}. Check that it is the right file.")
    else:
        document = parse_cluster_file(text, body.name)
        if not isinstance(document, dict):
            raise InputError(f"The {subject} must give a device and its levels.")
        value = Checker(call.store).cluster(document).to_dict()
    return Response(json.dumps(value), media_type=JSON)
