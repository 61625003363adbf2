"""What a job carries: gzipped JSON, and never a pickle."""

import gzip
import json
from typing import Any

from shardplan.cluster import load_cluster
from shardplan.frontend.models import Config
from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.request import Request
from shardplan.sharding.options import Options


def pack(document: Any) -> bytes:
    return gzip.compress(json.dumps(document, separators=(",", ":")).encode(), compresslevel=5, mtime=0)


def unpack(payload: bytes) -> Any:
    return json.loads(gzip.decompress(payload))


def unpack_plan(payload: bytes) -> Plan:
    return Plan.from_dict(unpack(payload))


def model_document(model: Graph | Config) -> dict[str, Any]:
    """As in the body of `POST /v1/plans`."""
    if isinstance(model, Graph):
        return {"graph": model.to_dict()}
    return {"config": dict(model.settings), "name": model.name}


def pack_request(request: Request) -> bytes:
    return pack(
        {
            "model": model_document(request.model),
            "cluster": request.cluster.to_dict(),
            "options": request.options.model_dump(mode="json", exclude_defaults=True),
            "estimate": request.estimate,
        }
    )


def unpack_request(payload: bytes) -> Request:
    document = unpack(payload)
    model = document["model"]
    return Request(
        Graph.from_dict(model["graph"]) if "graph" in model else Config(model["name"], model["config"]),
        load_cluster(document["cluster"], allow_files=False),
        Options.read(document["options"]),
        document["estimate"],
    )
